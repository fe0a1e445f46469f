"""Measures what a file format loses of a model that has no cameras."""

from __future__ import annotations

from typing import List, Mapping

import torch
from torch import Tensor

from ..datasets.views import View
from ..trainer.model import create_trained_model
from ..trainer.rendering import render_model

MIN_CONVERSION_PSNR = 35.0
_VIEW_COUNT, _SIDE = 6, 128
_SIZE_IN_PIXELS = 1.5  # the standard deviation of the Gaussian at the image center, as in a typical training view
_SAMPLE_SIZE = 10_000


@torch.no_grad()
def measure_conversion_psnr(before: Mapping[str, Tensor], after: Mapping[str, Tensor], device: torch.device) -> float:
    """Compare renders of both models, from along each axis, around Gaussians of the median size."""
    rows = torch.arange(0, len(before["xyz"]), len(before["xyz"]) // _SAMPLE_SIZE + 1)
    sizes = before["scaling"][rows].amax(1).exp()
    rows = rows[(sizes - sizes.median()).abs().argsort()[:_VIEW_COUNT]]
    origin, distance = before["xyz"][rows[0]], _SIDE * float(sizes.median()) / _SIZE_IN_PIXELS
    views = [
        _create_view(center, index, distance).to(device) for index, center in enumerate(before["xyz"][rows] - origin)
    ]

    def render_views(values: Mapping[str, Tensor]) -> List[Tensor]:
        model = create_trained_model({**values, "xyz": (values["xyz"] - origin).float()}, 1.0, device)
        return [render_model(model, view).image.clamp(0, 1) for view in views]

    expected, actual = torch.stack(render_views(before)), torch.stack(render_views(after))
    is_covered = (expected + actual).amax(1, keepdim=True) > 0
    return float(-10 * ((expected - actual).square().sum() / (3 * is_covered.sum().clamp(min=1)) + 1e-10).log10())


def _create_view(center: Tensor, index: int, distance: float) -> View:
    pose = torch.eye(4, dtype=torch.float64)
    pose[:3, :3] = pose[:3, :3].roll(index, 0) * pose.new_tensor([1, (-1) ** index, (-1) ** index])[:, None]
    pose[:3, 3] = pose.new_tensor([0, 0, distance]) - pose[:3, :3] @ center.double()
    intrinsics = torch.tensor([[_SIDE, 0, _SIDE / 2], [0, _SIDE, _SIDE / 2], [0, 0, 1]])
    return View("", pose, intrinsics, torch.zeros(3, 0, 0), (_SIDE, _SIDE)).replace_settings(near_plane=distance / 2)
