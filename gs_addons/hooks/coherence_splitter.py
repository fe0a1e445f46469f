from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar, List, Optional

import torch
from torch import Tensor

from ..core import Edit, Hook, Primitives, Run, Split, require_number
from ..ops.geometry import divide_opacity
from ..ops.neighbors import require_neighbor_search, select_most_isolated

_VISIBLE_KEY = "coherence.seen"
_MIN_OPACITY = 0.005  # trainers prune or relocate Gaussians below this opacity
_EXTENT_RATIO, _MEDIAN_RATIO = 0.1, 10  # background Gaussians exceed both multiples of scene extent and median size


@dataclass(frozen=True)
class CoherenceSplitter(Hook):
    """Splits the Gaussians farthest from their neighbors, preserving their appearance (Denoising-GS, ECCV 2026).

    The splits are spread over the first half of the iterations after densification. Gaussians that have not been
    visible since then are excluded, because the most isolated ones are outliers outside every view. Large background
    Gaussians are excluded too: only their tails are visible, and a split does not preserve those.

        optimizer = with_hooks(CoherenceSplitter(), iterations=30_000)(torch.optim.Adam(groups))

    Attributes:
        fraction: the fraction of the Gaussians to split each time, rounded up.
        times: the number of split steps.
        neighbours: the number of nearest neighbors in the mean distance.
        skip_background: exclude the large background Gaussians, which the paper does not.
    """

    key: ClassVar[str] = "coherence"
    ends_growth: ClassVar[bool] = True

    fraction: float = 0.0005
    times: int = 5
    neighbours: int = 3
    skip_background: bool = True

    def __post_init__(self) -> None:
        require_number("coherence.fraction", self.fraction, 0, 1)
        require_number("coherence.times", self.times, integer=True)
        require_number("coherence.neighbours", self.neighbours, 1, integer=True)

    def setup(self, run: Run) -> None:
        require_neighbor_search(run.primitives.means.device, self.neighbours)
        run.rows.declare(_VISIBLE_KEY, False, torch.bool)

    def _get_split_iterations(self, run: Run) -> List[int]:
        return [run.schedule.get_post_growth_iteration(0.5 * index / self.times) for index in range(1, self.times + 1)]

    def after_update(self, run: Run) -> None:
        if run.schedule.growth_end <= run.iteration <= run.schedule.get_post_growth_iteration(0.5):
            gradient = run.gradient("means")
            if gradient is not None:
                run.rows[_VISIBLE_KEY].logical_or_(gradient.any(1))

    def after_step(self, run: Run) -> Optional[Edit]:
        if run.iteration < run.schedule.growth_end or run.iteration not in self._get_split_iterations(run):
            return None
        primitives = run.primitives
        finite_rows = primitives.finite.nonzero()[:, 0]
        sizes = primitives.scales.amax(1)
        is_background = (sizes > _EXTENT_RATIO * run.extent) & (sizes > _MEDIAN_RATIO * sizes.nanmedian())
        eligible = run.rows[_VISIBLE_KEY] & ~(is_background & self.skip_background)
        split_count = math.ceil(round(self.fraction * len(primitives.means), 6))
        means = primitives.means[finite_rows]
        indices = select_most_isolated(means, eligible[finite_rows], split_count, self.neighbours)
        return Edit(split=split_in_place(primitives, finite_rows[indices]))


def split_in_place(primitives: Primitives, rows: Tensor) -> Split:
    """Split each of `rows` into two coincident children that together render like the parent."""
    parents = primitives.select_rows(rows)
    opacities, scale_factors = divide_opacity(parents.opacities, torch.full_like(rows, 2))
    child = {
        "opacity_logits": torch.logit(opacities.clamp(min=_MIN_OPACITY), eps=1e-7),
        "log_scales": parents.log_scales + scale_factors.log()[:, None],
    }
    return Split(rows, child, child)
