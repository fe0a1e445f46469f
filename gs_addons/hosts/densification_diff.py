"""Reconstructs a trainer's densification, whatever its policy, from the rows before and after it."""

import math
from typing import Any, List, Optional, Union

import torch
from torch import Tensor

from ..core import Candidates, Change, Edit, Primitives
from ..engine.tensors import ModelTensors
from ..ops.matching import hash_rows, match_rows, rank_duplicates
from ..ops.ranking import convert_indices_to_mask, select_top_k

STATISTIC_NAMES = "xyz_gradient_accum", "denom"
ABSOLUTE_SUM_NAME = "xyz_gradient_accum_abs"  # in Mip-Splatting, GOF, AbsGS and FastGS
_DEFAULT_GRADIENT = 0.5  # in units of the threshold: a hook can select such a row, but the threshold does not


class Snapshot:
    """References the tensors without copying: it reflects in-place steps, and keeps tensors that get replaced."""

    def __init__(self, tensors: ModelTensors) -> None:
        fields = [*Primitives._fields, *["colors"] * tensors.has_field("colors")]
        self.stored = {field: tensors.get_parameter(field).detach() for field in fields}
        self._statistics: List[Any] = [getattr(tensors.model, name, None) for name in STATISTIC_NAMES]
        self._absolute_sum: Any = getattr(tensors.model, ABSOLUTE_SUM_NAME, None)

    def __len__(self) -> int:
        return len(self.stored["means"])

    def hash_inherited_fields(self, rows: Union[Tensor, slice] = slice(None)) -> Tensor:
        """Row keys of the fields that clones and split children copy from their parent."""
        return hash_rows([self.stored[field][rows] for field in ("quaternions", "colors") if field in self.stored])

    def compute_gradient(self, threshold: float) -> Tensor:
        gradient_sum, view_count = self._statistics
        if all(isinstance(t, Tensor) and t.numel() == len(self) for t in self._statistics) and view_count.any():
            return compute_mean_gradient(gradient_sum, view_count, threshold)
        return self.stored["means"].new_full((len(self),), _DEFAULT_GRADIENT, dtype=torch.float32)

    def compute_absolute_gradient(self) -> Optional[Tensor]:
        statistics = self._absolute_sum, self._statistics[1]
        is_aligned = all(isinstance(t, Tensor) and t.numel() == len(self) for t in statistics)
        return compute_mean_gradient(*statistics, 1.0) if is_aligned else None


def compute_mean_gradient(gradient_sum: Tensor, view_count: Tensor, threshold: float) -> Tensor:
    """Each row's mean screen-space gradient, in units of `threshold`."""
    return (gradient_sum.reshape(-1) / view_count.reshape(-1)).nan_to_num_(0, 0) / threshold


def find_source_indices(old_means: Tensor, new_means: Tensor) -> Tensor:
    """For each row of `new_means`, its index in `old_means`, or −1 if it is new."""
    return match_rows(hash_rows([old_means]), hash_rows([new_means]), once=True)


class DensificationDiff:
    def __init__(self, before: Snapshot, tensors: ModelTensors, source_indices: Tensor, threshold: float) -> None:
        """`source_indices` is the result of `find_source_indices` from `before` to the current rows."""
        self._before, self._tensors, self._source_indices = before, tensors, source_indices
        is_new = source_indices < 0
        new_rows = is_new.nonzero()[:, 0]
        parents = match_rows(before.hash_inherited_fields(), Snapshot(tensors).hash_inherited_fields(new_rows))
        is_retained = convert_indices_to_mask(source_indices[~is_new], len(before))
        is_child = (parents >= 0) & ~is_retained[parents]
        sibling_ranks, first_indices = rank_duplicates(parents)
        no_rows = torch.full_like(source_indices, -1)
        self._parents = no_rows.index_copy(0, new_rows, parents)
        # A rollback restores a split parent to the row of its first child.
        self._first_child_indices = no_rows.index_copy(0, new_rows, new_rows[first_indices].masked_fill_(~is_child, -1))
        self._is_removable = is_new.index_copy_(0, new_rows, ~(is_child & (sibling_ranks == 0)))
        self._gradient = before.compute_gradient(threshold)
        self.added_count = int(self._is_removable.sum())

    def build_candidates(self, restores_parents: bool) -> Candidates:
        """No row is selected, because the trainer has already densified its own selection.

        With `restores_parents`, the row to which a rollback restores a split parent has that parent's gradient.
        """
        gradient = self._align_rows(self._gradient, restores_parents)
        return Candidates(torch.zeros_like(self._is_removable), gradient, gradient)

    def compute_absolute_gradient(self, restores_parents: bool) -> Optional[Tensor]:
        gradient = self._before.compute_absolute_gradient()
        return None if gradient is None else self._align_rows(gradient, restores_parents)

    def _align_rows(self, values: Tensor, restores_parents: bool) -> Tensor:
        """Reorder `values` from the rows before the densification to those after it. New rows get 0."""
        sources = self._source_indices
        if restores_parents:
            sources = torch.where((self._first_child_indices >= 0) & ~self._is_removable, self._parents, sources)
        return values[sources].masked_fill_(sources < 0, 0)

    def build_rollback_edit(self, row_count: int, includes_all_children: bool) -> Optional[Edit]:
        """Remove `row_count` of the added rows, starting with those whose parents have the lowest gradient.

        `includes_all_children` removes every clone and child, and rows without a parent only to reach `row_count`.
        """
        has_parent = self._parents >= 0
        priority = self._gradient[self._parents].masked_fill_(~has_parent, math.inf if includes_all_children else 0)
        if includes_all_children:
            row_count = max(row_count, int((self._is_removable & has_parent).sum()))
        rows = select_top_k(-priority, self._is_removable, row_count)
        if not len(rows):
            return None
        restored_rows = self._first_child_indices[rows].unique()
        restored_rows = restored_rows[restored_rows >= 0]
        stored = {field: self._before.stored[field][self._parents[restored_rows]] for field in Primitives._fields}
        values = {field: self._tensors.decode_field(field, tensor, restored_rows) for field, tensor in stored.items()}
        return Edit(Change(restored_rows, values), prune=convert_indices_to_mask(rows, len(priority)))
