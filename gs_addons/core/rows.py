"""Per-Gaussian state of hooks."""

from typing import Dict, NamedTuple, Optional

import torch
from torch import Tensor

from ..common.errors import AddonsError

ABSOLUTE_GRADIENT_KEY = "runner.absolute_gradient"


class Column(NamedTuple):
    """A tensor with one row per Gaussian."""

    tensor: Tensor
    fill: Optional[float] = None  # the initial value of a new row; None copies the parent's


class DuplicateRowStateError(AddonsError):
    def __init__(self, name: str) -> None:
        super().__init__(f"two hooks declare the row state {name!r}")
        self.name = name


class Rows:
    """Named tensors that are resized with every model edit, including the trainer's. New rows get the fill value."""

    def __init__(self, columns: Dict[str, Column], count: int, device: torch.device) -> None:
        self._columns, self._count, self._device = columns, count, device

    def declare(self, name: str, fill: float, dtype: torch.dtype = torch.float32) -> None:
        """Add a tensor [N]. Call it from a hook's `setup`."""
        if name in self._columns:
            raise DuplicateRowStateError(name)
        self._columns[name] = Column(torch.full((self._count,), fill, dtype=dtype, device=self._device), fill)

    def __getitem__(self, name: str) -> Tensor:
        return self._columns[name].tensor

    def __contains__(self, name: str) -> bool:
        return name in self._columns

    def reset(self, *names: str) -> None:
        for name in names:
            self[name].fill_(self._columns[name].fill or 0)
