"""Random initialization for scenes without a point cloud."""

from __future__ import annotations

from typing import Sequence, Tuple

import torch
from torch import Tensor

from .views import View, sample_evenly

_POINT_COUNT, _MIN_POINT_COUNT, _MAX_VIEW_COUNT = 50_000, 1000, 50
_DEPTH_RANGE = 0.5, 1.5  # multiples of the viewing distance


def sample_initial_points(views: Sequence[View]) -> Tuple[Tensor, Tensor]:
    """Return random points along the rays of unmasked, non-transparent pixels, and those pixels' colors."""
    generator = torch.Generator().manual_seed(0)
    distance = _estimate_viewing_distance(views)
    sampled_views = sample_evenly(views, _MAX_VIEW_COUNT)
    points, colors = [], []
    for view in sampled_views:
        coordinates = _get_foreground_mask(view).nonzero()
        samples = torch.rand(_POINT_COUNT // len(sampled_views) if len(coordinates) else 0, 4, generator=generator)
        coordinates = coordinates[(samples[:, 3].double() * len(coordinates)).long()]
        x, y = coordinates[:, 1] + samples[:, 0], coordinates[:, 0] + samples[:, 1]
        depths = distance * (_DEPTH_RANGE[0] + (_DEPTH_RANGE[1] - _DEPTH_RANGE[0]) * samples[:, 2:3])
        rays = torch.stack([x, y, torch.ones_like(x)], dim=1) @ view.intrinsics.inverse().T
        points.append(view.camera_center + depths * rays @ view.world_to_camera[:3, :3])
        colors.append(view.original_image[:, coordinates[:, 0], coordinates[:, 1]].T)
    keep_mask = _is_inside_silhouettes(torch.cat(points), sampled_views)
    return torch.cat(points)[keep_mask], torch.cat(colors)[keep_mask]


def _get_foreground_mask(view: View) -> Tensor:
    pixels = view.pixels
    is_unmasked = pixels[3] > 0 if len(pixels) > 3 else torch.ones_like(pixels[0], dtype=torch.bool)
    return is_unmasked & (pixels[4] < 255) if view.has_transparency else is_unmasked


def _is_inside_silhouettes(points: Tensor, views: Sequence[View]) -> Tensor:
    """Reject points that project to a transparent pixel in any view, unless too few remain (thin objects)."""
    keep_mask = torch.ones(len(points), dtype=torch.bool)
    for view in (view for view in views if view.has_transparency):
        rows, coordinates = view.project_points(points)
        x, y = coordinates.long().T
        keep_mask[rows[view.pixels[4, y, x] == 255]] = False
    return keep_mask if keep_mask.sum() >= _MIN_POINT_COUNT else torch.ones_like(keep_mask)


def _estimate_viewing_distance(views: Sequence[View]) -> float:
    """Return the distance to the point nearest all optical axes, or 3 camera radii if the axes do not converge."""
    centers = torch.stack([view.camera_center for view in views]).double()
    axes = torch.stack([view.world_to_camera[2, :3] for view in views]).double()
    projectors = torch.eye(3) - axes[:, :, None] * axes[:, None]
    offsets = centers - centers.mean(0)
    focus = projectors.mean(0).pinverse(rcond=1e-3) @ (projectors @ offsets[:, :, None]).mean(0)[:, 0]
    depth, radius = float(((focus - offsets) * axes).sum(1).median()), float(offsets.norm(dim=1).max())
    return depth if depth > 0.1 * radius else 3 * radius or 1.0
