"""Input requirements of each CUDA variant of diff_gaussian_rasterization.

The emulation raises AddonsError wherever the CUDA code would crash or silently return a wrong result.
"""

from __future__ import annotations

import weakref
from typing import Any, Dict, Optional, Tuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..common.errors import require
from ..common.log import logger
from ..kernels.constants import TILE_SIZE
from ..rasterizer import sparse_adam
from ..rasterizer.variants import (
    ACCELERATED,
    INPUTS,
    SETTINGS,
    VARIANTS,
    Variant,
    build_module_members,
    mask_first_warps,
)

STEEP = "SteepRasterizer"
EMULATED_VARIANTS = {**VARIANTS, STEEP: Variant((*SETTINGS, "S_estimator"), (*INPUTS, "splitting_mats"))}
_INV_COV_ESTIMATOR = 2


def build_variant_members(name: str) -> Dict[str, Any]:
    """Return the classes that the module of the variant `name` exports."""
    variant = EMULATED_VARIANTS[name]
    variant = variant._replace(options=variant.options._replace(is_opaque=True))

    def render_inputs(settings: Any, inputs: Dict[str, Tensor]) -> Tuple[Tensor, ...]:
        _check_inputs(inputs, settings)
        if name == ACCELERATED:
            _check_sh_inputs(inputs)
        outputs = variant.render(settings, _fold_splitting_matrices(settings, **inputs) if name == STEEP else inputs)
        if name == ACCELERATED:
            _check_visible_gaussians(*outputs)
            _drop_sparse_tile_gradients(outputs[0], outputs[2])
        elif name == "DepthRasterizer" and outputs[2].requires_grad:
            outputs[2].register_hook(_check_depth_gradient)
        return outputs

    members = build_module_members(variant, render_inputs)
    return {**members, "SparseGaussianAdam": SparseGaussianAdam} if name == ACCELERATED else members


def _fold_splitting_matrices(settings: Any, splitting_mats: Tensor, **inputs: Tensor) -> Dict[str, Tensor]:
    """The gradient of `splitting_mats[:, 0, 0]` is o·∂loss/∂o: SteepGS's sum with pixels weighted by the splat."""
    is_supported = settings.S_estimator == _INV_COV_ESTIMATOR
    require(is_supported or not torch.is_grad_enabled(), "on a CPU, pass --S_estimator inv_cov")
    return {**inputs, "opacities": inputs["opacities"] * (1 + splitting_mats[:, 0, :1])}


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
    """The accelerated rasterizer's backward pass skips a tile if no Gaussian covers the pixels of its first warp."""
    if image.requires_grad:
        height, width = image.shape[1:]
        covered = F.max_pool2d(mask_first_warps(inverse_depth.detach()), TILE_SIZE, ceil_mode=True) > 0
        mask = covered.repeat_interleave(TILE_SIZE, 1).repeat_interleave(TILE_SIZE, 2)[:, :height, :width]
        image.register_hook(lambda gradient: None if gradient is None else gradient * mask)


class SparseGaussianAdam(sparse_adam.SparseGaussianAdam):
    def __init__(self, params: Any, lr: float, eps: float) -> None:
        super().__init__(params, lr=lr, eps=eps)
        # 3DGS's initial positions are column-major. The CUDA kernel updates a contiguous copy, so they do not change.
        positions = (group["params"][0] for group in self.param_groups if group.get("name") == "xyz")
        self._frozen_positions = weakref.WeakValueDictionary({id(p): p for p in positions if not p.is_contiguous()})
        if self._frozen_positions:
            logger.warning("as on a GPU, sparse Adam skips the non-contiguous positions until the first densification")

    def _update_parameter(self, parameter: Any, exp_avg: Tensor, exp_avg_sq: Tensor, group: Any, mask: Tensor) -> None:
        if id(parameter) in self._frozen_positions and not parameter.is_contiguous():
            return
        require(
            all(
                tensor.is_contiguous() and tensor.dtype == torch.float32 for tensor in (parameter, exp_avg, exp_avg_sq)
            ),
            "sparse Adam requires contiguous float32 parameters and moments",
        )
        super()._update_parameter(parameter, exp_avg, exp_avg_sq, group, mask)
