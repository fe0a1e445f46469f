"""Renders the model with the rasterizer that is available for its device."""

from __future__ import annotations

import functools
import importlib.util
import inspect
from typing import Any, Callable, Dict, NamedTuple, Optional

import torch
import torch.nn.functional as F
from torch import Tensor

from ..common.errors import require
from ..common.log import logger
from ..datasets.views import NEAR_PLANE, View
from ..ops.geometry import SH_DC
from .model import Gaussians

GPU_RASTERIZERS = "diff_gaussian_rasterization", "gsplat"
_PADDING_DEPTH = 1e7


class RenderOutput(NamedTuple):
    image: Tensor  # [3,H,W], composited over the view's background
    visible: Tensor  # [N] bool
    screen_gradient: Callable[[], Tensor]  # [N,2] in normalized device coordinates; call after backward()


@functools.lru_cache(maxsize=None)
def find_gpu_rasterizer() -> Optional[str]:
    return next((name for name in GPU_RASTERIZERS if importlib.util.find_spec(name)), None)


def require_device(name: str) -> str:
    indexed_names = (f"cuda:{index}" for index in range(torch.cuda.device_count()))
    names = ["cpu", "cuda", *indexed_names] if name != "cpu" and torch.cuda.is_available() else ["cpu"]
    require(name in names, f"--device {name!r} is unavailable; choose from auto, {', '.join(names)}")
    return name


def choose_device(name: str = "auto") -> torch.device:
    hint = "install gsplat or diff-gaussian-rasterization"
    if name == "auto":
        if torch.cuda.is_available() and not find_gpu_rasterizer():
            logger.warning("training on the CPU; to use the GPU, %s", hint)
        name = "cuda" if torch.cuda.is_available() and find_gpu_rasterizer() else "cpu"
    if require_device(name) != "cpu":
        require(find_gpu_rasterizer(), f"no GPU rasterizer is installed; {hint}, or pass --device cpu")
        torch.cuda.set_device(torch.device(name).index or 0)  # the rasterizers launch on the current device
    return torch.device(name)


def render_model(model: Gaussians, view: View) -> RenderOutput:
    means = model.parameters["xyz"]
    if means.is_cuda and find_gpu_rasterizer() == "gsplat":
        return _render_with_gsplat(model, view)
    settings = {
        "image_height": view.image_height,
        "image_width": view.image_width,
        "tanfovx": view.tan_x,
        "tanfovy": view.tan_y,
        "bg": means.new_zeros(3) if view.background is None else view.background,
        "scale_modifier": 1.0,
        "viewmatrix": _scale_view_matrix(view),
        "projmatrix": view.full_proj_transform,
        "sh_degree": model.active_sh_degree,
        "campos": view.camera_center,
        "prefiltered": False,
        "debug": False,
    }
    module_name = "diff_gaussian_rasterization" if means.is_cuda else "gs_addons.cpu.rasterizer"
    library: Any = importlib.import_module(module_name)
    if view.is_antialiased:
        message = f"the model is antialiased, which the installed {module_name} does not support; pass --device cpu"
        require(not means.is_cuda or "antialiasing" in library.GaussianRasterizationSettings._fields, message)
        settings["antialiasing"] = True
    means_2d = torch.zeros_like(means, requires_grad=True)
    inputs = {
        "means3D": means,
        "means2D": means_2d,
        "opacities": model.opacities,
        "scales": model.scales,
        "rotations": F.normalize(model.parameters["rotation"]),
        "dc": model.parameters["f_dc"],
        "shs": model._features_rest,
    }
    if means.is_cuda:
        settings = {**_get_variant_settings(library.GaussianRasterizationSettings._fields, view), **settings}
        if _accepts_dc(library.GaussianRasterizer):
            inputs = _pad_inputs(inputs, view)
        else:
            inputs["shs"] = torch.cat([inputs.pop("dc"), inputs["shs"]], dim=1)
    image, radii, *_ = library.GaussianRasterizer(library.GaussianRasterizationSettings(**settings))(**inputs)
    return RenderOutput(image, radii[: len(means)] > 0, lambda: means_2d.grad[:, :2])  # type: ignore[index]


def _scale_view_matrix(view: View) -> Tensor:
    """The rasterizers' near plane is fixed. Scaling camera space moves it and leaves the projection unchanged."""
    if view.near_plane == NEAR_PLANE:
        return view.world_view_transform
    matrix = view.world_view_transform.clone()
    matrix[:, :3] *= NEAR_PLANE / view.near_plane
    return matrix


def _pad_inputs(inputs: Dict[str, Tensor], view: View) -> Dict[str, Tensor]:
    """Append a distant background-colored Gaussian: the accelerated rasterizer crashes if none is visible."""
    fill_values = {"means2D": 0.0, "opacities": 0.5, "scales": 1.0, "rotations": 0.5, "dc": -10.0, "shs": 0.0}
    rows = {name: inputs[name].new_full((1, *inputs[name].shape[1:]), value) for name, value in fill_values.items()}
    if view.background is not None:
        rows["dc"] = ((view.background - 0.5) / SH_DC)[None, None]
    rows["means3D"] = (view.camera_center + _PADDING_DEPTH * view.world_to_camera[2, :3])[None]
    padded = {name: torch.cat([tensor, rows[name]]) for name, tensor in inputs.items()}
    if not padded["shs"].numel():  # `dc` gets a gradient only if `shs` has a data pointer, as an empty slice does
        padded["shs"] = padded["dc"].detach()[:, :0]
    return padded


@functools.lru_cache(maxsize=None)
def _accepts_dc(rasterizer: Any) -> bool:
    return "dc" in inspect.signature(rasterizer.forward).parameters


def _get_variant_settings(fields: tuple, view: View) -> dict:
    """Return neutral values for the additional settings that the installed rasterizer variant requires."""
    defaults: dict = {"antialiasing": False, "depth_threshold": 1e-9, "kernel_size": 0.1, "pixel_weights": None}
    if "subpixel_offset" in fields:
        defaults["subpixel_offset"] = view.camera_center.new_zeros(view.image_height, view.image_width, 2)
    return {name: value for name, value in defaults.items() if name in fields}


def _render_with_gsplat(model: Gaussians, view: View) -> RenderOutput:
    from gsplat import rasterization

    width, height = view.image_width, view.image_height
    sh_coefficients = torch.cat([model.parameters["f_dc"], model._features_rest], dim=1)
    images, _, info = rasterization(
        model.parameters["xyz"], model.parameters["rotation"], model.scales, model.opacities[:, 0], sh_coefficients,
        view.world_to_camera[None], view.intrinsics[None], width, height,
        near_plane=view.near_plane, sh_degree=model.active_sh_degree, packed=False,
        rasterize_mode="antialiased" if view.is_antialiased else "classic",
        backgrounds=None if view.background is None else view.background[None],
    )  # fmt: skip
    means_2d = info["means2d"]
    if means_2d.requires_grad:
        means_2d.retain_grad()
    visible = (info["radii"][0].reshape(len(model), -1) > 0).all(1)

    def get_screen_gradient() -> Tensor:
        return torch.stack([means_2d.grad[0, :, 0] * (width / 2), means_2d.grad[0, :, 1] * (height / 2)], dim=1)

    return RenderOutput(images[0].permute(2, 0, 1), visible, get_screen_gradient)
