"""A trainer-independent view of the Gaussians."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

MIN_LOG_SCALE = -60.0  # any lower value means a scale of 0


class Primitives(NamedTuple):
    """Detached parameter values. They share memory with the model, so treat them as read-only."""

    means: Tensor  # [N,3]
    log_scales: Tensor  # [N,3]
    quaternions: Tensor  # [N,4], w first, not normalized
    opacity_logits: Tensor  # [N]

    @property
    def scales(self) -> Tensor:
        return self.log_scales.exp()

    @property
    def opacities(self) -> Tensor:
        return self.opacity_logits.sigmoid()

    @property
    def finite(self) -> Tensor:
        """A bool mask [N] of the rows without NaN or infinity. A flat Gaussian may have a log scale of −∞."""
        sums = self.means.sum(1) + self.log_scales.clamp(min=MIN_LOG_SCALE).sum(1) + self.quaternions.sum(1)
        return (sums + self.opacities).isfinite()

    def select_rows(self, rows: Tensor) -> Primitives:
        return Primitives(*(field[rows] for field in self))
