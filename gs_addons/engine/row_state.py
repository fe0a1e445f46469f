"""Keeps the hooks' per-row tensors aligned with the model."""

from typing import Dict, List

import torch
from torch import Tensor

from ..common.errors import AddonsError
from ..core.rows import Column, Rows
from .rows import edit_rows


class RowState(Rows):
    """An adapter calls a `follow_*` method after each edit by the trainer."""

    def __init__(self, row_count: int, device: torch.device) -> None:
        super().__init__({}, row_count, device)
        self.reported_edit_count = 0

    def create_hook_view(self) -> Rows:
        """The same tensors, without the methods that resize them."""
        return Rows(self._columns, self._count, self._device)

    def get_columns(self) -> List[Column]:
        return list(self._columns.values())

    def get_tensors(self) -> Dict[str, Tensor]:
        return {name: column.tensor for name, column in self._columns.items()}

    def follow_prune(self, pruned: Tensor) -> None:
        edit_rows(self.get_columns(), keep=~pruned)
        self.reported_edit_count += 1

    def follow_append(self, count: int) -> None:
        edit_rows(self.get_columns(), parents=torch.zeros(count, dtype=torch.long))
        self.reported_edit_count += 1

    def follow_rewrite(self, rewritten: Tensor) -> None:
        for tensor, fill in self.get_columns():
            tensor.masked_fill_(rewritten, fill or 0)

    def reorder_rows(self, source_indices: Tensor) -> None:
        """`source_indices` has each row's previous index, or −1 for a new row."""
        for tensor, fill in self.get_columns():
            tensor.set_(torch.cat([tensor, tensor.new_full((1,), fill or 0)])[source_indices])  # type: ignore[call-overload]

    def reinitialize_rows(self, row_count: int) -> None:
        for name, (tensor, fill) in self._columns.items():
            self._columns[name] = Column(tensor.new_full((row_count,), fill or 0), fill)

    def check_row_count(self, row_count: int) -> None:
        for tensor, _ in self._columns.values():
            if tensor.shape[0] != row_count:
                raise AddonsError(
                    f"hook state has {len(tensor)} rows but the model has {row_count} Gaussians; call attach() after "
                    "restore(), and resize the model only with its prune_points and densification_postfix"
                )
