"""The rasterizer's inputs in the form that both back ends take, and their validation."""

from __future__ import annotations

from typing import Any, NamedTuple, Optional

import torch
from torch import Tensor

from ..common.errors import AddonsError
from ..kernels.constants import DILATION, MIN_COMPENSATION, ROW_BITS

MAX_ROW_COUNT, MAX_IMAGE_SIDE = 2**ROW_BITS, 16_384
_MAX_SH_COUNT = 16
_MIP_MIN_COMPENSATION = 1e-6
_ROW_SIZES = 3, 3, 3, 4, 1, 3, None, 6  # in the order of `Gaussians`
_ARGUMENT_NAMES = (
    "means3D", "means2D", "scales", "rotations", "opacities", "dc or colors_precomp", "shs", "cov3D_precomp",
)  # fmt: skip


class Gaussians(NamedTuple):
    """The differentiable inputs, or their gradients. Each field of type Any is a tensor or None."""

    means: Tensor
    screen_points: Any  # only receives the screen gradient, in normalized device coordinates
    scales: Any
    rotations: Any
    opacities: Tensor
    dc: Any  # SH degree 0, or final colors if `Camera.term_count` is 0
    shs: Any  # starts at degree 1 if there is `dc`
    covariances: Any  # xx, xy, xz, yy, yz, zz


class RasterOptions(NamedTuple):
    counts_pixels: bool = False  # count the pixels into which each Gaussian is blended
    has_absolute_gradient: bool = False  # the screen gradient's third column is its per-pixel absolute sum
    is_raw: bool = False  # the inputs are log scales, unnormalized quaternions and opacity logits
    is_opaque: bool = False  # hooks cannot reuse the pass, as with the compiled extension that it emulates


class Camera(NamedTuple):
    view: Tensor  # [4,4], for row vectors
    projection: Tensor  # [4,4], world to clip space
    position: Tensor
    background: Tensor
    width: int
    height: int
    tan_x: float
    tan_y: float
    scale_modifier: float
    term_count: int  # the number of active SH coefficients
    is_antialiased: bool
    dilation: float
    min_compensation: float
    ray_offsets: Optional[Tensor]  # [H,W,2], in pixels


def build_camera(settings: Any, device: torch.device, has_harmonics: bool) -> Camera:
    """`settings` has the fields of any variant's GaussianRasterizationSettings."""
    width, height = int(settings.image_width), int(settings.image_height)
    if not (0 < width <= MAX_IMAGE_SIDE and 0 < height <= MAX_IMAGE_SIDE):
        raise AddonsError(f"cannot render {width}x{height} pixels; each side must be from 1 to {MAX_IMAGE_SIDE:,}")
    kernel_size, ray_offsets = getattr(settings, "kernel_size", None), getattr(settings, "subpixel_offset", None)
    if ray_offsets is not None:
        ray_offsets = _convert_tensor("subpixel_offset", ray_offsets.detach(), 2 * width * height, device)
    return Camera(
        _convert_tensor("viewmatrix", settings.viewmatrix, 16, device),
        _convert_tensor("projmatrix", settings.projmatrix, 16, device),
        _convert_tensor("campos", settings.campos, 3, device),
        _convert_tensor("bg", settings.bg, 3, device),
        width, height, float(settings.tanfovx), float(settings.tanfovy), float(settings.scale_modifier),
        (int(settings.sh_degree) + 1) ** 2 if has_harmonics else 0,
        kernel_size is not None or bool(getattr(settings, "antialiasing", False)),
        DILATION if kernel_size is None else float(kernel_size),
        MIN_COMPENSATION if kernel_size is None else _MIP_MIN_COMPENSATION,
        ray_offsets,
    )  # fmt: skip


def convert_gaussians(gaussians: Gaussians, sh_degree: int) -> Gaussians:
    """Return contiguous float32 tensors of consistent sizes."""
    means, shs = gaussians.means, gaussians.shs
    row_count, device = means.shape[0], means.device
    if row_count > MAX_ROW_COUNT:
        raise AddonsError(f"cannot render {row_count:,} Gaussians; the limit is {MAX_ROW_COUNT:,}")
    if not (gaussians.scales is None) == (gaussians.rotations is None) != (gaussians.covariances is None):
        raise AddonsError("pass either scales and rotations, or cov3D_precomp")
    sh_size = 0
    if shs is not None:
        if shs.dim() != 3 or shs.shape[2] != 3:
            raise AddonsError(f"shs must have shape [N,K,3], not {list(shs.shape)}")
        sh_size, stored_count = 3 * shs.shape[1], shs.shape[1] + (gaussians.dc is not None)
        if sh_degree < 0 or not (sh_degree + 1) ** 2 <= stored_count <= _MAX_SH_COUNT:
            raise AddonsError(f"cannot render sh_degree={sh_degree} from {stored_count} coefficients; the limit is 3")
    return Gaussians._make(
        None if tensor is None else _convert_tensor(name, tensor, row_count * (size or sh_size), device)
        for name, tensor, size in zip(_ARGUMENT_NAMES, gaussians, _ROW_SIZES)
    )


def _convert_tensor(name: str, tensor: Tensor, element_count: int, device: torch.device) -> Tensor:
    if tensor.numel() != element_count or tensor.device != device:
        raise AddonsError(
            f"{name} must have {element_count:,} elements on {device}, not {list(tensor.shape)} on {tensor.device}"
        )
    return (tensor if tensor.dtype is torch.float32 else tensor.float()).contiguous()
