"""Reads and writes scales through a model's `get_scaling`, for forks that do not store log scales."""

from typing import Any, List

import torch
from torch import Tensor

from ..core.primitives import MIN_LOG_SCALE

_MIN_OFFSET, _MAX_OFFSET = -12.0, 4.0  # from the stored value; above this range a bounded activation saturates
_BISECTION_STEPS = 22


def evaluate_log_scales(model: Any, parameter: Tensor, rows: Tensor, stored: Tensor) -> Tensor:
    """The log scales of `rows` if those rows of `parameter` were `stored`."""
    data = parameter.data
    try:
        parameter.data = data.index_copy(0, rows, stored.to(data))
        with torch.no_grad():
            return model.get_scaling[rows, :3].float().log().clamp(min=MIN_LOG_SCALE)
    finally:
        parameter.data = data


def find_scale_axes(model: Any, parameter: Tensor, rows: Tensor) -> List[int]:
    """The axis that each stored column affects most. A 2D Gaussian may omit any of the three."""
    stored = parameter.detach()[rows]
    baseline, steps = evaluate_log_scales(model, parameter, rows, stored), torch.eye(stored.shape[1]).to(stored)
    deltas = ((evaluate_log_scales(model, parameter, rows, stored - s) - baseline).nan_to_num(0).abs() for s in steps)
    return [int(delta.sum(0).argmax()) if delta.any() else column for column, delta in enumerate(deltas)]


def invert_scale_activation(model: Any, parameter: Tensor, rows: Tensor, axes: List[int], log_scales: Tensor) -> Tensor:
    """Find the stored values for `log_scales` by bisection. Each axis must increase with its stored value."""

    def evaluate_axes(stored: Tensor) -> Tensor:
        return evaluate_log_scales(model, parameter, rows, stored)[:, axes]

    current = parameter.detach()[rows].float()
    low, high = current + _MIN_OFFSET, current + _MAX_OFFSET
    for _ in range(_BISECTION_STEPS):
        middle = (low + high) / 2
        is_above = evaluate_axes(middle) > log_scales
        low, high = torch.where(is_above, low, middle), torch.where(is_above, middle, high)
    return torch.where(evaluate_axes(current) == evaluate_axes(current - 1), current, (low + high) / 2)
