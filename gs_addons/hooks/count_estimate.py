"""Estimates the number of Gaussians that a scene needs from the trainer's screen-space gradients."""

from __future__ import annotations

import math

from torch import Tensor

from ..core import Run

_ESTIMATE_KEY = "grid.count_estimate"
# On textured scenes, the baseline peak count is 10 to 20 times the sum of squares.
_GAUSSIANS_PER_SQUARE = 8.5
_MAX_GRADIENT = 4.0  # limits the influence of outliers, such as floaters next to a camera
# On smooth scenes, which end with far fewer Gaussians per pixel, it is only 6 times the sum of squares.
_TEXTURED_DENSITY, _DENSITY_EXPONENT, _MIN_DENSITY_FACTOR = 0.5, 0.25, 0.6


def update_count_estimate(run: Run, gradient: Tensor) -> float:
    """`gradient` [N] is each Gaussian's mean screen-space gradient, in units of the trainer's threshold.

    Its sum of squares hardly changes when Gaussians are split, so it measures the scene and not the current model.
    """
    square_sum = float(gradient.clamp(max=_MAX_GRADIENT).square().sum())
    estimate = max(1.0, run.start_count, _GAUSSIANS_PER_SQUARE * square_sum)
    run.numbers[_ESTIMATE_KEY] = math.sqrt(estimate * run.numbers.get(_ESTIMATE_KEY, estimate))
    return run.numbers[_ESTIMATE_KEY]


def compute_density_factor(run: Run, estimate: float) -> float:
    """The factor on `estimate`, which is below 1 if that is few Gaussians per unmasked pixel of the first view."""
    renderer = run.renderer
    if not renderer.can_score:
        return 1.0
    mask = renderer.get_mask(renderer.views[0])
    pixel_count = renderer.count_pixels() / len(renderer.views) * (1 if mask is None else float(mask.float().mean()))
    density = estimate / max(1, pixel_count)
    return min(1.0, max(_MIN_DENSITY_FACTOR, (density / _TEXTURED_DENSITY) ** _DENSITY_EXPONENT))
