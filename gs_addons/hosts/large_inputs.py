"""torch.quantile and torch.multinomial reject more than 2²⁴ values, which crashes trainers on very large models."""

import contextlib
from typing import Any, ContextManager

import torch
from torch import Tensor

from ..ops.ranking import sample_rows
from .wrapping import override_attributes

LIMIT = 2**24


def patch_size_limits(row_count: int) -> ContextManager:
    """Replace both functions during a trainer's call on more than `LIMIT` rows."""
    if row_count <= LIMIT:
        return contextlib.nullcontext()
    torch_quantile, torch_multinomial = torch.quantile, torch.multinomial

    def compute_quantile(values: Tensor, q: Any, *args: Any, **kwargs: Any) -> Tensor:
        if args or kwargs or values.numel() <= LIMIT:
            return torch_quantile(values, q, *args, **kwargs)
        ordered = values.reshape(-1).sort().values
        index = torch.as_tensor(q, device=values.device).double() * (len(ordered) - 1)
        return ordered[index.floor().long()].lerp(ordered[index.ceil().long()], index.frac().to(values.dtype))

    def sample_multinomial(weights: Tensor, num_samples: int, replacement: bool = False, **kwargs: Any) -> Tensor:
        if not replacement or weights.dim() > 1 or len(weights) <= LIMIT:
            return torch_multinomial(weights, num_samples, replacement, **kwargs)
        return sample_rows(weights, num_samples, **kwargs)

    return override_attributes(torch, quantile=compute_quantile, multinomial=sample_multinomial)
