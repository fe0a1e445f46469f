"""Stores hook state in the optimizer's `state_dict`, as plain tensors and numbers under a key that Adam ignores.

Every stored key is a string literal in this module, so renaming an attribute cannot change the format.
"""

import dataclasses
import json
from typing import Any, Dict, List, Optional, Tuple

import torch

from ..common.errors import require
from ..core.rows import ABSOLUTE_GRADIENT_KEY
from .events import EventCode
from .hook_dispatcher import HookDispatcher
from .run_record import RunRecorder

FORMAT_VERSION = 1
STATE_KEY, SCHEDULE_KEY = "gs_addons", "schedule"
_NOTE_KEY = "gs_addons_note"  # outside the state, so that an unpatched trainer does not copy it to its checkpoints
_JITTER_KEYS = "regularize.x", "regularize.y", "regularize.z"  # offsets that release 0.3.0 left in the means
# Stored key: attribute of `TrainingState`.
_STORED_ATTRIBUTES = {
    "start_count": "start_count",
    "previous_densification": "previous_densification",
    "extent": "extent",
}
# The attributes of `Schedule`, in the order of the list under SCHEDULE_KEY.
_STORED_SCHEDULE = "iterations", "growth_start", "growth_end", "interval", "resume_iteration"


class HookCheckpoint:
    """Loading is deferred to the first iteration, which shows whether the stored state is current."""

    def __init__(self, dispatcher: HookDispatcher, recorder: RunRecorder) -> None:
        self._recorder, self._model = recorder, dispatcher.model
        self._state, self._rows, self._log = dispatcher.state, dispatcher.rows, dispatcher.event_log
        # Only built-in hooks are restored from their settings, because a checkpoint must not import code.
        is_built_in = (type(hook).__module__.startswith("gs_addons.hooks.") for hook in dispatcher.hooks)
        self._hook_settings = [values if flag else None for values, flag in zip(recorder.hook_settings, is_built_in)]
        self._user_budget = self._state.budget  # the trainer's cap_max may lower `state.budget` later
        self.note = ""
        self._pending: Optional[Dict[str, Any]] = None
        self._is_resumed = False

    def read_state(self, optimizer: torch.optim.Optimizer, step_count: Optional[int]) -> None:
        state = self._state
        self._pending, self._is_resumed, state.numbers = _pop_state(optimizer), False, {}
        if self._pending is not None:
            check_format(self._pending)
            state.iteration = self._pending["iteration"]
            # A decorated optimizer calls `learning_rates` before the first iteration begins.
            state.numbers.update(self._pending.get("numbers", {}))
        elif step_count is not None:
            state.iteration = step_count

    def discard_state(self, optimizer: torch.optim.Optimizer) -> None:
        if _pop_state(optimizer) is not None:
            self._log.emit_event(EventCode.HOOKS_DROPPED, names=["hooks or a budget"])

    def rescale_progress(self, start: int) -> int:
        """An unfinished run with fewer iterations continues at the same fraction. Returns the new `start`."""
        stored, iteration_count = self._pending or {}, self._state.schedule.iterations
        stored_count = stored.get(SCHEDULE_KEY, [iteration_count])[0]
        if stored.get("iteration") != start - 1 or not start <= stored_count < iteration_count:
            return start
        for key in ("iteration", "previous_densification"):
            stored[key] = stored[key] * iteration_count // stored_count
        if stored.get("hooks") == self._recorder.hook_names:
            del stored[SCHEDULE_KEY]  # the stages that have run must not be rescheduled
        return stored["iteration"] + 1

    def resume_run(self, iteration: int) -> None:
        if self._is_resumed:
            return
        state, stored, self._pending, self._is_resumed = self._state, self._pending, None, True
        # An unpatched trainer that resumed from a checkpoint with hook state saves that state again, out of date.
        if stored is not None and stored["iteration"] == iteration - 1:
            self._load_state(stored)
        elif iteration > 1:
            self._log.emit_event(EventCode.HOOK_STATE_MISSING, start=iteration)
            state.previous_densification, state.numbers = iteration - 1, {}
            state.schedule = dataclasses.replace(state.schedule, resume_iteration=iteration - 1)

    def write_state(self, optimizer_state: Dict[str, Any]) -> None:
        state = self._state
        self.resume_run(state.iteration + 1)
        stored = optimizer_state[STATE_KEY] = {
            "format": FORMAT_VERSION,
            **{key: getattr(state, attribute) for key, attribute in _STORED_ATTRIBUTES.items()},
            "iteration": int(state.iteration),  # it may be an `IterationProbe`
            "counts": {source: dict(counters) for source, counters in state.counters.items()},
            "numbers": dict(state.numbers),
            SCHEDULE_KEY: self._serialize_schedule(),
            "hooks": self._recorder.hook_names,
            "hook_settings": json.dumps(self._hook_settings),
            "history": json.dumps(self._recorder.build_history(), default=int),
            "budget": self._user_budget,
            "final_count": state.final_count,
            "rows": self._rows.get_tensors(),
            "generator": state.generator.get_state(),
        }
        if self.note:
            optimizer_state[_NOTE_KEY] = self.note
        # torch's load_state_dict drops top-level keys but keeps those of a parameter group. This second reference
        # carries the state into the new optimizer that a trainer's `restore` builds.
        optimizer_state["param_groups"][0][STATE_KEY] = stored

    def _serialize_schedule(self) -> List[int]:
        return [getattr(self._state.schedule, attribute) for attribute in _STORED_SCHEDULE]

    def _load_state(self, stored: Dict[str, Any]) -> None:
        state, counters = self._state, stored["counts"]
        for key, attribute in _STORED_ATTRIBUTES.items():
            setattr(state, attribute, stored[key])
        state.iteration = stored["iteration"]
        state.counters = {source: dict(counters.get(source, {})) for source in {**state.counters, **counters}}
        state.generator.set_state(stored["generator"].cpu())
        if "history" in stored:
            self._recorder.restore_history(json.loads(stored["history"]))
        self._load_configuration(stored)
        if _JITTER_KEYS[0] in stored["rows"]:
            offsets = torch.stack([stored["rows"][key] for key in _JITTER_KEYS], dim=1)
            self._model.add_offsets("means", -offsets.to(self._model.device))
        missing_names = []
        for name, tensor in self._rows.get_tensors().items():
            if name in stored["rows"] and stored["rows"][name].shape == tensor.shape:
                tensor.copy_(stored["rows"][name])
            elif name != ABSOLUTE_GRADIENT_KEY:  # each densification overwrites it
                missing_names.append(name)
        if missing_names:
            self._log.emit_event(EventCode.ROW_STATE_MISSING, names=missing_names)

    def _load_configuration(self, stored: Dict[str, Any]) -> None:
        state = self._state
        budget, final_count = merge_count_limits(stored, self._user_budget, state.final_count)
        if final_count != state.final_count:
            self._log.emit_event(EventCode.FINAL_COUNT_RESTORED, final_count=final_count)
            state.final_count, state.schedule = final_count, state.schedule.reserve_recovery_time()
        current_schedule = self._serialize_schedule()
        *stored_schedule, resume_iteration = stored.get(SCHEDULE_KEY, current_schedule)
        if stored_schedule != current_schedule[:-1]:
            resume_iteration = state.iteration
        state.schedule = dataclasses.replace(state.schedule, resume_iteration=resume_iteration)
        if budget != self._user_budget:
            self._log.emit_event(EventCode.BUDGET_RESTORED, budget=budget)
            state.budget = self._user_budget = budget
        dropped_names = [name for name in stored.get("hooks", ()) if name not in self._recorder.hook_names]
        if final_count is None and stored.get("final_count"):
            dropped_names.append(f"final_gaussians={stored['final_count']}")
        if dropped_names:
            self._log.emit_event(EventCode.HOOKS_DROPPED, names=dropped_names)


