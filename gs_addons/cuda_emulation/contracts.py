"""Input requirements of each CUDA variant of diff_gaussian_rasterization.

The emulation raises AddonsError wherever the CUDA code would crash or silently return a wrong result.
"""

from __future__ import annotations

import collections
import inspect
import weakref
from typing import Any, Dict, NamedTuple, Optional, Tuple, Type

import torch
import torch.nn.functional as F
from torch import Tensor

from ..common.errors import require
from ..common.log import logger
from ..cpu import rasterizer
from .call_sites import RasterizerUsage

ACCELERATED = "AcceleratedRasterizer"
_SETTINGS = (
    "image_height", "image_width", "tanfovx", "tanfovy", "bg", "scale_modifier", "viewmatrix", "projmatrix",
    "sh_degree", "campos", "prefiltered", "debug",
)  # fmt: skip
_MIP_SETTINGS = *_SETTINGS[:4], "kernel_size", "subpixel_offset", *_SETTINGS[4:]
INPUTS = "means3D", "means2D", "opacities", "shs", "colors_precomp", "scales", "rotations", "cov3D_precomp"
_THREE_OUTPUT_CLASSES = rasterizer.DepthRasterizer, rasterizer.PixelRasterizer, rasterizer.McmcRasterizer
_BETAS = 0.9, 0.999
_TILE_SIZE, _WARP_ROWS = 16, 2


class _Variant(NamedTuple):
    base_class: Type[rasterizer.GaussianRasterizer]
    settings: Tuple[str, ...] = _SETTINGS
    inputs: Tuple[str, ...] = INPUTS


_VARIANTS = {
    "GaussianRasterizer": _Variant(rasterizer.GaussianRasterizer),
    "DepthRasterizer": _Variant(rasterizer.DepthRasterizer, (*_SETTINGS, "antialiasing")),
    ACCELERATED: _Variant(rasterizer.DepthRasterizer, (*_SETTINGS, "antialiasing"), (*INPUTS[:3], "dc", *INPUTS[3:])),
    "MipRasterizer": _Variant(rasterizer.MipRasterizer, _MIP_SETTINGS),
    "PixelRasterizer": _Variant(rasterizer.PixelRasterizer, (*_SETTINGS[:6], "depth_threshold", *_SETTINGS[6:])),
    "McmcRasterizer": _Variant(rasterizer.McmcRasterizer),
    "SteepRasterizer": _Variant(rasterizer.SteepRasterizer, (*_SETTINGS, "S_estimator"), (*INPUTS, "splitting_mats")),
}


def matches_variant(name: str, usage: RasterizerUsage) -> bool:
    """Whether the trainer's call sites in `usage` are compatible with the variant `name`."""
    variant = _VARIANTS[name]
    output_count = 3 if variant.base_class in _THREE_OUTPUT_CLASSES else 2
    return (
        usage.modules <= {"diff_gaussian_rasterization"}
        and usage.settings <= {tuple(sorted(variant.settings))}
        and usage.inputs <= {*variant.inputs, *["dc"] * (name == "DepthRasterizer")}  # used with sparse Adam
        and usage.output_counts <= {output_count}
        and usage.image_channels == 3
        and usage.screen_columns <= {3}
    )


def build_variant_members(name: str) -> Dict[str, Any]:
    """Return the classes that the module of the variant `name` exports."""
    variant = _VARIANTS[name]

    class GaussianRasterizer(variant.base_class):  # type: ignore[name-defined]
        def forward(self, *args: Optional[Tensor], **kwargs: Optional[Tensor]) -> Tuple[Tensor, ...]:
            unknown = sorted(set(kwargs) - set(variant.inputs[len(args) :]))
            require(not unknown, f"this trainer's rasterizer does not accept {' or '.join(unknown)}")
            inputs = {key: value for key, value in (*zip(variant.inputs, args), *kwargs.items()) if value is not None}
            _check_inputs(inputs, self.raster_settings)
            if name == ACCELERATED:
                _check_sh_inputs(inputs)
            outputs = super().forward(**inputs)
            if name == ACCELERATED:
                _check_visible_gaussians(*outputs)
                _drop_sparse_tile_gradients(outputs[0], outputs[2])
            elif name == "DepthRasterizer" and outputs[2].requires_grad:
                outputs[2].register_hook(_check_depth_gradient)
            return outputs

    # Callers identify the variant by this signature.
    parameters = [inspect.Parameter(key, inspect.Parameter.POSITIONAL_OR_KEYWORD) for key in ("self", *variant.inputs)]
    GaussianRasterizer.forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    settings = collections.namedtuple("GaussianRasterizationSettings", variant.settings)  # type: ignore[misc]
    members = {"GaussianRasterizer": GaussianRasterizer, "GaussianRasterizationSettings": settings}
    return {**members, "SparseGaussianAdam": SparseGaussianAdam} if name == ACCELERATED else members


def require_float32(**values: Any) -> None:
    for name, value in values.items():
        if isinstance(value, Tensor):
            require(value.dtype == torch.float32, f"the rasterizer requires {name} in float32, not {value.dtype}")


