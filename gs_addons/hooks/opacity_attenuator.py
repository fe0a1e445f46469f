from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, Optional

import torch

from ..core import Change, Edit, Hook, Run, require, require_number
from .blur_densifier import get_blur_levels
from .blur_objective import MAX_BLUR


@dataclass(frozen=True)
class SoftOpacityAttenuator(Hook):
    """Replaces the opacity reset by interpolation toward a baseline, strongest for blurred Gaussians (SharpGS).

        addons = attach(gaussians, [BlurDensifier(), SoftOpacityAttenuator()], opt=opt, render=render_view)

    Attributes:
        every: the number of iterations between attenuations. Each is deferred to the next densification.
        baseline: the opacity to interpolate toward.
        gamma: the interpolation weight is (σ/20) to this power.
        raise_opacity: also raise opacities below the baseline, as the paper's formula does but its text does not.
    """

    key: ClassVar[str] = "attenuation"
    ends_growth: ClassVar[bool] = True
    replaces_opacity_reset: ClassVar[bool] = True
    reads_scales: ClassVar[bool] = False

    every: int = 500
    baseline: float = 0.5
    gamma: float = 0.01
    raise_opacity: bool = False

    def __post_init__(self) -> None:
        require_number("attenuation.every", self.every, 1, integer=True)
        # Trainers prune below 0.005, and rasterizers give no gradient below 1/255.
        require_number("attenuation.baseline", self.baseline, 0.01, 0.99)
        require_number("attenuation.gamma", self.gamma)
        require(isinstance(self.raise_opacity, bool), "attenuation.raise_opacity must be true or false")

    def setup(self, run: Run) -> None:
        if run.schedule.growth_end <= self.every:  # registers the counter, so that a very short run is not a failure
            run.count(self, "attenuations", 0)

    def before_densify(self, run: Run) -> Optional[Edit]:
        if not run.is_due(self.every):
            return None
        opacities = run.primitives.opacities
        rows = (opacities > (-1 if self.raise_opacity else self.baseline)).nonzero()[:, 0]
        weights = (get_blur_levels(run)[rows] / MAX_BLUR) ** self.gamma
        attenuated = opacities[rows] + weights * (self.baseline - opacities[rows])
        run.count(self, "attenuations")
        return Edit(change=Change(rows, {"opacity_logits": torch.logit(attenuated, eps=1e-6)}))
