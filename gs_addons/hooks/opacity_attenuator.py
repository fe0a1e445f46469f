from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, Optional

import torch
from torch import Tensor

from ..core import Change, Edit, Hook, Run, require, require_number
from ..core.scores import compute_detail_scores
from ..ops.ranking import build_top_k_mask
from .blur_densifier import get_blur_levels
from .blur_objective import MAX_BLUR
from .usage import UsageTracker

_BUDGET_REACHED_FRACTION = 0.9  # the trainer's pruning keeps a full model slightly below its budget
_USAGE = UsageTracker("usage")


@dataclass(frozen=True)
class SoftOpacityAttenuator(Hook):
    """Replaces the opacity reset by interpolation toward a baseline, strongest for blurred Gaussians (SharpGS).

    The paper relies on Gaussians that do not recover becoming transparent. Too few do, so those with the lowest usage
    score are pruned, which returns the count to about that of the trainer without hooks.

        addons = attach(gaussians, [BlurDensifier(), SoftOpacityAttenuator()], opt=opt, render=render_view)

    Attributes:
        every: the number of iterations between attenuations. Each is deferred to the next densification.
        baseline: the opacity to interpolate toward.
        gamma: the interpolation weight is (σ/20) to this power.
        raise_opacity: also raise opacities below the baseline, as the paper's formula does but its text does not.
        prune: prune one low-usage Gaussian for each one that hooks add to the trainer's selection.
        final_prune: the fraction of the added Gaussians to prune at the end of densification, because a finer model
            also makes the trainer select more. Requires `views`, and is skipped if the count has reached the budget.
        keep_reset: keep the trainer's opacity reset as well, which reduces overfitting.
        wait: the warm-up that measures the baseline peak count, unless another hook sets one. 0 removes that limit.
    """

    key: ClassVar[str] = "attenuation"
    ends_growth: ClassVar[bool] = True
    reads_scales: ClassVar[bool] = False

    every: int = 500
    baseline: float = 0.5
    gamma: float = 0.01
    raise_opacity: bool = False
    prune: bool = True
    final_prune: float = 0.4
    keep_reset: bool = False
    wait: float = 0.6

    def __post_init__(self) -> None:
        require_number("attenuation.every", self.every, 1, integer=True)
        # Trainers prune below 0.005, and rasterizers give no gradient below 1/255.
        require_number("attenuation.baseline", self.baseline, 0.01, 0.99)
        require_number("attenuation.gamma", self.gamma)
        require(isinstance(self.raise_opacity, bool), "attenuation.raise_opacity must be true or false")
        require(isinstance(self.prune, bool), "attenuation.prune must be true or false")
        require_number("attenuation.final_prune", self.final_prune, 0, 1)
        require(isinstance(self.keep_reset, bool), "attenuation.keep_reset must be true or false")
        require_number("attenuation.wait", self.wait, 0, 1)

    @property
    def default_warmup_fraction(self) -> float:
        return self.wait

    @property
    def replaces_opacity_reset(self) -> bool:  # type: ignore[override]
        return not self.keep_reset

    def setup(self, run: Run) -> None:
        _USAGE.declare_rows(run)

    def after_backward(self, run: Run) -> None:
        if self.prune and not run.watching and run.iteration < run.schedule.growth_end + run.schedule.interval:
            _USAGE.record_gradients(run)

    def before_densify(self, run: Run) -> Optional[Edit]:
        if run.watching or not run.is_due(self.every):
            return None
        opacities = run.primitives.opacities
        rows = (opacities > (-1 if self.raise_opacity else self.baseline)).nonzero()[:, 0]
        weights = (get_blur_levels(run)[rows] / MAX_BLUR) ** self.gamma
        attenuated = opacities[rows] + weights * (self.baseline - opacities[rows])
        run.count(self, "attenuations")
        return Edit(change=Change(rows, {"opacity_logits": torch.logit(attenuated, eps=1e-6)}))

    def after_step(self, run: Run) -> Optional[Edit]:
        schedule = run.schedule
        is_window_end = (run.iteration + 1) % schedule.interval == 0
        is_past_last_window = run.iteration >= schedule.growth_end + schedule.interval - 1
        if run.watching or not (self.prune and is_window_end) or is_past_last_window:
            return None
        usage = _USAGE.close_window(run)
        if run.previous_densification <= run.iteration - schedule.interval:
            return None
        if schedule.get_next_densification(run.iteration) is None:
            return self._plan_final_prune(run, usage)
        return _prune_lowest(usage, run.surplus * len(usage))

    def _plan_final_prune(self, run: Run, usage: Tensor) -> Optional[Edit]:
        row_count = len(usage)
        if not run.surplus or (run.budget is not None and row_count >= _BUDGET_REACHED_FRACTION * run.budget):
            return None
        excess, max_pruned_count = 0 if run.ceiling else run.surplus * row_count, row_count - (run.final_count or 0)
        if not run.renderer.can_score:
            return _prune_lowest(usage, min(excess, max_pruned_count))
        excess = min(max_pruned_count, excess + self.final_prune * max(0, row_count - excess - run.start_count))
        # A prune this large must include the newest rows, which have no usage score yet.
        return _prune_lowest(compute_detail_scores(run), excess) if excess >= 1 else None


def _prune_lowest(scores: Tensor, pruned_count: float) -> Optional[Edit]:
    is_known = scores.isfinite()
    if pruned_count < 1 or not (scores[is_known] > 0).any():
        return None
    return Edit(prune=build_top_k_mask(-scores, is_known, int(pruned_count)))