def merge_count_limits(
    stored: Dict[str, Any], budget: Optional[int], final_count: Optional[int]
) -> Tuple[Optional[int], Optional[int]]:
    """Take each missing limit from the hook state `stored`, unless it conflicts with the given one."""
    stored_budget, stored_count = stored.get("budget"), stored.get("final_count")
    if final_count is None and stored_count and stored_count <= (budget or stored_count):
        final_count = stored_count
    if budget is None and stored_budget and stored_budget >= (final_count or 0):
        budget = stored_budget
    return budget, final_count


def _pop_state(optimizer: torch.optim.Optimizer) -> Optional[Dict[str, Any]]:
    return optimizer.param_groups[0].pop(STATE_KEY, None)


def check_format(stored: Dict[str, Any]) -> None:
    version = stored["format"]
    require(version <= FORMAT_VERSION, f"the checkpoint has gs_addons format {version}; upgrade gs_addons to read it")


def register_numpy_safe_globals() -> None:
    """From torch 2.6, `torch.load` rejects the NumPy scalars in checkpoints, and a pickled `IterationProbe`."""
    if hasattr(torch.serialization, "get_unsafe_globals_in_checkpoint"):
        import numpy as np

        scalar = np.float64(0).__reduce__()[0]
        aliases = [(scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]
        dtypes = (type(np.dtype(code)) for code in ("f4", "f8"))
        torch.serialization.add_safe_globals([*aliases, int, np.dtype, *dtypes])  # type: ignore[list-item]
