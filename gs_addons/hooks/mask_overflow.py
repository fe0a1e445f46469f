"""Detects Gaussians that have grown into the masked area, where no loss constrains them."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ..core import Run
from ..core.renderer import resize_mask
from ..ops.ranking import build_top_k_mask

_MAX_VIEW_COUNT = 300
_MAX_AREA_RATIO = 3.0
_AREA_TOLERANCE = 1e-3  # of the image; exempts thin structures, whose Gaussians are wider than their mask
_MAX_MARKED_FRACTION = 0.1  # in a very coarse model, most Gaussians are wider than the mask


def find_mask_overflow(run: Run) -> Tensor:
    """Mark the Gaussians [N] whose largest masked area in any view far exceeds their largest unmasked area.

    Comparing maxima, not sums, exempts a surface that is masked in most views because moving objects occlude it.
    """
    renderer, values = run.renderer, torch.full_like(run.primitives.opacities, 0.5)
    indices = range(0, len(renderer.views), math.ceil(len(renderer.views) / _MAX_VIEW_COUNT))
    masks = (renderer.get_mask(renderer.views[index]) for index in indices)
    if all(mask is None or mask.all() for mask in masks):
        return torch.zeros_like(values, dtype=torch.bool)
    max_areas = values.new_zeros(len(values), 2)
    for view in map(renderer.views.__getitem__, indices):
        with renderer.paint(view, values) as (image, gather_pixels):
            mask = resize_mask(renderer.get_mask(view), image.shape)
            coverage = torch.ones_like(image) if mask is None else mask.float()
            max_areas = max_areas.maximum(gather_pixels(torch.stack([coverage, 1 - coverage])) / image.numel())
    unmasked_areas, masked_areas = max_areas.T
    excess = masked_areas - _MAX_AREA_RATIO * unmasked_areas
    return build_top_k_mask(excess, excess > _AREA_TOLERANCE, int(_MAX_MARKED_FRACTION * len(excess)))
