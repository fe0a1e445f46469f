from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar, Optional

import torch
from torch import Tensor

from ..core import Hook, Run, require, require_number
from ..ops.langevin import GradientMoments, LangevinParameters, compute_langevin_shift

_REFERENCE_EXTENT = 5.0  # approximate extent of the scenes that 3DGS-MCMC's noise rate was tuned on
_MOMENTUM_KEYS = "sgld.momentum.x", "sgld.momentum.y", "sgld.momentum.z"


@dataclass(frozen=True)
class MomentumSGLD(Hook):
    """Adds Denoising-GS's momentum drift, noise and local-frame step to Adam's position update (ECCV 2026).

        optimizer = with_hooks(MomentumSGLD(), iterations=30_000)(torch.optim.Adam(groups))

    Attributes:
        drift: the paper's α. With Adam's own momentum, this is a relative learning rate increase.
        denoise: the paper's β₂. Where position and scale gradients are largest on the same local axis, the Gaussian
            descends along that axis by up to this fraction of the learning rate.
        noise: 3DGS-MCMC's noise rate. Defaults to the trainer's if it delegates its noise to the hook, otherwise 0.
        noise_limit: the maximum noise scale, in standard deviations of the Gaussian.
        rescale_noise: make the noise independent of the scene's units. If False, it is 3DGS-MCMC's.
        momentum_decay: the paper's β₁. By default, the drift uses Adam's momentum, which needs no memory.
    """

    key: ClassVar[str] = "sgld"
    replaces_noise: ClassVar[bool] = True

    drift: float = 0.05
    denoise: float = 0.5
    noise: Optional[float] = None
    noise_limit: float = 1.0
    rescale_noise: bool = True
    momentum_decay: Optional[float] = None

    def __post_init__(self) -> None:
        require_number("sgld.drift", self.drift)
        require_number("sgld.denoise", self.denoise)
        require_number("sgld.noise_limit", self.noise_limit)
        if self.noise is not None:
            require_number("sgld.noise", self.noise)
        if self.momentum_decay is not None:
            require_number("sgld.momentum_decay", self.momentum_decay, 0, 0.999)
            require(self.drift, "sgld.momentum_decay has no effect with sgld.drift=0")

    def setup(self, run: Run) -> None:
        is_adam = run.moments("means").decays[1] > 0
        require(is_adam or not (self.drift or self.denoise), "MomentumSGLD requires Adam's moments; use Adam or AdamW")
        for name in _MOMENTUM_KEYS * (self.momentum_decay is not None):
            run.rows.declare(name, 0.0)

    def after_update(self, run: Run) -> Optional[Tensor]:
        position, scale = run.moments("means"), run.moments("log_scales")
        gradient = run.gradient("means")
        if self.momentum_decay is not None and gradient is not None:
            for name, values in zip(_MOMENTUM_KEYS, gradient.T):
                run.rows[name].lerp_(values.float().nan_to_num(0, 0, 0), 1 - self.momentum_decay)
            momentum = torch.stack([run.rows[name] for name in _MOMENTUM_KEYS], 1)
            position = position._replace(momentum=momentum, decays=(self.momentum_decay, position.decays[1]))
        inputs = gradient, position.momentum, position.variance, run.gradient("log_scales"), scale.variance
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
            noise=noise * position.learning_rate * ((_REFERENCE_EXTENT / run.extent) ** 2 if self.rescale_noise else 1),
            noise_limit=self.noise_limit,
            variance_correction=variance_correction,
            eps=max(position.eps, 1e-30),
        )
        descent = GradientMoments(*inputs) if has_descent else None  # type: ignore[arg-type]
        return compute_langevin_shift(*run.primitives[1:], descent, run.stepped_rows, rates, run.next_seed())
