"""Renders the built-in trainer's model."""

from __future__ import annotations

import functools
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..common.errors import require
from ..datasets.views import View
from ..kernels.constants import NEAR_PLANE
from ..ops.backend import has_driver
from ..rasterizer import GaussianRasterizationSettings
from ..rasterizer.function import rasterize_gaussians
from ..rasterizer.inputs import RasterOptions
from .model import Gaussians

_OPTIONS = RasterOptions(is_raw=True)


class RenderOutput(NamedTuple):
    image: Tensor  # [3,H,W], composited over the view's background
    radii: Tensor  # [N]
    screen_points: Tensor  # [N,3]; receives the screen gradient, and has no values


def resolve_device_name(name: str) -> str:
    has_gpu = name != "cpu" and torch.cuda.is_available() and has_driver(torch.device("cuda"))
    gpu_names = ["cuda", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))] if has_gpu else []
    names = ["auto", "cpu", *gpu_names]
    require(name in names, f"--device {name!r} is unavailable; choose from {', '.join(names)}")
    return name.replace("auto", "cuda") if has_gpu else "cpu"


def choose_device(name: str = "auto") -> torch.device:
    device = torch.device(resolve_device_name(name))
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)
    return device


def render_model(model: Gaussians, view: View) -> RenderOutput:
    parameters = model.parameters
    means = parameters["xyz"]
    settings: Any = GaussianRasterizationSettings(
        view.image_height, view.image_width, view.tan_x, view.tan_y,
        _get_black(means.device) if view.background is None else view.background, 1.0, _scale_view_matrix(view),
        view.full_proj_transform, model.active_sh_degree, view.camera_center, antialiasing=view.is_antialiased,
    )  # fmt: skip
    if view.kernel_size is not None:
        settings = SimpleNamespace(**settings._asdict(), kernel_size=view.kernel_size)
    screen_points = torch.empty_like(means, requires_grad=True)
    output = rasterize_gaussians(
        settings, _OPTIONS, means, screen_points, parameters["opacity"], parameters["f_dc"], model._features_rest,
        scales=parameters["scaling"], rotations=parameters["rotation"],
    )  # fmt: skip
    image, exposure = output.image, view.exposure
    if exposure is not None:
        image = torch.einsum("chw,cd->dhw", image, exposure[:, :3]) + exposure[:, 3, None, None]
    return RenderOutput(image, output.radii, screen_points)


@functools.lru_cache(maxsize=None)
def _get_black(device: torch.device) -> Tensor:
    return torch.zeros(3, device=device)


def _scale_view_matrix(view: View) -> Tensor:
    """The rasterizer's near plane is fixed. Scaling camera space moves it and leaves the projection unchanged."""
    if view.near_plane == NEAR_PLANE:
        return view.world_view_transform
    matrix = view.world_view_transform.clone()
    matrix[:, :3] *= NEAR_PLANE / view.near_plane
    return matrix