def _needs_gradient(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def _check_inputs(inputs: Dict[str, Tensor], settings: Any) -> None:
    require_float32(**inputs, **settings._asdict())
    require(("shs" in inputs) != ("colors_precomp" in inputs), "pass exactly one of shs and colors_precomp")
    require(
        ("scales" in inputs) == ("rotations" in inputs) != ("cov3D_precomp" in inputs),
        "the rasterizer requires either scales and rotations, or cov3D_precomp",
    )
    opacities = inputs["opacities"]
    require(
        opacities.shape[1:] == (1,) or not _needs_gradient(opacities),
        f"the rasterizer's backward pass requires opacities of shape [N,1], not {list(opacities.shape)}",
    )
    for name in ("scales", "rotations"):
        require(
            name not in inputs or inputs[name].is_contiguous() or not _needs_gradient(*inputs.values()),
            f"the rasterizer's backward pass requires contiguous {name}",
        )


def _check_depth_gradient(gradient: Optional[Tensor]) -> None:
    require(gradient is None or gradient.is_contiguous(), "the inverse depth gradient must be contiguous")


def _check_sh_inputs(inputs: Dict[str, Tensor]) -> None:
    if "shs" not in inputs:
        return
    require("dc" in inputs, "the accelerated rasterizer reads a null pointer if shs is passed without dc")
    rest = inputs["shs"]
    # An empty tensor has a non-null data pointer only if it is a slice of a non-empty one.
    has_storage = rest.numel() or (getattr(rest, "untyped_storage", None) or rest.storage)().size()
    require(
        has_storage or not len(rest) or not _needs_gradient(inputs["dc"]),
        "the accelerated rasterizer computes no gradient for dc if shs has no storage; use SH degree 1 or higher",
    )


def _check_visible_gaussians(image: Tensor, radii: Tensor, inverse_depth: Tensor) -> None:
    if not len(radii) or inverse_depth.any():
        return
    require(not radii.any(), "the accelerated rasterizer makes an illegal access if every visible alpha is below 1/255")
    if image.requires_grad:
        message = "the accelerated rasterizer cannot launch a backward pass when no Gaussian is visible"
        image.register_hook(lambda _: require(False, message))


def _drop_sparse_tile_gradients(image: Tensor, inverse_depth: Tensor) -> None:
    """The accelerated rasterizer reads a tile's last contributor from the tile's first warp only.

    Its backward pass therefore skips a tile if no Gaussian covers the tile's first two pixel rows.
    """
    if image.requires_grad:
        height, width = image.shape[1:]
        is_first_warp = torch.arange(height, device=image.device)[:, None] % _TILE_SIZE < _WARP_ROWS
        covered = F.max_pool2d(inverse_depth.detach() * is_first_warp, _TILE_SIZE, ceil_mode=True) > 0
        mask = covered.repeat_interleave(_TILE_SIZE, 1).repeat_interleave(_TILE_SIZE, 2)[:, :height, :width]
        image.register_hook(lambda gradient: None if gradient is None else gradient * mask)


class SparseGaussianAdam(torch.optim.Adam):
    """Adam on the visible rows only, with fixed betas and no bias correction."""

    def __init__(self, params: Any, lr: float, eps: float) -> None:
        super().__init__(params, lr=lr, eps=eps)
        # 3DGS's initial positions are column-major. The CUDA kernel updates a contiguous copy, so they do not change.
        positions = (group["params"][0] for group in self.param_groups if group.get("name") == "xyz")
        self._frozen_positions = weakref.WeakValueDictionary({id(p): p for p in positions if not p.is_contiguous()})
        if self._frozen_positions:
            logger.warning("as on a GPU, sparse Adam skips the non-contiguous positions until the first densification")

    @torch.no_grad()
    def step(self, visibility: Tensor, N: int) -> None:  # type: ignore[override]
        for group in self.param_groups:
            (parameter,) = group["params"]
            if parameter.grad is None:
                continue
            state = self.state[parameter]
            if not state:
                state["step"] = torch.tensor(0.0)
                state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(parameter), torch.zeros_like(parameter)
            require(
                visibility.dtype == torch.bool and visibility.numel() == N == len(parameter),
                f"sparse Adam requires a bool mask of {len(parameter)} rows, not {visibility.dtype} "
                f"{list(visibility.shape)} with N = {N}",
            )
            if id(parameter) in self._frozen_positions and not parameter.is_contiguous():
                continue
            tensors = parameter, state["exp_avg"], state["exp_avg_sq"]
            require(
                all(tensor.is_contiguous() and tensor.dtype == torch.float32 for tensor in tensors),
                "sparse Adam requires contiguous float32 parameters and moments",
            )
            _update_rows(visibility.nonzero()[:, 0], *tensors, float(group["lr"]), group["eps"])


def _update_rows(rows: Tensor, parameter: Any, exp_avg: Tensor, exp_avg_sq: Tensor, lr: float, eps: float) -> None:
    gradient = parameter.grad[rows]
    momentum = exp_avg[rows] = exp_avg[rows].lerp_(gradient, 1 - _BETAS[0])
    variance = exp_avg_sq[rows] = exp_avg_sq[rows].lerp_(gradient * gradient, 1 - _BETAS[1])
    parameter.index_add_(0, rows, momentum / (variance.sqrt() + eps), alpha=-lr)
