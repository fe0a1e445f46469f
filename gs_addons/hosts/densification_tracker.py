"""Tracks row edits that a trainer makes outside the wrapped methods."""

from typing import Optional

from torch import Tensor

from ..engine.iteration_controller import IterationController
from ..engine.tensors import ModelTensors
from .densification_diff import DensificationDiff, Snapshot, find_source_indices


class DensificationTracker:
    """Detects an edit by the storage of the means, which a trainer replaces whenever its rows change."""

    def __init__(self, model: ModelTensors, runner: IterationController, threshold: float, is_limited: bool) -> None:
        """`is_limited` means that the adapter applies the budget during the trainer's densification."""
        self._model, self._runner, self._threshold, self._is_limited = model, runner, threshold, is_limited
        self.peak_count = 0  # after the trainer's own densifications
        self._reported_edit_count = 0
        self._release_tensors()

    def _release_tensors(self) -> None:
        """Drop all references, so that an edit can free the old tensors."""
        self._aligned_means: Optional[Tensor] = None  # the means with which the row state is aligned
        self._snapshot: Optional[Snapshot] = None  # the model at the end of the previous iteration
        self._diff: Optional[DensificationDiff] = None  # the trainer's densification since, if the hooks missed it
        self._source_indices: Optional[Tensor] = None  # of `_aligned_means` in the snapshot, if already matched

    def take_snapshot(self) -> None:
        self._snapshot, self._source_indices = Snapshot(self._model), None
        self._aligned_means = self._snapshot.stored["means"]
        self._reported_edit_count = self._runner.run.rows.reported_edit_count

    def sync_rows(self) -> None:
        means, rows = self._model.get_parameter("means"), self._runner.run.rows
        if self._aligned_means is not None and not _is_same_tensor(self._aligned_means, means):
            self._source_indices = None
            if rows.reported_edit_count == self._reported_edit_count:
                source_indices = find_source_indices(self._aligned_means, means)
                rows.reorder_rows(source_indices)
                if self._snapshot is not None and _is_same_tensor(self._snapshot.stored["means"], self._aligned_means):
                    self._source_indices = source_indices
            self._aligned_means, self._reported_edit_count = means.detach(), rows.reported_edit_count

    def prepare_step(self) -> None:
        """Rows are matched by value, so the diff must be computed before an optimizer step changes them."""
        if self._model.get_parameter("means").grad is not None:
            self._compute_diff()

    def end_iteration(self) -> None:
        self._compute_diff()
        diff = self._diff
        self._release_tensors()
        if diff is not None:
            self._reconcile_densification(diff)

    def _compute_diff(self) -> None:
        model, densification, before = self._model, self._runner.densification, self._snapshot
        means = model.get_parameter("means")
        if before is None or model.ranks.size > 1 or _is_same_tensor(before.stored["means"], means):
            return
        excess_count = added_count = max(0, model.count - len(before))
        if not densification.is_replaced:
            excess_count = densification.count_excess_rows(model.count, added_count)
        is_handled = self._runner.run.densified and (self._is_limited or not excess_count)
        self._diff, source_indices = None, self._source_indices
        if not is_handled:
            if source_indices is None:
                source_indices = find_source_indices(before.stored["means"], means)
            self._diff = DensificationDiff(before, model, source_indices, self._threshold)
        self._snapshot, self._source_indices = Snapshot(model), None

    def _reconcile_densification(self, diff: DensificationDiff) -> None:
        """Run the hooks' densification after the trainer's, and roll back the rows that exceed the limits."""
        densification, run, row_count = self._runner.densification, self._runner.run, self._model.count
        self.peak_count = max(self.peak_count, row_count)
        # A trainer with its own target count may fail if it finds more rows than it has ever created.
        max_count, split_count = self.peak_count if densification.is_replaced else None, 0
        is_due = densification.is_due or (diff.added_count and not densification.is_planned)
        if densification.is_growing and is_due and not run.densified and run.iteration < run.schedule.iterations:
            self._runner.before_densify(diff.compute_absolute_gradient(densification.is_replaced))
            if densification.can_add_splits:
                candidates = diff.build_candidates(densification.is_replaced)
                split_count = densification.schedule_split(candidates, diff.added_count, max_count)
        is_replaced = densification.is_replaced and densification.is_growing and run.densified
        excess_count = densification.count_excess_rows(row_count + split_count, diff.added_count, max_count)
        rollback = diff.build_rollback_edit(excess_count, is_replaced or densification.is_skipped)
        if rollback is not None:
            densification.roll_back_densification(rollback)


def _is_same_tensor(first: Tensor, second: Tensor) -> bool:
    return first.data_ptr() == second.data_ptr() and first.shape[0] == second.shape[0]
