"""The frequency-guided grid split: halves a Gaussian along each axis that is longer than the local image detail."""

from __future__ import annotations

import math
from typing import List, Tuple

import torch
from torch import Tensor

from ..core import Frame, Primitives, Run, Split
from ..ops import photometric_error
from ..ops.frequency import compute_frequency_map
from ..ops.geometry import compute_axes, project_axis_lengths, rotate_vectors

_VIEWS_PER_STEP, _MIN_VIEW_COUNT = 0.004, 20  # the sample size; each view costs about two iterations
_LARGE_VIEW_COUNT, _MAX_VIEW_STRIDE = 300, 8  # in a larger dataset, at least every eighth view is measured
_CORNERS = [[bool(corner >> axis & 1) for axis in range(3)] for corner in range(8)]
_CHILD_OFFSET = math.sqrt(3) / 2  # in the parent's standard deviations; preserves its variance


def can_measure_views(run: Run) -> bool:
    renderer = run.renderer
    return renderer.has_target_images and hasattr(renderer.views[0], "full_proj_transform")


def measure_views(run: Run, size_ratio: float, vote_fraction: float) -> Tuple[Tensor, Tensor]:
    """Return the long axes [N,3] and each Gaussian's mean D-SSIM per view [N], over a sample of the views.

    An axis is long if its projected standard deviation times the image frequency exceeds `size_ratio` in any view.
    A Gaussian has no long axis unless it has one in over `vote_fraction` of the sampled views where it is visible.
    Frequency maps are not cached, so memory does not grow with the number of views.
    """
    primitives, renderer = run.primitives, run.renderer
    axes = compute_axes(primitives.quaternions, primitives.scales)
    long_axes = torch.zeros_like(primitives.means, dtype=torch.bool)
    vote_counts, view_counts, error_sums = torch.zeros(3, len(axes), device=axes.device)
    for view_index in _select_view_indices(run):
        view = renderer.views[view_index]
        image = renderer.render(view)
        height, width = image.shape[1:]
        frame = Frame(view, image, renderer.get_target_image(view), renderer.get_mask(view))
        _, _, target, mask = frame.resize_images((height, width))
        coverage = torch.ones_like(image[0]) if mask is None else mask.float()
        maps = coverage, compute_frequency_map(target, mask), photometric_error(image, target, mask, dssim_weight=1.0)
        with renderer.paint(view, torch.full_like(vote_counts, 0.5)) as (_, gather_pixels):
            weights, frequency_sums, errors = gather_pixels(torch.stack(maps)).T
        is_visible = weights > 0
        lengths = project_axis_lengths(primitives.means, axes, view.full_proj_transform.to(axes), width, height)
        is_long = (lengths * (frequency_sums / weights)[:, None] > size_ratio) & is_visible[:, None]
        long_axes |= is_long
        vote_counts += is_long.any(1)
        view_counts += is_visible
        error_sums += errors
    long_axes &= (vote_counts > vote_fraction * view_counts)[:, None]
    return long_axes, error_sums.clamp_(min=0) / view_counts.clamp(min=1)


def _select_view_indices(run: Run) -> List[int]:
    """A random sample. In a large dataset it can miss whole regions, so the cameras farthest from it are added."""
    views, size = run.renderer.views, max(_MIN_VIEW_COUNT, round(_VIEWS_PER_STEP * run.schedule.step_count))
    indices: List[int] = torch.randperm(len(views), generator=run.generator, device="cpu")[:size].tolist()
    if len(views) <= _LARGE_VIEW_COUNT:
        return indices
    centers = run.renderer.get_camera_centers().cpu()
    if len(centers) < len(views):  # a lazy dataset, which is in capture order
        return sorted({*indices, *range(0, len(views), _MAX_VIEW_STRIDE)})
    distances = torch.stack([(centers - centers[index]).norm(dim=1) for index in indices]).amin(0)
    for _ in range(len(views) // _MAX_VIEW_STRIDE):
        if not distances.any():  # all remaining views share a position with a sampled one
            break
        indices.append(int(distances.argmax()))
        distances = distances.minimum((centers - centers[indices[-1]]).norm(dim=1))
    return indices


def split_on_grid(primitives: Primitives, rows: Tensor, long_axes: Tensor, max_opacity_logit: float) -> Split:
    """Halve each of `rows` along its `long_axes` [K,3]. The 2, 4 or 8 children keep the parent's covariance."""
    corners = torch.tensor(_CORNERS, device=rows.device)
    parent_indices, corner_indices = (corners[None] <= long_axes[:, None]).all(2).nonzero().T
    parents, is_halved = primitives.select_rows(rows[parent_indices]), long_axes[parent_indices].float()
    offsets = (2 * corners[corner_indices].float() - 1) * is_halved * parents.scales * _CHILD_OFFSET
    children = {
        "means": parents.means + rotate_vectors(parents.quaternions, offsets),
        "log_scales": parents.log_scales - is_halved * math.log(2),
        "opacity_logits": parents.opacity_logits.clamp(max=max_opacity_logit),
    }
    return Split.from_children(rows[parent_indices], children)
