"""The interface of a back end."""

import abc
from typing import Optional, Sequence, Tuple

from torch import Tensor

from .inputs import Camera, Gaussians, RasterOptions

COLOR_SUMS = slice(6, 9)  # columns of the gradient sums; see blending.cu
Outputs = Tuple[Tensor, Tensor, Optional[Tensor]]  # the image [3,H,W], inverse depth [1,H,W] and pixel counts [N,1]


class RasterPass(abc.ABC):
    """One view of the Gaussians. It keeps their sorted splats, so other values blend without another projection."""

    radii: Tensor  # [N] int32, 0 outside the view
    absolute_gradient: Optional[Tensor] = None  # [N], set by `backpropagate` on request

    def __init__(self, camera: Camera, options: RasterOptions) -> None:
        self.camera, self.options = camera, options

    @abc.abstractmethod
    def render(self, gaussians: Gaussians) -> Tuple[Outputs, Sequence[Tensor]]:
        """Call this first, and once. Also returns the buffers that only `backpropagate` needs."""

    @abc.abstractmethod
    def backpropagate(
        self,
        gaussians: Gaussians,
        buffers: Sequence[Tensor],
        grad_image: Tensor,
        grad_depth: Optional[Tensor],
        is_needed: Sequence[bool],
        sums_absolute_gradient: bool,
    ) -> Gaussians:
        """Return at least the gradients for which `is_needed` is true."""

    @abc.abstractmethod
    def blend_values(self, values: Tensor) -> Tensor:
        """Blend the float32 `values` [N,3] with the render's weights over a zero background, into [3,H,W]."""

    @abc.abstractmethod
    def sum_pixels(self, maps: Tensor) -> Tensor:
        """The transpose of `blend_values`: sum the float32 `maps` [3,H,W] with each Gaussian's weights, into [N,3]."""
