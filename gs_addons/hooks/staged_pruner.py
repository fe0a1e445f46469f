from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, List, Mapping, Optional

from torch import Tensor

from ..core import Edit, Hook, Run, require_number
from ..core.count_policy import compute_staged_count
from ..core.scores import compute_detail_scores, require_scores
from ..ops.ranking import build_prune_mask

_PEAK_KEY, _EARLIER_COUNT_KEY = "prune.peak", "prune.earlier_count"
_ROW_COUNT_KEY = "prune.row_count"  # of the whole model, whereas `extra_gradients` sees one rank's shard
_MIN_REPEATED_KEEP = 1 / 3  # a model that regrew after an earlier prune has less redundancy
_FADED_OPACITY = 0.02


@dataclass(frozen=True)
class StagedPruner(Hook):
    """After densification, prunes the Gaussians with the lowest detail scores in stages, with training between them.

        addons = attach(gaussians, [StagedPruner(keep=0.5)], opt=opt, views=views, render=render_view)

    Attributes:
        keep: the fraction of the count at `growth_end` that remains after the last stage; `final_gaussians`
            overrides it.
        stages: the number of prunes, each of the same fraction.
        span: the fraction of the iterations after `growth_end` over which the stages are spread.
        sparsity: the weight of a penalty on the mean log opacity between the stages. It fades out the Gaussians that
            their neighbors can replace, and falls to 0 once enough have faded for the next stage.
    """

    key: ClassVar[str] = "prune"
    ends_growth: ClassVar[bool] = True
    reads_scales: ClassVar[bool] = False

    keep: float = 1 / 3
    stages: int = 4
    span: float = 0.4
    sparsity: float = 0.016

    def __post_init__(self) -> None:
        require_number("prune.keep", self.keep, 0.001, 1)
        require_number("prune.stages", self.stages, 1, 100, integer=True)
        require_number("prune.span", self.span, 0, 0.9)
        require_number("prune.sparsity", self.sparsity)

    def setup(self, run: Run) -> None:
        require_scores(run, self)

    def compute_scores(self, run: Run) -> Tensor:
        return compute_detail_scores(run)

    def get_stage_iterations(self, run: Run) -> List[int]:
        fractions = (self.span * stage / max(1, self.stages - 1) for stage in range(self.stages))
        return list(map(run.schedule.get_post_growth_iteration, fractions))

    def _get_end_count(self, run: Run, peak_count: float) -> float:
        if _EARLIER_COUNT_KEY in run.numbers:
            kept_count = peak_count * max(self.keep, _MIN_REPEATED_KEEP)
            return min(peak_count, max(run.numbers[_EARLIER_COUNT_KEY], kept_count))
        return peak_count * self.keep

    def get_target_count(self, run: Run, iteration: Optional[int] = None) -> int:
        """The count after the stages up to `iteration`, by default the current one."""
        if _PEAK_KEY not in run.numbers:
            run.numbers[_PEAK_KEY] = len(run.primitives.means)
        peak_count = run.numbers[_PEAK_KEY]
        fraction = sum(stage <= (iteration or run.iteration) for stage in self.get_stage_iterations(run)) / self.stages
        if run.final_count is None:
            return max(1, int(compute_staged_count(peak_count, self._get_end_count(run, peak_count), fraction) + 1e-6))
        return max(run.final_count, round(compute_staged_count(peak_count, run.final_count, fraction)))

    def extra_gradients(self, run: Run) -> Mapping[str, Tensor]:
        stages, row_count = self.get_stage_iterations(run), run.numbers.get(_ROW_COUNT_KEY)
        # Until a new Gaussian has been rendered, Adam would normalize the penalty alone to a full step.
        start = max(stages[0], run.previous_densification + int(len(run.renderer.views) * run.schedule.stride))
        if not (self.sparsity and row_count and start < run.iteration < stages[-1]):
            return {}
        kept_fraction = self.get_target_count(run, min(stage for stage in stages if stage >= run.iteration)) / row_count
        if kept_fraction >= 1:
            return {}
        opacities = run.primitives.opacities
        excess = ((opacities > _FADED_OPACITY).float().mean() - kept_fraction).clamp(min=0) / (1 - kept_fraction)
        return {"opacity_logits": self.sparsity / row_count * excess * (1 - opacities)}

    def after_step(self, run: Run) -> Optional[Edit]:
        stages = self.get_stage_iterations(run)
        if _PEAK_KEY in run.numbers and run.iteration < stages[0]:  # extended run
            run.numbers[_EARLIER_COUNT_KEY] = self._get_end_count(run, run.numbers.pop(_PEAK_KEY))
        if run.iteration not in stages:
            if stages[0] < run.iteration < stages[-1] and run.iteration % run.schedule.interval == 0:
                run.numbers[_ROW_COUNT_KEY] = len(run.primitives.means)  # the trainer may have pruned
            return None
        row_count, kept_count = len(run.primitives.means), self.get_target_count(run)
        run.numbers[_ROW_COUNT_KEY] = min(row_count, kept_count)
        return Edit(prune=build_prune_mask(self.compute_scores(run), kept_count)) if kept_count < row_count else None
