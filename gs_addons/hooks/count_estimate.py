"""Estimates the number of Gaussians that a scene needs from the trainer's screen-space gradients."""

from __future__ import annotations

import math

from torch import Tensor

from ..core import Run

_ESTIMATE_KEY = "grid.count_estimate"
# On textured scenes, the baseline peak count is 10 to 20 times the sum of squares.
_GAUSSIANS_PER_SQUARE = 8.5
_MAX_GRADIENT = 4.0  # limits the influence of outliers, such as floaters next to a camera


def update_count_estimate(run: Run, gradient: Tensor) -> float:
    """`gradient` [N] is each Gaussian's mean screen-space gradient, in units of the trainer's threshold.

    Its sum of squares hardly changes when Gaussians are split, so it measures the scene and not the current model.
    """
    square_sum = float(gradient.clamp(max=_MAX_GRADIENT).square().sum())
    estimate = max(1.0, run.start_count, _GAUSSIANS_PER_SQUARE * square_sum)
    run.numbers[_ESTIMATE_KEY] = math.sqrt(estimate * run.numbers.get(_ESTIMATE_KEY, estimate))
    return run.numbers[_ESTIMATE_KEY]
