from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, Mapping, Optional

import torch
from torch import Tensor

from ..core import Hook, Run, require_number
from ..ops.geometry import rotate_vectors

_STRENGTH_KEY, _PIXEL_COUNT_KEY = "regularize.strength", "regularize.pixels"


@dataclass(frozen=True)
class FewViewRegularizer(Hook):
    """Reduces overfitting in a run with few training views, by an L1 penalty on opacity and by jittering positions.

        addons = attach(gaussians, [FewViewRegularizer()], opt=opt, views=views, render=render_view)

    Attributes:
        opacity_penalty: the loss, summed over all training pixels, that a Gaussian must save per unit of opacity.
        jitter: the standard deviation of a random offset, relative to the Gaussian's own. Only one render sees it.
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

    def render_offsets(self, run: Run) -> Optional[Tensor]:
        jitter = self.jitter * run.numbers.get(_STRENGTH_KEY, 0.0)
        if not (jitter and run.has_scales):
            return None
        # Not `next_seed`, because a resumed run calls this before it restores the generator's state.
        primitives, seed = run.primitives, (run.generator.initial_seed() * 1_000_003 + run.iteration) % 2**63
        offsets = torch.empty_like(primitives.means, dtype=torch.float32)
        offsets.normal_(std=jitter, generator=torch.Generator(offsets.device).manual_seed(seed))
        return rotate_vectors(primitives.quaternions, offsets * primitives.scales).nan_to_num_(0, 0, 0)
