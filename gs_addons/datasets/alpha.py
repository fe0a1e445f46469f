"""Decides whether the alpha channel of a transforms.json scene marks empty space or masks out pixels."""

from __future__ import annotations

from typing import List, Optional, Sequence, Tuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..common.log import logger
from .views import View, sample_evenly

_MAX_VIEW_COUNT, _MAX_POINT_COUNT, _GRID_SIZE = 200, 5000, 64
_MIN_TRANSPARENCY = 250  # of 255, which resampling does not preserve exactly
# The transparent fraction of the image border above which alpha is the background: with and without a point cloud.
_MAX_MASKED_BORDER, _MAX_UNVERIFIED_MASKED_BORDER = 0.5, 0.2
_MIN_COLOR_CORRELATION = 0.1  # of points with their pixels; 3DGS writes random points into Blender scenes
_MIN_EXPECTED_COUNT = 10  # of points on transparent pixels, if they were uniform in the image
_MIN_POINT_DENSITY = 0.25  # on transparent pixels, relative to the whole image: about 0 for empty space, 1 for a mask


def interpret_alpha(views: List[View], cloud: Optional[Tuple[Tensor, Tensor]]) -> List[View]:
    """Return `views`, with their transparency converted to a mask if it hides a part of the scene."""
    sampled_views = sample_evenly(views, _MAX_VIEW_COUNT)
    grids = torch.stack([_sample_grid(view) for view in sampled_views])
    is_transparent = (grids[:, 4] >= _MIN_TRANSPARENCY) & (grids[:, 3] > 0)
    if not is_transparent.any():
        return views
    edges = torch.cat([is_transparent[:, [0, -1]], is_transparent[:, :, [0, -1]].transpose(1, 2)])
    border_fraction = float(edges.float().mean())
    # The image circle of a lens surrounds the image like a background, but is equal in all views.
    is_lens_outline = (
        is_transparent.float().mean() < 0.5 and is_transparent.all(0).sum() > 0.9 * is_transparent.any(0).sum()
    )
    density = None if cloud is None else _compute_point_density(sampled_views, grids, is_transparent, *cloud)
    if density is None:
        is_mask = border_fraction < _MAX_UNVERIFIED_MASKED_BORDER
    else:
        is_mask = density > _MIN_POINT_DENSITY and (border_fraction < _MAX_MASKED_BORDER or bool(is_lens_outline))
    meaning = "a mask: transparent pixels are ignored" if is_mask else "transparency: transparent pixels are empty"
    logger.info("the alpha channel is used as %s", meaning)
    return list(map(convert_alpha_to_mask, views)) if is_mask else views


def convert_alpha_to_mask(view: View) -> View:
    def convert_pixels(pixels: Tensor) -> Tensor:
        if len(pixels) < 5:
            return pixels
        alpha = 1 - pixels[4:] / 255
        return torch.cat([pixels[:3] / alpha.clamp(min=1 / 255), pixels[3:4] * alpha]).clamp(max=255).round().byte()

    return view.map_pixels(convert_pixels)


def _sample_grid(view: View) -> Tensor:
    """Return the five channels of `View` at a fixed resolution."""
    grid = F.interpolate(view.pixels[None], (_GRID_SIZE, _GRID_SIZE), mode="nearest-exact")[0]
    return torch.cat([grid, grid.new_tensor([255, 0])[len(grid) - 3 :, None, None].expand(-1, *grid.shape[1:])])


def _compute_point_density(
    views: Sequence[View], grids: Tensor, is_transparent: Tensor, points: Tensor, colors: Tensor
) -> Optional[float]:
    """Return the relative density of projected points on transparent pixels, or None if it cannot be measured."""
    points, colors = (tensor[:: len(points) // _MAX_POINT_COUNT + 1] for tensor in (points, colors))
    # Erosion excludes the silhouette, where the points of the object itself can project.
    interiors = F.max_pool2d((~is_transparent).float(), 3, 1, 1) == 0
    hit_count, expected_count, color_pairs = 0.0, 0.0, []
    for view, grid, interior in zip(views, grids, interiors):
        rows, coordinates = view.project_points(points)
        x, y = (coordinates / torch.tensor(view.size) * _GRID_SIZE).long().clamp(max=_GRID_SIZE - 1).T
        hit_count += float(interior[y, x].sum())
        expected_count += len(rows) * float(interior.float().mean())
        color_pairs.append(torch.stack([colors[rows], grid[:3, y, x].T / 255])[:, grid[4, y, x] == 0])
    pairs = torch.cat(color_pairs, dim=1).double()
    point_colors, pixel_colors = (pairs - pairs.mean(1, keepdim=True)).flatten(1)
    correlation = torch.cosine_similarity(point_colors, pixel_colors, dim=0)
    is_reliable = expected_count >= _MIN_EXPECTED_COUNT and correlation > _MIN_COLOR_CORRELATION
    return hit_count / expected_count if is_reliable else None
