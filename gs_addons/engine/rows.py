"""Transactional row edits of a set of tensors."""

from typing import Callable, List, NamedTuple, Optional, Sequence, Union

import torch
from torch import Tensor

from ..core.rows import Column

Undo = Callable[[], object]


class Write(NamedTuple):
    tensor: Tensor
    rows: Tensor
    values: Union[Tensor, float]


@torch.no_grad()
def edit_rows(
    columns: Sequence[Column],
    parents: Optional[Tensor] = None,
    writes: Sequence[Write] = (),
    keep: Optional[Tensor] = None,
) -> None:
    """Append one row for each of `parents`, then apply `writes`, then drop the rows where `keep` is false.

    Tensors keep their identity. They are resized one at a time, so peak memory is the model plus its largest tensor.
    On any exception, including out of memory and Ctrl-C, all steps are undone.
    """
    # Largest first: if memory is short, the first allocation is the one that fails.
    ordered = sorted(columns, key=lambda column: -column.tensor.numel())
    undo_stack: List[Undo] = []
    try:
        if parents is not None:
            for column in ordered:
                _append_rows(column, parents, undo_stack)
        for write in writes:
            _write_rows(write, undo_stack)
        if keep is not None:
            kept, dropped = (mask.nonzero()[:, 0].int() for mask in (keep, ~keep))  # 32 bits, to lower peak memory
            for column in ordered if len(dropped) else ():
                _drop_rows(column.tensor, kept, dropped, undo_stack)
    except BaseException:
        while undo_stack:
            undo_stack.pop()()
        raise


def _replace_storage(tensor: Tensor, contents: Tensor) -> None:
    tensor.set_(contents)  # type: ignore[call-overload]  # unlike assigning .data, this tells autograd the new shape
    if tensor.is_leaf:
        tensor.grad = None


def _append_rows(column: Column, parents: Tensor, undo_stack: List[Undo]) -> None:
    tensor, row_count = column.tensor, len(column.tensor)
    if column.fill is None:
        added = tensor.index_select(0, parents.to(tensor.device))
    else:
        added = tensor.new_full((len(parents), *tensor.shape[1:]), column.fill)
    undo_stack.append(lambda: _replace_storage(tensor, tensor.detach()[:row_count]))
    _replace_storage(tensor, torch.cat([tensor, added]))


def _write_rows(write: Write, undo_stack: List[Undo]) -> None:
    tensor, rows, values = write.tensor, write.rows.to(write.tensor.device), write.values
    previous = tensor[rows]
    undo_stack.append(lambda: tensor.index_put_((rows,), previous))
    tensor[rows] = values.to(previous).reshape(previous.shape) if isinstance(values, Tensor) else values


def _drop_rows(tensor: Tensor, kept: Tensor, dropped: Tensor, undo_stack: List[Undo]) -> None:
    kept, dropped = kept.to(tensor.device), dropped.to(tensor.device)
    shape = tensor.shape
    removed = tensor.index_select(0, dropped)

    def restore_rows() -> None:
        if tensor.shape != shape:
            restored = tensor.new_empty(shape).index_copy_(0, kept.long(), tensor)
            _replace_storage(tensor, restored.index_copy_(0, dropped.long(), removed))

    undo_stack.append(restore_rows)
    _replace_storage(tensor, tensor.index_select(0, kept))
