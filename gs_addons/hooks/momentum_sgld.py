from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar, Optional

from torch import Tensor

from ..core import Hook, Run, require, require_number
from ..ops.langevin import GradientMoments, LangevinParameters, compute_langevin_shift

_REFERENCE_EXTENT = 5.0  # approximate extent of the scenes that 3DGS-MCMC's noise rate was tuned on


@dataclass(frozen=True)
class MomentumSGLD(Hook):
    """Adds Denoising-GS's momentum drift, noise and local-frame step to Adam's position update (ECCV 2026).

        optimizer = with_hooks(MomentumSGLD(), iterations=30_000)(torch.optim.Adam(groups))

    Attributes:
        drift: the paper's α. The momentum is Adam's own, so this is a relative learning rate increase.
        denoise: the paper's β₂. Where position and scale gradients are largest on the same local axis, the Gaussian
            descends along that axis by up to this fraction of the learning rate.
        noise: 3DGS-MCMC's noise rate. Defaults to the trainer's if it delegates its noise to the hook, otherwise 0.
        noise_limit: the maximum noise scale, in standard deviations of the Gaussian.
    """

    key: ClassVar[str] = "sgld"
    replaces_noise: ClassVar[bool] = True

    drift: float = 0.05
    denoise: float = 0.5
    noise: Optional[float] = None
    noise_limit: float = 1.0

    def __post_init__(self) -> None:
        require_number("sgld.drift", self.drift)
        require_number("sgld.denoise", self.denoise)
        require_number("sgld.noise_limit", self.noise_limit)
        if self.noise is not None:
            require_number("sgld.noise", self.noise)

    def setup(self, run: Run) -> None:
        is_adam = run.moments("means").decays[1] > 0
        require(is_adam or not (self.drift or self.denoise), "MomentumSGLD requires Adam's moments; use Adam or AdamW")

    def after_update(self, run: Run) -> Optional[Tensor]:
        position, scale = run.moments("means"), run.moments("log_scales")
        inputs = run.gradient("means"), position.momentum, position.variance, run.gradient("log_scales"), scale.variance
        # Densification replaces the parameters, so that iteration has no gradients and no Adam step.
        has_descent = (self.drift or self.denoise) and all(tensor is not None for tensor in inputs)
        noise = (run.noise_rate or 0.0) if self.noise is None else self.noise
        if not (has_descent or noise):
            return None
        steps = max(1, run.schedule.get_step(run.iteration)) if run.is_bias_corrected else math.inf
        momentum_correction, variance_correction = (1 - decay**steps for decay in position.decays)
        rates = LangevinParameters(
            drift=self.drift * position.learning_rate / momentum_correction,
            denoise=self.denoise * position.learning_rate,
            # Σ has units of length² and the learning rate of length, so divide by the squared extent.
            noise=noise * position.learning_rate * (_REFERENCE_EXTENT / run.extent) ** 2,
            noise_limit=self.noise_limit,
            variance_correction=variance_correction,
            eps=max(position.eps, 1e-30),
        )
        descent = GradientMoments(*inputs) if has_descent else None  # type: ignore[arg-type]
        return compute_langevin_shift(*run.primitives[1:], descent, run.stepped_rows, rates, run.next_seed())
