"""Approximates the removal score from the trainer's opacity gradients, without extra renders."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ..core import Run

_DEFAULT_VIEW_COUNT = 500
_MIN_TRANSPARENCY = 1e-4  # more opaque rows get almost no gradient, regardless of their importance


class UsageTracker:
    """Keeps one hook's statistics in the row state whose names start with `prefix`."""

    def __init__(self, prefix: str) -> None:
        self._names = f"{prefix}.window", f"{prefix}.total", f"{prefix}.age"

    def declare_rows(self, run: Run) -> None:
        for name in self._names:
            run.rows.declare(name, 0.0)

    def record_gradients(self, run: Run) -> None:
        gradient = run.gradient("opacity_logits")
        if gradient is not None:
            finite_gradient = gradient.view(-1).nan_to_num(0, 0, 0)
            run.rows[self._names[0]].addcmul_(finite_gradient, finite_gradient)

    def close_window(self, run: Run) -> Tensor:
        """Call once per interval. Return each row's moving average of (o·∂loss/∂o)², or infinity if it is unknown.

        A row is not scored before a full epoch: a Gaussian visible in few views would otherwise score too low.
        """
        window, total, age = (run.rows[name] for name in self._names)
        epoch_intervals = (len(run.renderer.views) or _DEFAULT_VIEW_COUNT) / run.schedule.interval
        decay = math.exp(-1 / epoch_intervals)
        transparency = (-run.primitives.opacity_logits).sigmoid()
        total.mul_(decay).add_((window / transparency**2).nan_to_num_(0, 0))
        age.add_(1)
        window.zero_()
        is_known = (age >= epoch_intervals) & ~(transparency < _MIN_TRANSPARENCY)
        return torch.where(is_known, total / (1 - decay**age), torch.full_like(total, math.inf))
