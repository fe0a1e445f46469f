"""The autograd function of both back ends."""

import importlib
import weakref
from typing import Any, List, MutableSet, NamedTuple, Optional, Tuple, Type

import torch
from torch import Tensor

from ..common.errors import AddonsError
from ..ops import backend
from .cuda import CudaPass
from .inputs import Gaussians, RasterOptions, build_camera, convert_gaussians
from .offsets import add_render_offsets
from .raster_pass import RasterPass

# While this has a member, each backward pass also sets `RasterPass.absolute_gradient`.
ABSOLUTE_GRADIENT_READERS: MutableSet[Any] = weakref.WeakSet()


class RasterOutput(NamedTuple):
    image: Tensor  # [3,H,W]
    radii: Tensor  # [N]
    inverse_depth: Tensor  # [1,H,W]
    pixel_counts: Any  # [N,1], or None

    @property
    def is_used(self) -> Tensor:
        return (self.pixel_counts[:, 0] > 0).int()


def rasterize_gaussians(
    settings: Any,
    options: RasterOptions,
    means3D: Tensor,
    means2D: Optional[Tensor],
    opacities: Tensor,
    dc: Optional[Tensor] = None,
    shs: Optional[Tensor] = None,
    colors_precomp: Optional[Tensor] = None,
    scales: Optional[Tensor] = None,
    rotations: Optional[Tensor] = None,
    cov3D_precomp: Optional[Tensor] = None,
) -> RasterOutput:
    if (shs is None) == (colors_precomp is None):
        raise AddonsError("pass exactly one of shs and colors_precomp")
    colors = colors_precomp if shs is None else dc
    gaussians = Gaussians(
        add_render_offsets(means3D), means2D, scales, rotations, opacities, colors, shs, cov3D_precomp
    )
    gaussians, device = convert_gaussians(gaussians, int(settings.sh_degree)), means3D.device
    raster_pass = _select_back_end(device)(build_camera(settings, device, shs is not None), options)
    return RasterOutput(*_Rasterize.apply(raster_pass, getattr(settings, "depth_threshold", None), *gaussians))


def find_raster_pass(image: Tensor, row_count: int) -> Optional[RasterPass]:
    """Return the one pass in the autograd graph of `image`, if it has that image's size and `row_count` Gaussians."""
    passes: List[RasterPass] = []
    nodes: List[Any] = [image.grad_fn]
    visited = {None}
    while nodes:
        node = nodes.pop()
        if node not in visited:
            visited.add(node)
            if isinstance(getattr(node, "raster_pass", None), RasterPass):
                passes.append(node.raster_pass)
            else:
                nodes += [parent for parent, _ in node.next_functions]
    if len(passes) != 1 or passes[0].options.is_opaque:
        return None
    camera, radii = passes[0].camera, passes[0].radii
    return passes[0] if (camera.height, camera.width, len(radii)) == (*image.shape[-2:], row_count) else None


def _select_back_end(device: torch.device) -> Type[RasterPass]:
    if backend.has_driver(device) and (device.type == "cuda" or backend.get_requested_backend() == "cuda"):
        return CudaPass
    if device.type != "cpu":
        raise AddonsError(f"the rasterizer needs an NVIDIA GPU or the CPU, not {device}")
    return importlib.import_module(".cpu.cpu_pass", __package__).CpuPass  # Numba is optional, and slow to import


class _Rasterize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, raster_pass: RasterPass, depth_threshold: Optional[float], *tensors: Any) -> Tuple[Any, ...]:
        (image, inverse_depth, pixel_counts), buffers = raster_pass.render(Gaussians(*tensors))
        ctx.raster_pass, ctx.depth_threshold, radii = raster_pass, depth_threshold, raster_pass.radii
        ctx.save_for_backward(radii, *tensors, *buffers)  # with `radii`, autograd detects an in-place change
        ctx.mark_non_differentiable(*(radii,) if pixel_counts is None else (radii, pixel_counts))
        ctx.set_materialize_grads(False)
        return image, radii, inverse_depth, pixel_counts

    @staticmethod
    @backend.forbid_double_backward
    def backward(ctx: Any, grad_image: Any, _: None, grad_depth: Optional[Tensor], __: None) -> Tuple[Any, ...]:
        raster_pass, saved, input_count = ctx.raster_pass, ctx.saved_tensors[1:], len(Gaussians._fields)
        gaussians, camera, options = Gaussians(*saved[:input_count]), raster_pass.camera, raster_pass.options
        if grad_image is None:
            grad_image = gaussians.means.new_zeros((3, camera.height, camera.width))
        grad_depth = None if grad_depth is None else grad_depth.contiguous()
        sums_absolute_gradient = options.has_absolute_gradient or bool(ABSOLUTE_GRADIENT_READERS)
        is_needed = ctx.needs_input_grad[2:]
        grads = raster_pass.backpropagate(
            gaussians, saved[input_count:], grad_image.contiguous(), grad_depth, is_needed, sums_absolute_gradient
        )
        if is_needed[1] and options.has_absolute_gradient:
            grads.screen_points[:, 2] = raster_pass.absolute_gradient
        if is_needed[1] and ctx.depth_threshold is not None:  # Pixel-GS scales it down near the camera
            view = camera.view.view(4, 4)
            depths = (gaussians.means * view[:3, 2]).sum(1, keepdim=True) + view[3, 2]
            grads.screen_points.mul_((depths / ctx.depth_threshold).square_().clamp_(max=1).nan_to_num_(0))
        return (None, None, *(gradient if flag else None for gradient, flag in zip(grads, is_needed)))
