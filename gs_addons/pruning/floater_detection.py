"""Finds the floaters of a trained model, by rendering it with and without the Gaussians in free space."""

from __future__ import annotations

from typing import Sequence

import torch
from torch import Tensor
from tqdm import tqdm

from ..datasets.views import View
from ..ops.neighbors import compute_neighbor_distances
from ..trainer.job import create_renderer
from ..trainer.model import Gaussians, create_trained_model
from ..trainer.rendering import render_model

_MAX_DISTANCE_RATIO = 2 / 3  # of a camera's distance to its nearest surface
_SURFACE_QUANTILE, _SAMPLE_SIZE = 0.01, 20_000
_NEIGHBOR_COUNT = 16  # clusters of fewer Gaussians also count as isolated
_MIN_GAP, _MIN_RELATIVE_GAP = 4.0, 3.0  # neighbor distance, in standard deviations and relative to the median
_MIN_GAIN_RATIO = 0.5  # error reduction / squared change: 1 for a Gaussian in no image, and -1 for a converged one
_MIN_CHANGE = 1e-3  # squared change, summed over all pixels


@torch.no_grad()
def detect_floaters(model: Gaussians, views: Sequence[View], train_views: Sequence[View]) -> Tensor:
    """Return a bool mask [N]. Only the camera positions of `views` are used, so it can include held-out views.

    Gaussians on or inside a surface are never marked, even if they contradict the images: that can be an edit.
    """
    means, centers = model.parameters["xyz"], [view.camera_center for view in views]
    is_candidate = _find_near_camera(means, centers) | _find_isolated(model, centers)
    if not is_candidate.any() or is_candidate.all():
        return torch.zeros_like(is_candidate)
    gains, changes = _measure_removal(model, is_candidate, train_views)
    return (gains > _MIN_GAIN_RATIO * changes) & (changes > _MIN_CHANGE)


def _find_near_camera(means: Tensor, camera_centers: Sequence[Tensor]) -> Tensor:
    is_near_camera = torch.zeros_like(means[:, 0], dtype=torch.bool)
    sample = means[:: len(means) // _SAMPLE_SIZE + 1]
    for center in camera_centers:
        surface_distance = (sample - center).norm(dim=1).kthvalue(int(_SURFACE_QUANTILE * len(sample)) + 1).values
        is_near_camera |= (means - center).norm(dim=1) < _MAX_DISTANCE_RATIO * surface_distance
    return is_near_camera


def _find_isolated(model: Gaussians, camera_centers: Sequence[Tensor]) -> Tensor:
    means = model.parameters["xyz"]
    gaps, depths = compute_neighbor_distances(means, _NEIGHBOR_COUNT), torch.full_like(means[:, 0], torch.inf)
    for center in camera_centers:
        depths = depths.minimum((means - center).norm(dim=1))
    angles = gaps / depths
    return (gaps > _MIN_GAP * model.scales.amax(1)) & (angles > _MIN_RELATIVE_GAP * angles.nanmedian())


def _measure_removal(model: Gaussians, is_removed: Tensor, views: Sequence[View]) -> Tensor:
    """Return [2,N]: each Gaussian's share of the error reduction and of the squared change.

    The Gaussians are removed together, because those of a cluster occlude each other.
    """
    device = is_removed.device
    removed, remaining = (
        create_trained_model({name: tensor[mask] for name, tensor in model.parameters.items()}, 1.0, device)
        for mask in (is_removed, ~is_removed)
    )
    renderer = create_renderer(removed)
    sums = torch.zeros(len(removed), 2, device=device)
    for view in tqdm(views, desc="Detecting floaters", unit="view", leave=False, delay=1):
        before, after = (render_model(gaussians, view).image.clamp(0, 1) for gaussians in (model, remaining))
        target, mask = view.original_image, view.alpha_mask
        gain = (before - target).square() - (after - target).square()
        maps = torch.stack([gain.sum(0), (after - before).square().sum(0)]) * (1 if mask is None else mask)
        with renderer.paint(view.replace_settings(exposure=None), torch.full_like(sums[:, 0], 0.5)) as (
            _,
            gather_pixels,
        ):
            sums += gather_pixels(maps)
    return sums.new_zeros(len(model), 2).index_put_((is_removed,), sums).T
