from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import ClassVar, Optional

import torch
from torch import Tensor

from ..core import Candidates, Change, Edit, Hook, Run, Schedule, require, require_number
from ..core.count_policy import compute_added_count
from ..core.schedule import DEFAULT_GROWTH_START
from ..core.scores import compute_detail_scores
from ..ops.ranking import build_prune_mask, build_top_k_mask, select_top_k
from .count_estimate import update_count_estimate
from .grid_split import can_measure_views, measure_views, split_on_grid
from .long_axis_splitter import LongAxisSplitter
from .mask_overflow import find_mask_overflow
from .usage import close_usage_window, declare_usage_rows, record_usage

_IS_LIMITED_KEY = "grid.is_limited"  # whether a limit, not the estimate, has set the count
_MIN_OPACITY, _MAX_OPACITY_LOGIT = 0.005, math.log(0.8 / 0.2)
_GRID_LOOKAHEAD = 0.15  # a grid split may use the capacity of this much more of the densification phase
_MAX_SPLIT_FRACTION = 1 / 3  # of the eligible Gaussians, in one long-axis step
_RECYCLE_START, _FINAL_PRUNE_TIME = 0.3, 0.1  # fractions of the densification phase, and of the time after it
_SCALE_GRADIENT_WEIGHT, _ERROR_WEIGHT = 0.4, 0.5  # exponents in the priority's geometric means


