from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, Mapping, Optional

import torch
from torch import Tensor

from ..core import Hook, Run, require_number
from ..ops.backend import force_full_precision

_LIMIT_KEY, _REFRESH_KEY = "size.log_limit", "size.densification"
_PERIOD = 4  # in optimizer steps
_MIN_DISTANCE = 1e-3  # as a fraction of the scene extent
_PAIR_CHUNK = 1 << 24
_NO_LIMIT = 100.0  # above the log of any float32; row state stays finite


@dataclass(frozen=True)
class SizeLimiter(Hook):
    """Keeps each Gaussian small relative to its distance from the nearest training camera.

    A Gaussian behind a wall can grow without changing any image, because rasterizers sort by center. Its split then
    puts children in front of the cameras. At raised learning rates those regrow before their own split, into fog.

        addons = attach(gaussians, [GridDensifier(), SizeLimiter()], opt=opt, views=views, render=render_view)

    Attributes:
        ratio: the largest standard deviation, as a fraction of that distance.
    """

    key: ClassVar[str] = "size"
    reads_scales: ClassVar[bool] = False

    ratio: float = 1 / 3

    def __post_init__(self) -> None:
        require_number("size.ratio", self.ratio, 0.01)

    def setup(self, run: Run) -> None:
        run.count(self, "steps", 0)  # registers the counter, so that having no cameras is not a failure
        run.rows.declare(_LIMIT_KEY, _NO_LIMIT)

    def after_update(self, run: Run) -> Optional[Mapping[str, Tensor]]:
        is_due = run.schedule.get_step(run.iteration) % _PERIOD == 0
        if not (is_due and run.has_scales and len(run.renderer.get_camera_centers())):
            return None
        means, log_scales = run.primitives[:2]
        if run.numbers.get(_REFRESH_KEY) != run.previous_densification:
            run.numbers[_REFRESH_KEY] = run.previous_densification
            distances = _compute_nearest_distances(means, run.renderer.get_camera_centers())
            log_limits = distances.clamp_(min=_MIN_DISTANCE * run.extent).mul_(self.ratio).log_()
            run.rows[_LIMIT_KEY].copy_(log_limits.nan_to_num_(_NO_LIMIT, _NO_LIMIT))
        return {"log_scales": (run.rows[_LIMIT_KEY][:, None] - log_scales).clamp_(max=0).nan_to_num_(0, 0, 0)}


def _compute_nearest_distances(means: Tensor, centers: Tensor) -> Tensor:
    origin = centers.mean(0)  # `cdist` uses a matrix product, which is imprecise far from the origin
    chunks = (means - origin).split(max(1, _PAIR_CHUNK // len(centers)))
    with force_full_precision(means.device):
        return torch.cat([torch.cdist(chunk, centers - origin).amin(1) for chunk in chunks])
