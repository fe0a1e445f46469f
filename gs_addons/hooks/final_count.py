from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import Optional

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core import Edit, Hook, Run
from ..core.scores import ZeroScoresError, compute_removal_scores
from ..ops.ranking import build_prune_mask, select_top_k
from .coherence_splitter import split_in_place
from .long_axis_splitter import LongAxisSplitter
from .staged_pruner import StagedPruner

_TOLERANCE = 0.01  # smaller deviations between stages are left to `final_edit`, which saves scoring passes


@dataclass(frozen=True)
class FinalCount(Hook):
    """Brings the model to `run.final_count` after densification. `final_gaussians=` enables it.

    The engine calls it after the hooks' own edits, and repeats until it returns None.
    """

    pruner: StagedPruner  # defines the stages

    def after_step(self, run: Run) -> Optional[Edit]:
        is_stage = run.iteration in self.pruner.get_stage_iterations(run)
        # Also every interval, for runs that resume after the stages and trainers that prune after `growth_end`.
        if not (is_stage or (run.iteration > run.schedule.growth_end and run.iteration % run.schedule.interval == 0)):
            return None
        row_count, tolerance = len(run.primitives.means), 0 if is_stage else _TOLERANCE
        final_count, max_count = run.final_count or row_count, self.pruner.get_target_count(run)
        if row_count > max_count * (1 + tolerance):
            return Edit(prune=build_prune_mask(_compute_importance(run), max_count))
        if row_count < final_count * (1 - tolerance):
            rows = select_top_k(_compute_importance(run), run.primitives.finite, final_count - row_count)
            return Edit(split=LongAxisSplitter().split(run, rows))
        return None

    def final_edit(self, run: Run) -> Optional[Edit]:
        row_count, primitives = len(run.primitives.means), run.primitives
        final_count = run.final_count or row_count
        if row_count > final_count:
            return Edit(prune=build_prune_mask(_compute_importance(run), final_count))
        if row_count < final_count:  # no training follows, so the split must not change the render
            rows = select_top_k(-primitives.log_scales.sum(1), primitives.finite, final_count - row_count)
            return Edit(split=split_in_place(primitives, rows))
        return None


def _compute_importance(run: Run) -> Tensor:
    if run.renderer.can_score or run.renderer.is_single_view:
        with contextlib.suppress(ZeroScoresError):
            return compute_removal_scores(run)
    # Without renders, rank by the log of opacity times the largest cross-section.
    primitives = run.primitives
    log_area = primitives.log_scales.topk(2, dim=1).values.sum(1)
    return (log_area + F.logsigmoid(primitives.opacity_logits)).masked_fill_(~primitives.finite, torch.nan)
