"""Model edits that hooks return. Values are keyed by the field names of `Primitives`, or by "colors" for RGB."""

from __future__ import annotations

from typing import Mapping, NamedTuple, Optional, Union

import torch
from torch import Tensor

from ..common.errors import require


class Change(NamedTuple):
    """New values for some rows. The optimizer's moments of the changed values are reset."""

    rows: Tensor  # [K] distinct indices
    values: Mapping[str, Tensor]


class Split(NamedTuple):
    """Each entry adds one Gaussian: `first` replaces the parent and `second` is appended.

    A parent with n children has n − 1 entries; see `from_children`. Children inherit every field that is not given.
    Sort parents by descending priority: a budget may drop the last ones, each with all of its children.
    """

    rows: Tensor  # [K] parent indices
    first: Mapping[str, Tensor]
    second: Mapping[str, Tensor]

    @classmethod
    def from_children(cls, parents: Tensor, values: Mapping[str, Tensor]) -> Split:
        """`parents` [M] is each child's parent, with siblings adjacent. `values` has one row for each child."""
        rows, child_counts = parents.unique_consecutive(return_counts=True)
        require(
            len(rows.unique()) == len(rows) and bool((child_counts >= 2).all()),
            "Split.from_children needs each index of `parents` two or more times, in adjacent entries",
        )
        first_indices = (child_counts.cumsum(0) - child_counts).repeat_interleave(child_counts)
        is_appended = first_indices != torch.arange(len(parents), device=parents.device)
        first = {field: tensor[first_indices] for field, tensor in values.items()}
        return Split(parents, first, values).select_entries(is_appended)

    def limit_added_count(self, max_added_count: int) -> Split:
        """Keep the leading parents whose children add at most `max_added_count` Gaussians."""
        if len(self.rows) <= max_added_count:
            return self
        return self.select_entries(~torch.isin(self.rows, self.rows[max(0, max_added_count) :]))

    def select_entries(self, selection: Union[Tensor, slice]) -> Split:
        first, second = ({name: values[selection] for name, values in child.items()} for child in self[1:])
        return Split(self.rows[selection], first, second)


class Edit(NamedTuple):
    """Indices and masks in all three parts refer to the rows before the edit."""

    change: Optional[Change] = None
    split: Optional[Split] = None
    prune: Optional[Tensor] = None  # [N] bool, true for the rows to remove