@dataclass(frozen=True)
class GridDensifier(Hook):
    """Replaces the trainer's densification, its opacity reset and its pruning of large Gaussians.

    A few steps split each Gaussian that is larger than the image detail under it into up to eight children. The steps
    between them split along the longest axis. The count follows a curve up to an estimate of what the scene needs.

        addons = attach(gaussians, [GridDensifier()], opt=opt, views=views, render=render_view)

    Attributes:
        steps: the number of densifications, unless the trainer's own interval gives fewer.
        growth_end: the fraction of the run after which densification ends.
        grid_steps: how many of the densifications are grid splits.
        size_ratio: an axis is halved if its standard deviation in pixels times the image frequency exceeds this.
        vote_fraction: the fraction of a Gaussian's views in which it must have such an axis.
        count_scale: the factor on the estimated count.
        recycle: the fraction of the Gaussians, the least used, that a densification replaces by new splits.
        final_prune: the fraction pruned by the detail score after densification, unless a limit has set the count.
    """

    key: ClassVar[str] = "grid"
    ends_growth: ClassVar[bool] = True
    replaces_opacity_reset: ClassVar[bool] = True
    reads_scales: ClassVar[bool] = False  # where scales cannot be written, the trainer splits the planned rows

    steps: int = 20
    growth_end: float = 0.5
    grid_steps: int = 3
    size_ratio: float = 1.4
    vote_fraction: float = 0.64
    count_scale: float = 1.0
    recycle: float = 0.07
    final_prune: float = 0.25

    def __post_init__(self) -> None:
        require_number("grid.steps", self.steps, 2, integer=True)
        require_number("grid.growth_end", self.growth_end, 0.05, 0.8)
        require_number("grid.grid_steps", self.grid_steps, 0, integer=True)
        require_number("grid.size_ratio", self.size_ratio, 0.01)
        require_number("grid.vote_fraction", self.vote_fraction, 0, 0.99)
        require_number("grid.count_scale", self.count_scale, 0.01)
        require_number("grid.recycle", self.recycle, 0, 0.25)
        require_number("grid.final_prune", self.final_prune, 0, 0.9)

    def plan_schedule(self, schedule: Schedule) -> Schedule:
        """The trainer gathers screen-space gradients only until its own `growth_end`."""
        start, end = schedule.growth_start, round(self.growth_end * schedule.iterations)
        require(
            self.growth_end <= GridDensifier.growth_end or end <= schedule.growth_end,
            f"grid.growth_end={self.growth_end} needs a densify_until_iter of {end}, not {schedule.growth_end}",
        )
        end = min(end, schedule.growth_end)
        interval = max(1, min(schedule.interval, end // 2), end // self.steps)
        if not DEFAULT_GROWTH_START < start < end - interval:  # a start later than 3DGS's is deliberate
            start = min(start, interval // 2)
        return dataclasses.replace(schedule, growth_start=start, growth_end=end, interval=interval)

    def setup(self, run: Run) -> None:
        run.require(self, gradients=run.budget is None, paint=can_measure_views(run))
        declare_usage_rows(run)

    def after_backward(self, run: Run) -> None:
        if self.recycle and run.iteration < run.schedule.growth_end:
            record_usage(run)

    def plan_densification(self, run: Run, candidates: Candidates, max_count: Optional[int]) -> Edit:
        previous, progress = (_get_progress(run.schedule, i) for i in (run.previous_densification, run.iteration))
        is_grid_step = self._count_grid_steps(progress) > self._count_grid_steps(previous) and can_measure_views(run)
        target_count = self._get_target_count(run, candidates, progress + is_grid_step * _GRID_LOOKAHEAD, max_count)
        eligible = candidates.priority > 0
        prune = self._select_pruned(run, progress, int(_MAX_SPLIT_FRACTION * int(eligible.sum())))
        eligible &= ~prune
        capacity, priority = target_count - int((~prune).sum()), _compute_priority(run, candidates)
        if is_grid_step:
            return self._plan_grid_step(run, priority, eligible, capacity)._replace(prune=prune)
        rows = select_top_k(priority, eligible, min(capacity, math.ceil(_MAX_SPLIT_FRACTION * int(eligible.sum()))))
        return Edit(split=LongAxisSplitter().split(run, rows), prune=prune)

    def after_step(self, run: Run) -> Optional[Edit]:
        if run.iteration != run.schedule.get_post_growth_iteration(_FINAL_PRUNE_TIME) or not self.final_prune:
            return None
        # The key is missing if the run resumed after another densification, which may have pruned already.
        if run.final_count or run.numbers.get(_IS_LIMITED_KEY, True) or not run.renderer.can_score:
            return None
        row_count = len(run.primitives.means)
        kept_count = math.ceil(row_count * (1 - self.final_prune))
        return Edit(prune=build_prune_mask(compute_detail_scores(run), kept_count)) if kept_count < row_count else None

    def _count_grid_steps(self, progress: float) -> int:
        return min(self.grid_steps, int(progress * (self.grid_steps + 1)))

    def _get_target_count(self, run: Run, candidates: Candidates, progress: float, max_count: Optional[int]) -> int:
        """A trainer without screen-space gradients, such as 3DGS-MCMC, grows to `max_count`."""
        row_count, limit = len(candidates.priority), math.inf if max_count is None else max_count
        if candidates.gradient is None:
            peak_count: float = max_count or row_count
        else:
            peak_count = self.count_scale * update_count_estimate(run, candidates.gradient)
        run.numbers[_IS_LIMITED_KEY] = float(peak_count >= limit)
        peak_count = min(limit, max(peak_count, run.final_count or 0))
        count = run.start_count + compute_added_count(run.start_count, peak_count, progress)
        return int(min(limit, max(count, row_count)))

    def _select_pruned(self, run: Run, progress: float, max_recycled_count: int) -> Tensor:
        usage = close_usage_window(run)
        is_known = usage.isfinite()
        recycled_count = min(int(self.recycle * int(is_known.sum())), max_recycled_count)
        prune = build_top_k_mask(-usage, is_known, recycled_count * (progress > _RECYCLE_START))
        if progress == 1 and can_measure_views(run):
            prune |= find_mask_overflow(run)
        return prune | ~(run.primitives.finite & (run.primitives.opacities > _MIN_OPACITY))

    def _plan_grid_step(self, run: Run, priority: Tensor, eligible: Tensor, capacity: int) -> Edit:
        primitives = run.primitives
        long_axes, errors = measure_views(run, self.size_ratio, self.vote_fraction)
        added_counts = 2 ** long_axes.sum(1) - 1
        priority = priority ** (1 - _ERROR_WEIGHT) * errors**_ERROR_WEIGHT / added_counts
        rows = select_top_k(priority, eligible & (added_counts > 0), len(priority))
        rows = rows[added_counts[rows].cumsum(0) <= capacity]
        run.count(self, "grid splits", len(rows))
        # Lower opacities let gradients reach the occluded Gaussians again.
        opaque = (primitives.opacity_logits > _MAX_OPACITY_LOGIT).nonzero()[:, 0]
        change = Change(opaque, {"opacity_logits": primitives.means.new_full(opaque.shape, _MAX_OPACITY_LOGIT)})
        return Edit(change, split_on_grid(primitives, rows, long_axes[rows], _MAX_OPACITY_LOGIT))


def _get_progress(schedule: Schedule, iteration: int) -> float:
    """The fraction of the densification phase that has passed; 1 at the last densification."""
    last = (schedule.densifications or [iteration])[-1]
    return min(1, max(0, iteration - schedule.growth_start) / max(1, last - schedule.growth_start))


def _compute_priority(run: Run, candidates: Candidates) -> Tensor:
    """Adam's second moment of the log scales favors the Gaussians that many views see."""
    priority, variance = candidates.priority.clamp(min=0), run.moments("log_scales").variance
    if variance is None:
        return priority
    variance = variance.float().sum(1).nan_to_num(0, 0)
    variance = torch.where(variance > 0, variance, variance.mean())  # an edit resets the moments
    return priority ** (1 - _SCALE_GRADIENT_WEIGHT) * variance ** (_SCALE_GRADIENT_WEIGHT / 2)
