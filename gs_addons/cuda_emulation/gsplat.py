"""CPU emulation of `gsplat.rasterization` for pinhole cameras: batched, packed or unpacked, and distributed."""

from __future__ import annotations

import os
import sys
from types import SimpleNamespace
from typing import Any, Callable, Dict, List, Optional, Tuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from ..common.distributed import DistributedContext
from ..common.errors import require
from ..kernels.constants import NEAR_PLANE
from ..ops.geometry import compute_projection_matrix, divide_gaussians
from ..rasterizer import GaussianRasterizationSettings
from ..rasterizer.cpu.binning import MIN_ALPHA
from ..rasterizer.cpu.cpu_pass import compute_radii
from ..rasterizer.function import rasterize_gaussians
from ..rasterizer.inputs import Gaussians, RasterOptions, build_camera
from .contracts import require_float32

_UNSUPPORTED_OPTIONS = "with_ut", "with_eval3d", "covars"


def rasterization(
    means: Tensor,
    quats: Tensor,
    scales: Tensor,
    opacities: Tensor,
    colors: Tensor,
    viewmats: Tensor,
    Ks: Tensor,
    width: int,
    height: int,
    near_plane: float = 0.01,
    sh_degree: Optional[int] = None,
    packed: bool = True,
    backgrounds: Optional[Tensor] = None,
    render_mode: str = "RGB",
    absgrad: bool = False,
    rasterize_mode: str = "classic",
    distributed: bool = False,
    sparse_grad: bool = False,
    camera_model: str = "pinhole",
    **options: Any,
) -> Tuple[Tensor, Tensor, Dict[str, Any]]:
    """Camera parameters receive no gradient, and `absgrad` is split evenly between x and y."""
    unsupported = [name for name in _UNSUPPORTED_OPTIONS if options.get(name) not in (None, False)]
    is_supported = not unsupported and camera_model == "pinhole"
    require(is_supported, f"the CPU rasterizer does not support {unsupported or camera_model}")
    require(render_mode in ("RGB", "RGB+D", "RGB+ED"), f"the CPU rasterizer has no render_mode={render_mode}")
    _check_tensors(sh_degree, means, quats, scales, opacities, colors, viewmats, Ks, backgrounds)
    require(packed or not sparse_grad, "gsplat's sparse_grad=True requires packed=True")
    require(not (packed and backgrounds is not None and _is_newer_than_1_4()), "gsplat rejects backgrounds if packed")
    require(not (absgrad and distributed), "gsplat does not support absgrad with distributed=True")
    has_shared_colors = colors.dim() == (2 if sh_degree is None else 3)
    require(has_shared_colors or not distributed, "gsplat does not support per-camera colors with distributed=True")
    ranks = DistributedContext("sharded" if distributed else "independent", means.device)
    local_indices = range(ranks.rank * len(Ks), (ranks.rank + 1) * len(Ks))
    z_scale = NEAR_PLANE / near_plane  # NEAR_PLANE is fixed, so scale depths to match `near_plane`
    poses, intrinsics = ranks.gather_shards(viewmats.detach()), ranks.gather_shards(Ks.detach())
    camera_options = width, height, z_scale, rasterize_mode, sh_degree or 0
    cameras, quats = (
        [_build_settings(pose, K, *camera_options) for pose, K in zip(poses, intrinsics)],
        F.normalize(quats),
    )
    geometry = Gaussians(means, None, scales, quats, opacities.contiguous(), None, None, None)
    radii = torch.stack([compute_radii(geometry, build_camera(camera, means.device, False)) for camera in cameras])
    if _is_newer_than_1_4():
        radii = radii * (opacities >= MIN_ALPHA)
    require(
        not distributed or (radii.any() if packed else radii.numel()),
        "gsplat fails on a rank that has no Gaussians or, with packed=True, no visible Gaussians",
    )

    info, screen = _create_screen_points(radii, packed, width, height, absgrad)
    columns = means, scales, quats, opacities[:, None], colors if sh_degree is None else colors.flatten(-2)
    table = torch.cat([screen, *(column.expand(len(cameras), -1, -1) for column in columns)], dim=2)
    if ranks.sharded:
        table = _GatherShards.apply(table, ranks)
    render_options = sh_degree is not None, z_scale, render_mode, absgrad
    renders = [_render_view(table[index], cameras[index], *render_options) for index in local_indices]
    image, alpha = (torch.stack(parts) for parts in zip(*renders))
    if backgrounds is not None:
        image = image + (1 - alpha) * F.pad(backgrounds, (0, image.shape[3] - 3))[:, None, None]
    return image, alpha, {**info, "width": width, "height": height, "n_cameras": len(Ks)}


def _is_newer_than_1_4() -> bool:
    import gsplat

    return not gsplat.__version__.startswith("1.4")


def _check_tensors(sh_degree: Optional[int], *values: Any) -> None:
    tensors = dict(zip(("means", "quats", "scales", "opacities", "colors", "viewmats", "Ks", "backgrounds"), values))
    require_float32(**tensors)
    count, camera_count, colors = len(tensors["means"]), len(tensors["viewmats"]), tensors["colors"]
    color_shape = colors.shape[-1:] if sh_degree is None else (max(colors.shape[-2], (sh_degree + 1) ** 2), 3)
    camera_dimension = (camera_count,) if colors.dim() > 1 + len(color_shape) else ()
    shapes = (count, 3), (count, 4), (count, 3), (count,), (*camera_dimension, count, *color_shape)
    camera_shapes = (camera_count, 4, 4), (camera_count, 3, 3), (camera_count, color_shape[-1])
    for (name, tensor), shape in zip(tensors.items(), (*shapes, *camera_shapes)):
        if tensor is not None:
            require(tensor.shape == shape, f"gsplat requires {name} of shape {list(shape)}, not {list(tensor.shape)}")


