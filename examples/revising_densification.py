"""Error-based selection from Revising Densification in Gaussian Splatting (Rota Bulò et al., ECCV 2024).

From this directory: gs-addons run TRAIN.py -s SCENE --addons revising_densification:ErrorSelector --max_gaussians 2M
"""

from dataclasses import dataclass

import torch

import gs_addons as ga


@dataclass(frozen=True)
class ErrorSelector(ga.Hook):
    """Densifies the Gaussians with the largest error sum in any one view since the last densification."""

    threshold: float = 0.1
    growth_fraction: float = 0.05  # of the count, at most, in one densification
    dssim_weight: float = 1.0  # the paper's error is 1 - SSIM; 0 gives the absolute error

    def setup(self, run):
        run.require(self, render=True, frames=True)
        run.rows.declare("max_error", 0.0)

    def after_backward(self, run):
        if run.schedule.get_next_densification(run.iteration) is not None:
            errors = run.renderer.compute_error_sums(run.frame(), self.dssim_weight)
            torch.maximum(run.rows["max_error"], errors, out=run.rows["max_error"])

    def select(self, run, candidates):
        errors = run.rows["max_error"].clone()
        top_rows = errors.topk(int(self.growth_fraction * len(errors))).indices
        is_top = torch.zeros_like(candidates.picked).index_fill_(0, top_rows, True)
        return candidates._replace(picked=is_top & (errors > self.threshold), priority=errors)

    def after_step(self, run):
        if run.densified:
            run.rows.reset("max_error")
