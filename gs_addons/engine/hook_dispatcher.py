"""Calls the hooks of one run."""

import contextlib
import time
from typing import Any, Callable, Dict, Iterator, List, Optional, Sequence, Tuple

import torch

from ..common.errors import AddonsError
from ..core import Hook, Renderer, Run
from ..core.count_policy import BUDGET_SOURCE
from ..core.hook import has_stage
from ..core.rows import DuplicateRowStateError
from ..core.scores import ZeroScoresError
from ..core.training_state import GROWTH_ENDED_KEY, TrainingState, get_hook_name
from ..ops.backend import disable_autocast, is_out_of_memory
from .editing import NamedEdit, apply_edits, resolve_edit_conflicts
from .events import DISABLED_COUNTER, SKIPPED_COUNTER, EventCode, EventLog
from .model_view import GatheredModelView, LocalModelView
from .row_state import RowState
from .tensors import ModelTensors


class HookDispatcher:
    """Calls each hook that overrides a stage, recovers from out-of-memory errors, and applies the returned edits."""

    def __init__(self, hooks: Sequence[Hook], state: TrainingState, model: ModelTensors, renderer: Renderer) -> None:
        """`hooks` must be in call order."""
        self.state, self.model, self.event_log = state, model, EventLog(state)
        self.rows = RowState(model.count, model.device)
        self.run = Run(state, model, renderer, self.rows.create_hook_view())
        self.hook_seconds, self.commit_count = 0.0, 0
        self._set_hooks(hooks)

    def _set_hooks(self, hooks: Sequence[Hook]) -> None:
        self.hooks = list(hooks)
        self._hooks_by_stage: Dict[str, List[Hook]] = {}
        self.state.ends_growth |= any(hook.ends_growth for hook in hooks)

    def initialize_hooks(self) -> None:
        owners: Dict[str, str] = {}  # hook name by row state name
        for hook in self.hooks:
            name = get_hook_name(hook)
            try:
                hook.setup(self.run)
            except DuplicateRowStateError as error:
                if error.name not in owners:
                    raise
                raise AddonsError(f"{owners[error.name]} and {name} cannot work together: {error}; keep one") from None
            owners = {**dict.fromkeys(self.rows.get_tensors(), name), **owners}
            self.state.counters.setdefault(name, {})

    def disable_hooks(self, hooks: Sequence[Hook]) -> None:
        for hook in hooks:
            self.state.increment_counter(get_hook_name(hook), DISABLED_COUNTER, 1)
        self._set_hooks([hook for hook in self.hooks if not any(hook is disabled for disabled in hooks)])

    def get_hooks(self, stage: str) -> List[Hook]:
        if stage not in self._hooks_by_stage:
            self._hooks_by_stage[stage] = [hook for hook in self.hooks if has_stage(hook, stage)]
        return self._hooks_by_stage[stage]

    def call_hook(self, hook: Hook, stage: str, run: Run, *arguments: Any) -> Any:
        start_time = time.perf_counter()
        result = self.call_with_oom_recovery(get_hook_name(hook), getattr(hook, stage), run, *arguments)
        self.hook_seconds += time.perf_counter() - start_time
        return result

    def call_hooks(self, stage: str, *arguments: Any, run: Optional[Run] = None) -> List[Tuple[str, Any]]:
        """Return (hook name, result) for each result that is not None. The default `run` has this rank's rows."""
        results = [(hook, self.call_hook(hook, stage, run or self.run, *arguments)) for hook in self.get_hooks(stage)]
        return [(get_hook_name(hook), result) for hook, result in results if result is not None]

    def collect_edits(self, stage: str) -> List[NamedEdit]:
        if not self.get_hooks(stage):
            return []
        with self.gather_model() as model_view:
            return self.call_hooks(stage, run=model_view.run)

    @contextlib.contextmanager
    def gather_model(self) -> Iterator[LocalModelView]:
        """Yield a view of the rows of all ranks."""
        model, run = self.model, self.run
        view = GatheredModelView(self.state, model, run) if model.ranks.sharded else LocalModelView(run, model.ranks)
        yield view
        view.commit_row_state()

    def call_with_oom_recovery(self, source: str, function: Callable[..., Any], *arguments: Any) -> Any:
        """Returns None, and emits an event, if `function` runs out of memory or finds only zero scores."""
        try:
            with torch.no_grad(), disable_autocast(self.model.device):
                return function(*arguments)
        except ZeroScoresError as error:
            self.event_log.emit_event(EventCode.ZERO_SCORES, source, cause=str(error))
            return None
        except (RuntimeError, MemoryError) as error:
            # If only one rank skipped a step, the others would block in a collective.
            if not is_out_of_memory(error) or self.model.ranks.size > 1:
                raise
        self.event_log.emit_event(EventCode.OUT_OF_MEMORY, source)
        self.state.increment_counter(source, SKIPPED_COUNTER, 1)
        return None

    def try_commit_edits(self, edits: Sequence[NamedEdit]) -> None:
        if edits:
            self.call_with_oom_recovery(" and ".join(hook_name for hook_name, _ in edits), self.commit_edits, edits)

    def commit_edits(self, edits: Sequence[NamedEdit]) -> None:
        state, model = self.state, self.model
        edits = resolve_edit_conflicts(edits, model.get_global_count(), state.budget, self.event_log)
        with self.gather_model() as model_view:
            apply_edits(model, self.rows, *model_view.get_local_edits([edit for _, edit in edits]))
        self.commit_count += 1
        for hook_name, (change, split, prune) in edits:
            for counter, part in (("changed", change), ("split", split)):
                if part is not None:
                    state.increment_counter(hook_name, counter, len(part.rows))
            if prune is not None:
                state.increment_counter(hook_name, "pruned", int(prune.sum()))
                if state.iteration >= state.schedule.growth_end and hook_name != BUDGET_SOURCE and prune.any():
                    state.numbers[GROWTH_ENDED_KEY] = 1  # the trainer would otherwise undo the prune
