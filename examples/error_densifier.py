"""Selects the Gaussians that cover the most pixel error: as many as the trainer would, or as the budget allows."""

from dataclasses import dataclass

import torch

import gs_addons as ga


@dataclass(frozen=True)
class ErrorDensifier(ga.Hook):
    key = "error"
    ends_growth = True
    reads_scales = False

    views: int = 12  # the number of training views that are scored before each densification
    dssim_weight: float = 1.0  # L1 has the remaining weight

    def setup(self, run):
        run.require(self, render=True, frames=True, gradients=run.budget is None)
        run.rows.declare("error.sum", 0.0)

    def after_backward(self, run):
        next_densification = run.schedule.get_next_densification(run.iteration)
        if next_densification and next_densification - run.iteration < min(self.views, run.schedule.interval):
            run.rows["error.sum"].add_(run.renderer.compute_error_sums(run.frame(), self.dssim_weight))
            run.count(self, "views scored")

    def select(self, run, candidates):
        errors = run.rows["error.sum"].clamp(min=0)
        top_rows = errors.topk(len(errors) if run.budget else int(candidates.picked.sum())).indices
        is_top = torch.zeros_like(candidates.picked).index_fill_(0, top_rows, True)
        return candidates._replace(picked=is_top & (errors > 0), priority=errors)

    def after_step(self, run):
        if run.densified:
            run.rows.reset("error.sum")
