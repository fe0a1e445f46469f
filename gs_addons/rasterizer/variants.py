"""Each trainer's variant of diff_gaussian_rasterization, on this rasterizer."""

import collections
import inspect
from typing import Any, Callable, Dict, Mapping, NamedTuple, Optional, Sequence, Tuple

import torch
from torch import Tensor

from ..common.errors import AddonsError
from ..kernels.constants import TILE_SIZE
from ..ops.geometry import divide_gaussians
from . import interface
from .function import rasterize_gaussians
from .inputs import RasterOptions
from .sparse_adam import SparseGaussianAdam

MODULE_NAME, ACCELERATED = "diff_gaussian_rasterization", "AcceleratedRasterizer"
INPUTS = "means3D", "means2D", "opacities", "shs", "colors_precomp", "scales", "rotations", "cov3D_precomp"
SETTINGS = interface.GaussianRasterizationSettings._fields[:-1]  # without `antialiasing`


class Variant(NamedTuple):
    settings: Tuple[str, ...] = SETTINGS
    inputs: Tuple[str, ...] = INPUTS
    outputs: Tuple[str, ...] = ("image", "radii")
    options: RasterOptions = RasterOptions()

    def bind_inputs(self, args: Sequence[Optional[Tensor]], kwargs: Mapping[str, Optional[Tensor]]) -> Dict[str, Any]:
        """Return the inputs of a call that are not None, by name."""
        unknown = kwargs.keys() - self.inputs[len(args) :]
        if unknown:
            raise AddonsError(f"this trainer's rasterizer does not accept {' or '.join(sorted(unknown))}")
        return {name: value for name, value in (*zip(self.inputs, args), *kwargs.items()) if value is not None}

    def render(self, settings: Any, inputs: Mapping[str, Any]) -> Tuple[Tensor, ...]:
        output = rasterize_gaussians(settings, self.options, **inputs)
        return tuple(getattr(output, name) for name in self.outputs)


_DEPTH = Variant((*SETTINGS, "antialiasing"), outputs=("image", "radii", "inverse_depth"))
VARIANTS = {
    "GaussianRasterizer": Variant(),
    "DepthRasterizer": _DEPTH,
    ACCELERATED: _DEPTH._replace(inputs=(*INPUTS[:3], "dc", *INPUTS[3:])),
    "MipRasterizer": Variant(
        (*SETTINGS[:4], "kernel_size", "subpixel_offset", *SETTINGS[4:]),
        options=RasterOptions(has_absolute_gradient=True),
    ),
    "PixelRasterizer": Variant(
        (*SETTINGS[:6], "depth_threshold", *SETTINGS[6:]),
        outputs=("image", "radii", "pixel_counts"),
        options=RasterOptions(counts_pixels=True),
    ),
    "McmcRasterizer": Variant(outputs=("image", "radii", "is_used"), options=RasterOptions(counts_pixels=True)),
}


def build_module_members(variant: Variant, render: Optional[Callable[..., Any]] = None) -> Dict[str, Any]:
    """Return what the module of `variant` exports. `render` replaces `variant.render`."""
    render_inputs = render or variant.render

    class GaussianRasterizer(interface.GaussianRasterizer):
        def forward(self, *args: Optional[Tensor], **kwargs: Optional[Tensor]) -> Tuple[Tensor, ...]:
            return render_inputs(self.raster_settings, variant.bind_inputs(args, kwargs))

    # Callers identify the variant by this signature.
    parameters = [inspect.Parameter(key, inspect.Parameter.POSITIONAL_OR_KEYWORD) for key in ("self", *variant.inputs)]
    GaussianRasterizer.forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    GaussianRasterizer.forward.is_supplied = not variant.options.is_opaque  # type: ignore[attr-defined]
    settings = collections.namedtuple("GaussianRasterizationSettings", variant.settings)  # type: ignore[misc]
    members = {"GaussianRasterizer": GaussianRasterizer, "GaussianRasterizationSettings": settings}
    # Trainers detect the accelerated variant by its optimizer.
    return {**members, "SparseGaussianAdam": SparseGaussianAdam} if "dc" in variant.inputs else members


def mask_first_warps(planes: Tensor) -> Tensor:
    """Zero `planes` [...,H,W] outside the first two pixel rows of each tile.

    The accelerated rasterizer reads a tile's last contributor from those only, so its gradient is exact only there.
    """
    return planes * (torch.arange(planes.shape[-2], device=planes.device)[:, None] % TILE_SIZE < 2)


def compute_relocation(opacities: Tensor, scales: Tensor, copy_counts: Tensor, *_: Any) -> Tuple[Tensor, Tensor]:
    """3DGS-MCMC's extension also takes a table of binomial coefficients, which this does not need."""
    return divide_gaussians(opacities, scales, copy_counts)
