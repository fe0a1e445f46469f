"""Edits the model to meet the budget and the final count, regardless of what the hooks and the trainer have done."""

from ..core import Edit, Hook
from ..core.count_policy import BUDGET_SOURCE
from ..core.scores import compute_removal_scores, sample_opacity_scores
from ..core.training_state import get_hook_name
from ..ops.ranking import build_prune_mask
from .events import SKIPPED_COUNTER, EventCode
from .hook_dispatcher import HookDispatcher


class CountEnforcer:
    def __init__(self, dispatcher: HookDispatcher, final_count_hook: Hook) -> None:
        self._dispatcher, self._final_count_hook = dispatcher, final_count_hook
        self._state, self._model, self._log = dispatcher.state, dispatcher.model, dispatcher.event_log

    @property
    def can_score(self) -> bool:
        return self._model.is_trained and self._dispatcher.run.renderer.can_score

    def enforce_budget(self) -> None:
        dispatcher, budget = self._dispatcher, self._state.budget
        if budget is None:
            return
        row_count = self._model.get_global_count()
        if row_count <= budget:
            return
        self._log.emit_event(EventCode.BUDGET_ENFORCED, BUDGET_SOURCE, row_count=row_count, budget=budget)
        with dispatcher.gather_model() as model_view:
            run = model_view.run
            scores = None
            if self.can_score:
                scores = dispatcher.call_with_oom_recovery(BUDGET_SOURCE, compute_removal_scores, run)
            if scores is None:
                scores = sample_opacity_scores(run)
        dispatcher.commit_edits([(BUDGET_SOURCE, Edit(prune=build_prune_mask(scores, budget)))])

    def enforce_final_count(self, stage: str) -> None:
        """Call after the hooks' edits of `stage`. It loops because one split at most doubles the count."""
        while self._state.final_count is not None:
            with self._dispatcher.gather_model() as model_view:
                edit = self._dispatcher.call_hook(self._final_count_hook, stage, model_view.run)
            if edit is None:
                return
            previous_count = self._model.get_global_count()
            self._dispatcher.try_commit_edits([(get_hook_name(self._final_count_hook), edit)])
            if self._model.get_global_count() == previous_count:
                return

    def report_missed_final_count(self) -> None:
        state, row_count, name = self._state, self._model.get_global_count(), get_hook_name(self._final_count_hook)
        if state.final_count in (None, row_count):
            return
        if SKIPPED_COUNTER in state.counters.get(name, {}):
            cause = "an edit ran out of memory"
        elif not 1 < state.schedule.iterations <= state.iteration + 1:
            cause = "the run stopped before its last edit"
        else:
            cause = "the trainer changed the count after the last edit, or no Gaussian could be split or pruned"
        details = {"row_count": row_count, "expected": state.final_count, "cause": cause}
        self._log.emit_event(EventCode.FINAL_COUNT_MISSED, name, **details)
