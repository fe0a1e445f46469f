"""The interface of Inria's accelerated diff_gaussian_rasterization."""

from typing import Any, NamedTuple, Tuple

import torch
from torch import Tensor

from ..kernels.constants import NEAR_PLANE
from .function import rasterize_gaussians
from .inputs import RasterOptions


class GaussianRasterizationSettings(NamedTuple):
    image_height: int
    image_width: int
    tanfovx: float
    tanfovy: float
    bg: Tensor
    scale_modifier: float
    viewmatrix: Tensor
    projmatrix: Tensor
    sh_degree: int
    campos: Tensor
    prefiltered: bool = False  # has no effect
    debug: bool = False  # has no effect
    antialiasing: bool = False


class GaussianRasterizer(torch.nn.Module):
    """Call it with means3D, means2D, opacities, dc, shs, colors_precomp, scales, rotations and cov3D_precomp.

    It returns the image [3,H,W], the radii [N] and the inverse depth [1,H,W]. `means2D` [N,3] only receives the screen
    gradient. If `dc` is given, `shs` holds only degrees 1 and up.
    """

    def __init__(self, raster_settings: Any) -> None:
        super().__init__()
        self.raster_settings = raster_settings

    def forward(self, *args: Any, **kwargs: Any) -> Tuple[Any, ...]:
        return rasterize_gaussians(self.raster_settings, RasterOptions(), *args, **kwargs)[:3]

    def markVisible(self, positions: Tensor) -> Tensor:
        view = self.raster_settings.viewmatrix
        return positions @ view[:3, 2] + view[3, 2] > NEAR_PLANE