def _build_settings(
    pose: Tensor, intrinsics: Tensor, width: int, height: int, z_scale: float, mode: str, sh_degree: int
) -> Any:
    scaled_pose = torch.cat([pose[:3] * z_scale, pose[3:]]).double()
    return GaussianRasterizationSettings(
        image_width=width,
        image_height=height,
        tanfovx=0.5 * width / float(intrinsics[0, 0]),
        tanfovy=0.5 * height / float(intrinsics[1, 1]),
        viewmatrix=scaled_pose.T.float().contiguous(),
        projmatrix=(compute_projection_matrix(intrinsics, width, height) @ scaled_pose).T.float().contiguous(),
        campos=pose.inverse()[:3, 3].contiguous(),
        bg=torch.zeros(3),
        scale_modifier=1.0,
        sh_degree=sh_degree,
        antialiasing=mode == "antialiased",
    )


def _create_screen_points(
    radii: Tensor, packed: bool, width: int, height: int, absgrad: bool
) -> Tuple[Dict[str, Any], Tensor]:
    """Return gsplat's `info`, and the zeros [C,N,3] that pass the gradient in pixels to `info["means2d"]`."""
    camera_ids, gaussian_ids = radii.nonzero(as_tuple=True) if packed else (None, None)
    rows: Any = (camera_ids, gaussian_ids) if packed else ...
    output_radii = radii[rows]
    means2d = torch.zeros(*output_radii.shape, 2, requires_grad=torch.is_grad_enabled())
    to_pixels = torch.tensor([2 / width, 2 / height])
    screen = torch.zeros(*radii.shape, 3)
    screen[rows] = F.pad(means2d * to_pixels, (0, 1))
    if absgrad and screen.requires_grad:
        screen.register_hook(lambda gradient: setattr(means2d, "absgrad", gradient[rows][..., 2:] * 0.5 * to_pixels))
    if _is_newer_than_1_4():  # later versions return one radius per axis
        output_radii = torch.stack([output_radii, output_radii], dim=-1)
    return {"means2d": means2d, "radii": output_radii, "camera_ids": camera_ids, "gaussian_ids": gaussian_ids}, screen


def _render_view(
    table: Tensor, camera: Any, has_harmonics: bool, z_scale: float, mode: str, absgrad: bool
) -> Tuple[Tensor, Tensor]:
    screen, means, scales, quats, opacities, colors = table.split([3, 3, 3, 4, 1, table.shape[1] - 14], dim=1)
    options = RasterOptions(has_absolute_gradient=absgrad, is_opaque=True)
    inputs = {"means3D": means, "means2D": screen, "opacities": opacities, "scales": scales, "rotations": quats}
    color_inputs = {"shs": colors.unflatten(1, (-1, 3))} if has_harmonics else {"colors_precomp": colors}
    image = rasterize_gaussians(camera, options, **inputs, **color_inputs).image
    depths = (means @ camera.viewmatrix[:3, 2] + camera.viewmatrix[3, 2]) / z_scale
    values = torch.stack([torch.ones_like(depths), depths, torch.zeros_like(depths)], dim=1)
    options = options._replace(has_absolute_gradient=False)
    alpha, depth, _ = rasterize_gaussians(camera, options, **inputs, colors_precomp=values).image
    if mode != "RGB":
        image = torch.cat([image, (depth / alpha.clamp(min=1e-10) if mode == "RGB+ED" else depth)[None]])
    return image.permute(1, 2, 0), alpha[..., None]


class _GatherShards(torch.autograd.Function):
    """Concatenates the tables [C,N,K] of all ranks along N."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, ranks: DistributedContext) -> Tensor:
        counts = ranks.gather_values(table.shape[1])
        ctx.rows = slice(sum(counts[: ranks.rank]), sum(counts[: ranks.rank + 1]))
        return ranks.gather_rows(table.transpose(0, 1), counts).transpose(0, 1)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Tuple[Tensor, None]:
        summed = grad_output.contiguous().clone()
        dist.all_reduce(summed)
        return summed[:, ctx.rows], None


def launch_workers(main: Callable[..., Any], arguments: Any, verbose: bool = False) -> None:
    """Replaces `gsplat.distributed.cli`: runs `main` in a single process, or in each process started by torchrun."""
    rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if world_size > 1:
        dist.init_process_group("gloo")
    main(rank, rank, world_size, arguments)
    if world_size > 1:
        dist.destroy_process_group()


def _compute_relocation(opacities: Tensor, scales: Tensor, ratios: Tensor, **_: Any) -> Tuple[Tensor, Tensor]:
    new_opacities, new_scales = divide_gaussians(opacities.reshape(-1), scales, ratios)
    return new_opacities.view_as(opacities), new_scales  # splatfacto's opacities are [N,1]


def disable_cuda_build() -> None:
    """Call before importing gsplat. After 1.5.3, the import compiles CUDA code if a toolkit is installed."""
    sys.modules.setdefault("gsplat.cuda._backend", SimpleNamespace(_C=None))  # type: ignore[arg-type]


def list_replacements() -> List[Tuple[Any, str, Any]]:
    """Return (owner, attribute name, replacement) for each CUDA-only gsplat function that training calls."""
    disable_cuda_build()
    import gsplat
    import gsplat.distributed
    from gsplat.cuda._torch_impl import _quat_scale_to_covar_preci
    from gsplat.strategy import ops

    return [
        (gsplat, "rasterization", rasterization),
        (gsplat.rendering, "rasterization", rasterization),
        (gsplat.distributed, "cli", launch_workers),
        (ops, "compute_relocation", _compute_relocation),
        (ops, "quat_scale_to_covar_preci", _quat_scale_to_covar_preci),
    ]
