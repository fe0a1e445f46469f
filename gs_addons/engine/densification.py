"""Merges the trainer's and the hooks' selections, limits them by the count policy, and splits the selected rows."""

from typing import Optional

import torch
from torch import Tensor

from ..common.errors import require
from ..core import Candidates, Edit, Hook, Run
from ..core.composition import combine_candidates
from ..core.count_policy import BUDGET_SOURCE, CountPolicy
from ..core.training_state import get_hook_name
from ..ops.ranking import build_top_k_mask, convert_indices_to_mask
from .absolute_gradient import AbsoluteGradient
from .editing import apply_edits
from .events import EventCode
from .hook_dispatcher import HookDispatcher
from .memory_limit import compute_memory_limit

_SELECTED_KEY = "runner.chosen"  # row state keys are stored in checkpoints
_STAGES = "before_densify", "select", "split", "plan_densification"
_PICKED_KEY, _PRIORITY_KEY, _GRADIENT_KEY = "runner.picked", "runner.priority", "runner.gradient"
_LIMIT_TOLERANCE = 0.05  # a densification also prunes, so it ends slightly below a limit that binds


class Densification:
    def __init__(self, dispatcher: HookDispatcher, default_splitter: Hook) -> None:
        """`default_splitter` splits the selected rows if neither a hook nor the trainer does."""
        self._dispatcher, self._default_splitter = dispatcher, default_splitter
        self._state, self._model, self._rows = dispatcher.state, dispatcher.model, dispatcher.rows
        self._policy, self._log = CountPolicy(dispatcher.state), dispatcher.event_log
        self.absolute_gradient = AbsoluteGradient(dispatcher)
        self._is_split_pending = self._has_missed_densification = False
        self._memory_limit: Optional[int] = None  # of the current densification
        self.pause_end = 0  # set by an adapter whose trainer skips the scheduled densifications before this iteration

    @property
    def is_growing(self) -> bool:
        return self._state.is_growing

    @property
    def is_replaced(self) -> bool:
        """Whether a hook replaces the trainer's densification."""
        return self._has_hooks("plan_densification") and "scales" not in self._state.failed_assumptions

    @property
    def is_planned(self) -> bool:
        """Whether the hooks' schedule replaces the trainer's."""
        return self._has_hooks("plan_schedule")

    @property
    def is_due(self) -> bool:
        """Whether the schedule has a densification in the current iteration, which has not ended."""
        iteration, schedule = self._state.iteration, self._state.schedule
        return (
            iteration in schedule.densifications
            and self._state.previous_densification < iteration < schedule.iterations
        )

    @property
    def is_skipped(self) -> bool:
        """Whether the trainer must not densify in the current iteration."""
        return self.is_planned and not self.is_due

    @property
    def is_split_by_hook(self) -> bool:
        return self._has_hooks("split") or self.is_replaced

    @property
    def is_hook_driven(self) -> bool:
        return self._has_hooks("select") or self.is_split_by_hook

    @property
    def can_add_splits(self) -> bool:
        """Whether rows can be selected in addition to the trainer's, and split without the trainer."""
        return bool(self.is_hook_driven or self._state.final_count) and "scales" not in self._state.failed_assumptions

    @property
    def allows_opacity_reset(self) -> bool:
        is_reset_replaced = any(hook.replaces_opacity_reset for hook in self._dispatcher.hooks)
        return self.is_growing and (self._has_missed_densification or not is_reset_replaced)

    def declare_rows(self) -> None:
        self._rows.declare(_SELECTED_KEY, False, torch.bool)
        for hook in self._dispatcher.get_hooks("plan_densification"):
            self._replacement = _ReplacedDensification(hook, self._dispatcher)
        if self._has_hooks(*_STAGES) and not self._state.schedule.densifications:
            self._log.emit_event(EventCode.SCHEDULE_EMPTY)

    def begin_densification(self, absolute_gradient: Optional[Tensor] = None) -> None:
        """Call the hooks' `before_densify`, at most once per iteration."""
        if self._state.densified or not self.is_growing:
            return
        self._state.densified = True
        self.absolute_gradient.close_interval(absolute_gradient)
        edits = self._dispatcher.collect_edits("before_densify")
        for hook_name, edit in edits:
            require(
                getattr(edit, "split", None) is None and getattr(edit, "prune", None) is None,
                f"{hook_name}.before_densify may only change values; split and prune in after_step",
            )
        self._dispatcher.try_commit_edits(edits)

    def compute_priority(self, candidates: Candidates) -> Optional[Tensor]:
        """The hooks' sampling weights for an MCMC trainer, or None if no hook overrides `select`."""
        if not self._has_hooks("select"):
            return None
        with self._dispatcher.gather_model() as model_view:
            combined = self._call_select_hooks(model_view.run, model_view.sync_candidates(candidates))
            return model_view.get_local_shard(combined.priority.clamp(min=0))

    def select_rows(self, candidates: Candidates, added_count: int = 0, max_count: Optional[int] = None) -> None:
        """Select the best of the trainer's and the hooks' candidates within the count limits and `max_count`.

        The trainer has just added `added_count` rows, which can be rolled back to free capacity.
        """
        self._rows.reset(_SELECTED_KEY)
        if not self.is_growing:
            return
        state = self._state
        # Without gradients, as in MCMC, a limit would become the target count.
        if state.ends_growth and state.budget is None and candidates.gradient is not None:
            self._memory_limit = compute_memory_limit(self._model)
        if self._memory_limit is not None:
            self._memory_limit = max(self._memory_limit, state.final_count or 0)
            max_count = min(self._memory_limit, max_count or self._memory_limit)
        with self._dispatcher.gather_model() as model_view:
            run, candidates = model_view.run, model_view.sync_candidates(candidates)
            finite = run.primitives.finite
            picked, priority, _ = combined = self._call_select_hooks(run, candidates)
            if self._has_hooks("plan_densification"):
                self._replacement.store_candidates(run, candidates, combined, max_count)
                if not self.is_replaced:
                    run.rows[_SELECTED_KEY].copy_(self._replacement.get_split_mask(run))
                return
            picked, eligible = picked & finite, (priority > 0) & finite
            selected = self._policy.select_additional_candidates(picked, eligible, priority)
            capacity = self._policy.get_remaining_capacity(len(picked) - added_count, max_count)
            if capacity is not None:
                self._policy.record_rejected_candidates(max(0, int(picked.sum()) - capacity))
                selected = build_top_k_mask(priority, selected, capacity)
            run.rows[_SELECTED_KEY].copy_(selected)

    def get_trainer_selection(self) -> Tensor:
        selected = self._rows[_SELECTED_KEY]
        return torch.zeros_like(selected) if self.is_split_by_hook else selected

    def schedule_split(self, candidates: Candidates, added_count: int = 0, max_count: Optional[int] = None) -> int:
        """Select rows to split at the end of the iteration, without the trainer. Returns their number."""
        self.select_rows(candidates, added_count, max_count)
        self._is_split_pending = True
        return int(self._rows[_SELECTED_KEY].sum())

    def report_ignored_selection(self) -> None:
        self._log.emit_event(EventCode.SELECTION_IGNORED)

    def apply_trainer_cap(self, cap: int) -> int:
        """Lower the budget to the trainer's `cap` on the global count. Returns the remaining capacity."""
        return self._policy.apply_trainer_cap(cap, self._model.get_global_count())

    def count_excess_rows(self, row_count: int, added_count: int, max_count: Optional[int] = None) -> int:
        return self._policy.count_excess_rows(row_count, added_count, max_count)

    def roll_back_densification(self, rollback: Edit) -> None:
        row_count = self._model.count
        self._dispatcher.call_with_oom_recovery(BUDGET_SOURCE, apply_edits, self._model, self._rows, rollback)
        self._policy.record_rejected_candidates(row_count - self._model.count)

    def detect_missed_densification(self) -> None:
        """Detect a trainer that has not densified by the second scheduled densification."""
        state = self._state
        if state.densified:
            self._has_missed_densification = False
        elif not (state.previous_densification or self.is_planned) and self._is_second_densification_due():
            self._has_missed_densification = True
            if self._has_hooks(*_STAGES):
                self._log.emit_event(EventCode.DENSIFICATION_MISSED)

    def _is_second_densification_due(self) -> bool:
        schedule, iteration = self._state.schedule, self._state.iteration
        first = schedule.get_next_densification(self.pause_end)
        return iteration - schedule.interval == first and iteration < schedule.growth_end

    def apply_pending_split(self) -> None:
        if not (self._is_split_pending or (self._state.densified and self.is_split_by_hook)):
            return
        if self.is_replaced:
            self._replacement.apply_edit()
            return
        (splitter,) = self._dispatcher.get_hooks("split") or [self._default_splitter]
        with self._dispatcher.gather_model() as model_view:
            run = model_view.run
            split = self._dispatcher.call_hook(splitter, "split", run, run.rows[_SELECTED_KEY].nonzero()[:, 0])
        self._rows.reset(_SELECTED_KEY)
        if split is not None and len(split.rows):
            self._dispatcher.try_commit_edits([(get_hook_name(splitter), Edit(split=split))])

    def end_densification(self, iteration: int) -> None:
        if self._state.densified:
            self._state.previous_densification = int(iteration)
        self._state.densified = self._is_split_pending = False
        limit, self._memory_limit = self._memory_limit, None
        is_bound = limit is not None and self._model.get_global_count() >= (1 - _LIMIT_TOLERANCE) * limit
        if is_bound and all(event.code != EventCode.MEMORY_LIMITED for event in self._log.events):
            self._log.emit_event(EventCode.MEMORY_LIMITED, BUDGET_SOURCE, limit=limit)

    def _has_hooks(self, *stages: str) -> bool:
        return any(map(self._dispatcher.get_hooks, stages))

    def _call_select_hooks(self, run: Run, original: Candidates) -> Candidates:
        results = []
        for hook in self._dispatcher.get_hooks("select"):  # each gets a copy, because it may modify its argument
            copy = original._replace(picked=original.picked.clone(), priority=original.priority.clone())
            result = self._dispatcher.call_hook(hook, "select", run, copy)
            if result is not None and not all(map(torch.equal, result[:2], original[:2])):
                run.count(hook, "selections")
            results.append(result)
        return combine_candidates(original, [result for result in results if result is not None])


