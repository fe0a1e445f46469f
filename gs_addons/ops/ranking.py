"""Row selection by score."""

import math
from typing import Optional

import torch
from torch import Tensor

from .backend import convert_to_float64


def select_top_k(scores: Tensor, eligible: Tensor, count: int) -> Tensor:
    """Return up to `count` eligible row indices by descending `scores`. The sort is stable, and NaN ranks last."""
    rows = eligible.nonzero()[:, 0]
    order = scores[rows].nan_to_num(nan=-math.inf).sort(descending=True, stable=True).indices
    return rows[order[: max(0, count)]]


def build_top_k_mask(scores: Tensor, eligible: Tensor, count: int) -> Tensor:
    return convert_indices_to_mask(select_top_k(scores, eligible, count), len(scores))


def build_prune_mask(scores: Tensor, keep_count: int) -> Tensor:
    """Return the mask that prunes all but the `keep_count` rows with the highest `scores`."""
    return ~build_top_k_mask(scores, torch.ones_like(scores, dtype=torch.bool), keep_count)


def convert_indices_to_mask(indices: Tensor, count: int) -> Tensor:
    """Return a bool mask [count] that is true at `indices`."""
    return indices.new_zeros(count, dtype=torch.bool).index_fill_(0, indices, True)


def sample_rows(weights: Tensor, count: int, generator: Optional[torch.Generator] = None) -> Tensor:
    """Like torch.multinomial with replacement, but without its limit of 2²⁴ rows."""
    cumulative = convert_to_float64(weights).nan_to_num(0).cumsum(0)
    dtype = torch.float64 if cumulative.device == weights.device else torch.float32  # `generator` is on that device
    samples = convert_to_float64(torch.rand(count, dtype=dtype, device=weights.device, generator=generator))
    return torch.searchsorted(cumulative, samples * cumulative[-1]).clamp_(max=len(weights) - 1).to(weights.device)
