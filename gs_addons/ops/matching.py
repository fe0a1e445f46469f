"""Matches rows by value after the trainer has reordered, copied or removed them."""

from typing import Sequence, Tuple

import torch
from torch import Tensor

_HASH_MULTIPLIER = 0x2545F4914F6CDD1D


def hash_rows(tensors: Sequence[Tensor]) -> Tensor:
    """A 64-bit hash [N] of the bits in each row."""
    keys = tensors[0].new_zeros(len(tensors[0]), dtype=torch.long)
    for tensor in tensors:
        for column in tensor.detach().float().reshape(len(keys), -1 if len(keys) else 1).T:
            keys.add_(column.contiguous().view(torch.int32)).mul_(_HASH_MULTIPLIER)
            keys ^= keys >> 29
    return keys


def match_rows(before: Tensor, after: Tensor, once: bool = False) -> Tensor:
    """For each key in `after`, return a matching index in `before`, or −1. With `once`, no index repeats."""
    if not len(before):
        return torch.full_like(after, -1)
    # Sorted queries read neighboring keys, which is several times faster than random ones.
    (sorted_keys, rows), (queries, query_rows) = before.sort(stable=True), after.sort(stable=True)
    indices = torch.searchsorted(sorted_keys, queries)
    if once:
        indices += torch.arange(len(after), device=after.device) - _find_run_starts(queries)
    clamped = indices.clamp(max=len(sorted_keys) - 1)
    matches = rows[clamped].masked_fill_((indices != clamped) | (sorted_keys[clamped] != queries), -1)
    return torch.empty_like(matches).index_copy_(0, query_rows, matches)


def _find_run_starts(sorted_keys: Tensor) -> Tensor:
    """For each key, the index of its first occurrence."""
    lengths = sorted_keys.unique_consecutive(return_counts=True)[1]
    return (lengths.cumsum(0) - lengths).repeat_interleave(lengths)


def rank_duplicates(keys: Tensor) -> Tuple[Tensor, Tensor]:
    """Return, for each key, the number of earlier equal keys and the index of its first occurrence."""
    sorted_keys, rows = keys.sort(stable=True)
    starts = _find_run_starts(sorted_keys)
    ranks = torch.arange(len(keys), device=keys.device) - starts
    return torch.empty_like(rows).index_copy_(0, rows, ranks), torch.empty_like(rows).index_copy_(0, rows, rows[starts])
