from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, Mapping, Optional

import torch
from torch import Tensor

from ..core import Hook, Run, require_number
from ..ops.geometry import rotate_vectors

_STRENGTH_KEY, _PIXEL_COUNT_KEY = "regularize.strength", "regularize.pixels"
_OFFSET_KEYS = "regularize.x", "regularize.y", "regularize.z"


@dataclass(frozen=True)
class FewViewRegularizer(Hook):
    """Reduces overfitting in a run with few training views, by an L1 penalty on opacity and by jittering positions.

        addons = attach(gaussians, [FewViewRegularizer()], opt=opt, views=views, render=render_view)

    Attributes:
        opacity_penalty: the loss, summed over all training pixels, that a Gaussian must save per unit of opacity.
        jitter: the standard deviation of a random offset, relative to the Gaussian's own. It lasts for one iteration.
        view_limit: both fall linearly to 0 at this number of training views.
    """

    key: ClassVar[str] = "regularize"
    reads_scales: ClassVar[bool] = False

    opacity_penalty: float = 0.05
    jitter: float = 0.2
    view_limit: int = 150

    def __post_init__(self) -> None:
        require_number("regularize.opacity_penalty", self.opacity_penalty)
        require_number("regularize.jitter", self.jitter, 0, 1)
        require_number("regularize.view_limit", self.view_limit, 1, integer=True)

    def setup(self, run: Run) -> None:
        run.count(self, "steps", 0)  # registers the counter, so that having enough views is not a failure
        for name in _OFFSET_KEYS:
            run.rows.declare(name, 0.0)

    def after_step(self, run: Run) -> None:
        if _STRENGTH_KEY not in run.numbers:
            strength = max(0.0, 1 - len(run.renderer.views) / self.view_limit) * run.renderer.can_score
            run.numbers[_PIXEL_COUNT_KEY] = strength and run.renderer.count_pixels()
            run.numbers[_STRENGTH_KEY] = strength

    def extra_gradients(self, run: Run) -> Mapping[str, Tensor]:
        weight = self.opacity_penalty * run.numbers.get(_STRENGTH_KEY, 0.0)
        if not weight:
            return {}
        opacities = run.primitives.opacities  # the trainer's loss is a mean over pixels
        return {"opacity_logits": weight / run.numbers[_PIXEL_COUNT_KEY] * opacities * (1 - opacities)}

    def after_update(self, run: Run) -> Optional[Tensor]:
        """Replace the previous offsets with new ones, so that they do not accumulate."""
        jitter = self.jitter * run.numbers.get(_STRENGTH_KEY, 0.0)
        if not (jitter and run.has_scales):
            return None
        primitives, columns = run.primitives, [run.rows[name] for name in _OFFSET_KEYS]
        offsets = torch.zeros_like(primitives.means, dtype=torch.float32)
        if run.iteration < run.schedule.iterations - 1:  # trainers save the model before the last step
            offsets.normal_(std=jitter, generator=torch.Generator(offsets.device).manual_seed(run.next_seed()))
            offsets = rotate_vectors(primitives.quaternions, offsets * primitives.scales).nan_to_num_(0, 0, 0)
        shift = offsets - torch.stack(columns, dim=1)
        for column, values in zip(columns, offsets.T):
            column.copy_(values)
        return shift
