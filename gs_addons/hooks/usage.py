"""Approximates the removal score from the trainer's opacity gradients, without extra renders."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ..core import Run

_KEYS = "grid.usage.window", "grid.usage.total", "grid.usage.age"
_DEFAULT_VIEW_COUNT = 500
_MIN_TRANSPARENCY = 1e-4  # more opaque rows get almost no gradient, regardless of their importance


def declare_usage_rows(run: Run) -> None:
    for name in _KEYS:
        run.rows.declare(name, 0.0)


def record_usage(run: Run) -> None:
    gradient = run.gradient("opacity_logits")
    if gradient is not None:
        finite_gradient = gradient.view(-1).nan_to_num(0, 0, 0)
        run.rows[_KEYS[0]].addcmul_(finite_gradient, finite_gradient)


def close_usage_window(run: Run) -> Tensor:
    """Call once per interval. Return each row's moving average of (o·∂loss/∂o)², or infinity if it is unknown.

    A row is not scored before a full epoch: a Gaussian visible in few views would otherwise score too low.
    """
    window, total, age = (run.rows[name] for name in _KEYS)
    epoch_intervals = (len(run.renderer.views) or _DEFAULT_VIEW_COUNT) * run.schedule.stride / run.schedule.interval
    decay = math.exp(-1 / epoch_intervals)
    transparency = (-run.primitives.opacity_logits).sigmoid()
    total.mul_(decay).add_((window / transparency**2).nan_to_num_(0, 0))
    age.add_(1)
    window.zero_()
    is_known = (age >= epoch_intervals) & ~(transparency < _MIN_TRANSPARENCY)
    return torch.where(is_known, total / (1 - decay**age), torch.full_like(total, math.inf))
