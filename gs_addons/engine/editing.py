"""Applies the hooks' edits to the parameters, the optimizer state, the model's buffers and the hook state together."""

import sys
from typing import List, Mapping, Optional, Sequence, Tuple

import torch
from torch import Tensor

from ..common.errors import require
from ..core.edit import Edit
from ..core.primitives import Primitives
from ..ops.geometry import SH_DC
from .events import EventCode, EventLog
from .row_state import RowState
from .rows import Write, edit_rows
from .tensors import ModelTensors

NamedEdit = Tuple[str, Edit]  # the hook's name and its edit
_EDITABLE_FIELDS = *Primitives._fields, "colors"


def resolve_edit_conflicts(
    edits: Sequence[NamedEdit], row_count: int, budget: Optional[int], event_log: EventLog
) -> List[NamedEdit]:
    """Validate edits that refer to the same model, and trim them so that they can be applied together.

    A row that any edit prunes is split by no other edit. A row is split only by the first edit that lists it.
    Splits that exceed the budget are dropped from the end.
    """
    resolved: List[NamedEdit] = []
    pruned: Optional[Tensor] = None
    for hook_name, edit in edits:
        _validate_edit(edit, row_count, hook_name)
        if edit.prune is not None:
            newly_pruned = edit.prune if pruned is None else edit.prune & ~pruned
            union = newly_pruned if pruned is None else newly_pruned | pruned
            if bool(union.all()):
                event_log.emit_event(EventCode.FULL_PRUNE_IGNORED, hook_name)
                continue
            edit, pruned = edit._replace(prune=newly_pruned), union
        resolved.append((hook_name, edit))

    capacity = sys.maxsize if budget is None else budget - row_count + (0 if pruned is None else int(pruned.sum()))
    claimed = pruned
    for index, (hook_name, (change, split, prune)) in enumerate(resolved):
        if split is None:
            continue
        if claimed is not None:
            split = split.select_entries(~(claimed if prune is None else claimed & ~prune)[split.rows])
        split = split.limit_added_count(capacity)
        capacity -= len(split.rows)
        claimed = split.rows.new_zeros(row_count, dtype=torch.bool) if claimed is None else claimed
        claimed = claimed.index_fill(0, split.rows.to(claimed.device), True)
        resolved[index] = hook_name, Edit(change, split, prune)
    return resolved


def _validate_edit(edit: Edit, row_count: int, hook_name: str) -> None:
    require(isinstance(edit, Edit), f"{hook_name} must return an Edit or None, not {type(edit).__name__}")
    change, split, prune = edit
    if prune is not None:
        require(
            prune.dtype == torch.bool and prune.shape == (row_count,),
            f"{hook_name} must prune with a bool mask of shape [{row_count}], not {prune.dtype} {list(prune.shape)}",
        )
    for part in (part for part in (change, split) if part is not None):
        rows = part.rows
        require(
            rows.dtype == torch.long and rows.dim() == 1 and bool(((rows >= 0) & (rows < row_count)).all()),
            f"{hook_name} must give rows as a 1-D int64 tensor of indices below {row_count}",
        )
        for field, tensor in (item for values in part[1:] for item in values.items()):
            require(field in _EDITABLE_FIELDS, f"{hook_name} sets {field!r}; use {', '.join(_EDITABLE_FIELDS)}")
            require(len(tensor) == len(rows), f"{hook_name} gives {len(tensor)} {field} for {len(rows)} rows")


def merge_prune_masks(edits: Sequence[Edit]) -> Optional[Tensor]:
    masks = [edit.prune for edit in edits if edit.prune is not None]
    return torch.stack(masks).any(0) if masks else None


def apply_edits(model: ModelTensors, row_state: RowState, *edits: Edit) -> None:
    """If two edits change the same value, the first takes precedence."""
    columns = model.columns() + row_state.get_columns()
    writes: List[Write] = []

    def add_writes(rows: Tensor, values: Mapping[str, Tensor], source_rows: Tensor) -> None:
        for field, tensor in values.items():
            stored = (tensor - 0.5) / SH_DC if field == "colors" else model.encode_field(field, tensor, source_rows)
            writes.append(Write(model.get_parameter(field), rows, stored))
        if "colors" in values and model.has_field("view_dependent_colors"):
            sh_rest = model.get_parameter("view_dependent_colors")
            writes.extend(Write(tensor, rows, 0.0) for tensor in (sh_rest, *model.get_state_tensors(sh_rest)))

    for rows, values in reversed([edit.change for edit in edits if edit.change is not None]):
        add_writes(rows, values, rows)
        for field in values:
            writes.extend(Write(moment, rows, 0.0) for moment in model.get_state_tensors(model.get_parameter(field)))
    splits, end = [edit.split for edit in edits if edit.split is not None and len(edit.split.rows)], model.count
    for rows, first, second in splits:
        # The first child overwrites its parent's row, so a split needs no prune.
        add_writes(rows, first, rows)
        add_writes(torch.arange(end, end + len(rows)), second, rows)
        writes.extend(Write(tensor, rows, fill) for tensor, fill in columns if fill is not None)
        end += len(rows)
    parents = torch.cat([split.rows.to(model.device) for split in splits]) if splits else None
    prune = merge_prune_masks(edits)
    keep = None if prune is None else torch.cat([~prune, prune.new_ones(end - len(prune))])
    edit_rows(columns, parents, writes, keep)
