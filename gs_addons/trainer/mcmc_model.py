"""3DGS-MCMC densification (Kheradmand et al., 2024), with the method names that its adapter looks up."""

import math
from typing import Optional

from torch import Tensor

from ..engine.tensors import ModelTensors
from ..ops.geometry import divide_opacity
from ..ops.langevin import LangevinParameters, compute_langevin_shift
from ..ops.ranking import sample_rows
from .model import MIN_OPACITY, Gaussians

_GROWTH_FACTOR = 1.05
_REGULARIZATION_WEIGHT = 0.01


class McmcGaussians(Gaussians):
    def compute_regularization(self) -> Tensor:
        return _REGULARIZATION_WEIGHT * (self.opacities.mean() + self.scales.mean())

    def add_noise(self, noise_lr: float, seed: int) -> None:
        rates = LangevinParameters(
            drift=0, denoise=0, noise=noise_lr, noise_limit=math.inf, variance_correction=1, eps=0
        )
        means, log_scales, quaternions, logits = ModelTensors(self.optimizer).get_primitives()
        means += compute_langevin_shift(log_scales, quaternions, logits, None, None, rates, seed)

    def relocate_gs(self, dead_mask: Tensor) -> None:
        dead, alive = dead_mask.nonzero()[:, 0], (~dead_mask).nonzero()[:, 0]
        if len(dead) and len(alive):
            sources = self._sample_alives(probs=self.opacities[alive, 0], num=len(dead), alive_indices=alive)
            self._divide_among_copies(sources)
            for parameter in self.parameters.values():
                parameter[dead] = parameter[sources]
                parameter.grad = None

    def add_new_gs(self, cap_max: int) -> int:
        count = max(0, min(cap_max, math.ceil(_GROWTH_FACTOR * len(self))) - len(self))
        if count:
            sources = self._sample_alives(probs=self.opacities[:, 0], num=count)
            self._divide_among_copies(sources)
            self.densification_postfix(sources)
        return count

    def _sample_alives(self, probs: Tensor, num: int, alive_indices: Optional[Tensor] = None) -> Tensor:
        indices = sample_rows(probs, num, self.generator)
        return indices if alive_indices is None else alive_indices[indices]

    def _divide_among_copies(self, sources: Tensor) -> None:
        rows, copy_counts = sources.unique(return_counts=True)
        opacities, scale_factors = divide_opacity(self.opacities[rows, 0], copy_counts + 1)
        self.parameters["opacity"][rows] = opacities.clamp(min=MIN_OPACITY).logit(eps=1e-7)[:, None]
        self.parameters["scaling"][rows] += scale_factors.log()[:, None]
        for name in self.parameters:
            self.reset_moments(name, rows)
