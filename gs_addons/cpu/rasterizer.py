"""The interface of diff_gaussian_rasterization, with one subclass per host's variant."""

import types
from typing import Any, Tuple

import torch
from torch import Tensor

from ..common.errors import require
from .projection import NEAR_PLANE
from .rasterize import RasterOptions, RasterOutput, rasterize_gaussians

_INV_COV_ESTIMATOR = 2


class GaussianRasterizationSettings(types.SimpleNamespace):
    """Accepts the keywords of every variant. Variant-specific ones, such as `kernel_size`, apply when present."""


class GaussianRasterizer(torch.nn.Module):
    """Returns the image and the radii, like the 2023 version of 3DGS."""

    _options = RasterOptions()

    def __init__(self, raster_settings: GaussianRasterizationSettings) -> None:
        super().__init__()
        self.raster_settings = raster_settings

    def select_outputs(self, output: RasterOutput) -> Tuple[Tensor, ...]:
        return output.image, output.radii

    def forward(self, *args: Any, **kwargs: Any) -> Tuple[Tensor, ...]:
        return self.select_outputs(rasterize_gaussians(self.raster_settings, self._options, *args, **kwargs))

    def markVisible(self, positions: Tensor) -> Tensor:
        view = self.raster_settings.viewmatrix
        return positions @ view[:3, 2] + view[3, 2] > NEAR_PLANE


class DepthRasterizer(GaussianRasterizer):
    """The 2024 version of 3DGS, which also returns inverse depth."""

    _options = RasterOptions(inverse_depth=True)

    def select_outputs(self, output: RasterOutput) -> Tuple[Tensor, ...]:
        return output.image, output.radii, output.inverse_depth


class SteepRasterizer(GaussianRasterizer):
    """The gradient of `splitting_mats[:, 0, 0]` is o·∂loss/∂o: the CUDA sum with pixels weighted by the splat."""

    def forward(self, *args: Any, opacities: Tensor, splitting_mats: Tensor, **kwargs: Any) -> Tuple[Tensor, ...]:
        is_supported = self.raster_settings.S_estimator == _INV_COV_ESTIMATOR
        require(is_supported or not torch.is_grad_enabled(), "on a CPU, pass --S_estimator inv_cov")
        return super().forward(*args, opacities=opacities * (1 + splitting_mats[:, 0, :1]), **kwargs)


class MipRasterizer(GaussianRasterizer):
    _options = RasterOptions(absolute_gradient=True)


class PixelRasterizer(GaussianRasterizer):
    _options = RasterOptions(coverage=True)

    def select_outputs(self, output: RasterOutput) -> Tuple[Tensor, ...]:
        return output.image, output.radii, output.coverage


class McmcRasterizer(PixelRasterizer):
    def select_outputs(self, output: RasterOutput) -> Tuple[Tensor, ...]:
        return output.image, output.radii, (output.coverage[:, 0] > 0).int()