class _ReplacedDensification:
    """Candidates are held in row state, because the trainer prunes between its selection and the hook's edit."""

    def __init__(self, hook: Hook, dispatcher: HookDispatcher) -> None:
        self._hook, self._dispatcher, self._hook_name = hook, dispatcher, get_hook_name(hook)
        self._has_gradient = False
        self._max_count: Optional[int] = None
        dispatcher.rows.declare(_PICKED_KEY, False, torch.bool)
        dispatcher.rows.declare(_PRIORITY_KEY, 0.0)
        dispatcher.rows.declare(_GRADIENT_KEY, 0.0)

    def store_candidates(self, run: Run, original: Candidates, combined: Candidates, max_count: Optional[int]) -> None:
        """Rows that a hook adds get a priority of at least 1, the trainer's threshold. Removed or vetoed rows get 0."""
        picked, priority, gradient = combined
        priority = torch.where(picked & ~original.picked, priority.clamp(min=1), priority)
        is_excluded = (original.picked & ~picked) | ~run.primitives.finite
        run.rows[_PICKED_KEY].copy_(picked & ~is_excluded)
        run.rows[_PRIORITY_KEY].copy_(priority.nan_to_num(0).clamp_(min=0).masked_fill_(is_excluded, 0))
        self._has_gradient = gradient is not None
        if gradient is not None:
            run.rows[_GRADIENT_KEY].copy_(gradient.nan_to_num(0, 0))
        self._max_count = min((limit for limit in (run.budget, max_count) if limit is not None), default=None)

    def get_split_mask(self, run: Run) -> Tensor:
        """The rows that the hook would split, for a model whose scales only the trainer's split can write."""
        edit, row_count = self._plan_edit(run), len(run.rows[_PICKED_KEY])
        if edit is None or edit.split is None:
            return torch.zeros_like(run.rows[_PICKED_KEY])
        split = edit.split if self._max_count is None else edit.split.limit_added_count(self._max_count - row_count)
        mask = convert_indices_to_mask(split.rows, row_count)
        run.count(self._hook, "picked", int(mask.sum()))
        return mask

    def apply_edit(self) -> None:
        """A hook that overrides `split` computes the children of the planned rows."""
        dispatcher = self._dispatcher
        with dispatcher.gather_model() as model_view:
            edit = self._plan_edit(model_view.run)
            edits = [] if edit is None else [(self._hook_name, edit)]
            if edit is not None and edit.split is not None and dispatcher.get_hooks("split"):
                splits = dispatcher.call_hooks("split", edit.split.rows.unique(), run=model_view.run)
                edits = [(self._hook_name, edit._replace(split=None)), *((name, Edit(split=s)) for name, s in splits)]
        dispatcher.rows.reset(_PICKED_KEY, _PRIORITY_KEY, _GRADIENT_KEY)
        dispatcher.try_commit_edits(edits)

    def _plan_edit(self, run: Run) -> Optional[Edit]:
        gradient = run.rows[_GRADIENT_KEY] if self._has_gradient else None
        candidates = Candidates(run.rows[_PICKED_KEY], run.rows[_PRIORITY_KEY], gradient)
        return self._dispatcher.call_hook(self._hook, "plan_densification", run, candidates, self._max_count)
