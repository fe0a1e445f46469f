from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, Optional

from ..core import Edit, Hook, Run, require, require_number
from ..core.scores import SCORE_FUNCTIONS, require_scores
from ..ops.ranking import build_prune_mask

_KEPT_COUNT_KEY = "fisher.left"


@dataclass(frozen=True)
class FisherPruner(Hook):
    """Prunes the Gaussians with the lowest scores at the end of the densification phase (Denoising-GS, ECCV 2026).

        addons = attach(gaussians, [FisherPruner(fraction=0.5)], opt=opt, views=views, render=render_view)

    Attributes:
        fraction: the fraction of the Gaussians to prune.
        score: "removal" estimates the change in the rendered images without a Gaussian. "trace" is the paper's
            Fisher information of position and scale.
    """

    key: ClassVar[str] = "fisher"
    ends_growth: ClassVar[bool] = True
    reads_scales: ClassVar[bool] = False

    fraction: float = 0.1
    score: str = "removal"

    def __post_init__(self) -> None:
        require_number("fisher.fraction", self.fraction, 0, 0.999)
        require(self.score in ("removal", "trace"), f"fisher.score must be removal or trace, not {self.score!r}")

    def setup(self, run: Run) -> None:
        require_scores(run, self)
        if self.score == "trace":
            run.require(self, render=True, views=True)
            run.renderer.get_target_image(run.renderer.views[0])

    def after_step(self, run: Run) -> Optional[Edit]:
        if run.iteration != run.schedule.get_post_growth_iteration(0) or not self.fraction:
            return None
        row_count = len(run.primitives.means)
        new_count = max(0, row_count - run.numbers.get(_KEPT_COUNT_KEY, 0))  # an extended run prunes only its growth
        kept_count = max(row_count - int(self.fraction * new_count), run.final_count or 0)
        run.numbers[_KEPT_COUNT_KEY] = kept_count
        compute_scores = SCORE_FUNCTIONS[self.score]
        return Edit(prune=build_prune_mask(compute_scores(run), kept_count)) if kept_count < row_count else None
