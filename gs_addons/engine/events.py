"""Typed records of what happened in a run. Log messages, the summary and `doctor`'s verdict are derived from them."""

import enum
import json
import os
from logging import DEBUG, INFO, WARNING
from pathlib import Path
from typing import Any, Dict, List, NamedTuple, Optional

from ..common.log import logger
from ..core.count_policy import BUDGET_SOURCE, REJECTED_COUNTER
from ..core.training_state import TrainingState

EVENT_FILE_VARIABLE = "GS_ADDONS_EVENT_FILE"  # names a file to which each event is appended as one line of JSON
SKIPPED_COUNTER, DISABLED_COUNTER = "steps skipped for lack of memory", "time turned off"
# By the key under which checkpoints and run records store a counter or its source.
_LABELS = {
    REJECTED_COUNTER: "candidates rejected",
    SKIPPED_COUNTER: "calls skipped (out of memory)",
    DISABLED_COUNTER: "disabling event",
    "favoured": "prioritized",
    "picked": "selected",
    BUDGET_SOURCE: "Count limit",
    "The trainer's own count": "Baseline count limit",
}


class EventCode(str, enum.Enum):
    """The values are written to files, so they must not change."""

    RUN_FINISHED = "run_finished"
    HOOK_NEVER_FIRED = "hook_never_fired"
    HOOKS_DISABLED = "hooks_disabled"
    FALLBACK_USED = "fallback_used"
    SCHEDULE_EMPTY = "schedule_empty"
    DENSIFICATION_MISSED = "densification_missed"
    SELECTION_IGNORED = "selection_ignored"
    ZERO_SCORES = "zero_scores"
    OUT_OF_MEMORY = "out_of_memory"
    FULL_PRUNE_IGNORED = "full_prune_ignored"
    LATE_EDIT_IGNORED = "late_edit_ignored"
    BUDGET_ENFORCED = "budget_enforced"
    MEMORY_LIMITED = "memory_limited"
    FINAL_COUNT_MISSED = "final_count_missed"
    HOOK_STATE_MISSING = "hook_state_missing"
    ROW_STATE_MISSING = "row_state_missing"
    BUDGET_RESTORED = "budget_restored"
    FINAL_COUNT_RESTORED = "final_count_restored"
    HOOKS_DROPPED = "hooks_dropped"
    DIVERGED = "diverged"


# A run with one of these events keeps its model, but did not do all that was requested.
DEGRADED_CODES = (
    EventCode.HOOKS_DISABLED,
    EventCode.ZERO_SCORES,
    EventCode.OUT_OF_MEMORY,
    EventCode.FULL_PRUNE_IGNORED,
    EventCode.LATE_EDIT_IGNORED,
    EventCode.FINAL_COUNT_MISSED,
    EventCode.DIVERGED,
)
# Log level and message template. The template's fields are `hook`, `iteration` and the keys of `details`.
MESSAGES = {
    EventCode.RUN_FINISHED: (INFO, "{row_count:,} Gaussians{on_rank} after iteration {iteration:,}"),
    EventCode.HOOK_NEVER_FIRED: (DEBUG, "{hook} never fired"),  # the summary shows it
    EventCode.HOOKS_DISABLED: (WARNING, "at iteration {iteration}, {cause}. Training continues with {names} disabled"),
    EventCode.FALLBACK_USED: (WARNING, "{cause}. {fallback}"),
    EventCode.SCHEDULE_EMPTY: (WARNING, "the run is too short for any densification; hooks that need one never fire"),
    EventCode.DENSIFICATION_MISSED: (WARNING, "the trainer has not densified on schedule; hooks that select are idle"),
    EventCode.SELECTION_IGNORED: (INFO, "the trainer's clone and split ignore the selection; the hooks split instead"),
    EventCode.ZERO_SCORES: (WARNING, "{hook} skipped pruning at iteration {iteration}: {cause}"),
    EventCode.OUT_OF_MEMORY: (WARNING, "{hook} ran out of memory at iteration {iteration} and was skipped"),
    EventCode.FULL_PRUNE_IGNORED: (WARNING, "ignored {hook}'s edit at iteration {iteration}: it prunes every Gaussian"),
    EventCode.LATE_EDIT_IGNORED: (WARNING, "ignored the return value of {hook}.finish; return edits from final_edit"),
    EventCode.BUDGET_ENFORCED: (INFO, "pruning {row_count} Gaussians to the budget of {budget}"),
    EventCode.MEMORY_LIMITED: (WARNING, "GPU memory limits the count to {limit:,}; --max_gaussians overrides this"),
    EventCode.FINAL_COUNT_MISSED: (WARNING, "ended with {row_count} Gaussians instead of {expected}, because {cause}"),
    EventCode.HOOK_STATE_MISSING: (INFO, "the checkpoint has no hook state; reinitialized it at iteration {start}"),
    EventCode.ROW_STATE_MISSING: (INFO, "reinitialized {names}: the checkpoint has no matching row state"),
    EventCode.BUDGET_RESTORED: (INFO, "continuing with the checkpoint's budget of {budget}"),
    EventCode.FINAL_COUNT_RESTORED: (INFO, "continuing with the checkpoint's final_gaussians={final_count}"),
    EventCode.HOOKS_DROPPED: (WARNING, "the checkpoint was trained with {names}, which this run does not use"),
    EventCode.DIVERGED: (
        WARNING,
        "training diverged: the PSNR of {subject} fell from {before:.1f} dB at iteration {start:,} to {after:.1f} dB",
    ),
}


class Event(NamedTuple):
    """`json.dumps(event._asdict())` serializes it."""

    code: EventCode
    hook: Optional[str]  # the name of the hook or limit, or None for the run as a whole
    iteration: int
    details: Dict[str, Any]


def format_event(event: Event) -> str:
    fields = {key: ", ".join(value) if isinstance(value, list) else value for key, value in event.details.items()}
    on_rank = "" if fields.get("rank") is None else f" on rank {fields['rank']}"
    lines = [MESSAGES[event.code][1].format(hook=event.hook, iteration=event.iteration, on_rank=on_rank, **fields)]
    for source, counters in event.details.get("counters", {}).items():
        amounts = ", ".join(f"{amount:,} {_LABELS.get(name, name)}" for name, amount in counters.items())
        lines.append(f"  {_LABELS.get(source, source)}: {amounts or 'never fired'}")
    return "\n".join(lines)


def parse_event(fields: Dict[str, Any]) -> Event:
    return Event(**{**fields, "code": EventCode(fields["code"])})


def read_events(path: Path) -> List[Event]:
    return [parse_event(json.loads(line)) for line in path.read_text("utf-8").splitlines()] if path.exists() else []


class EventLog:
    def __init__(self, state: TrainingState) -> None:
        self._state = state
        self.events: List[Event] = []

    def emit_event(self, code: EventCode, hook: Optional[str] = None, **details: Any) -> None:
        # The round trip copies mutable values and converts NumPy integers.
        event = Event(code, hook, int(self._state.iteration), json.loads(json.dumps(details, default=int)))
        self.events.append(event)
        logger.log(MESSAGES[code][0], "%s", format_event(event))
        if os.environ.get(EVENT_FILE_VARIABLE):
            with open(os.environ[EVENT_FILE_VARIABLE], "a", encoding="utf-8") as file:
                file.write(json.dumps(event._asdict()) + "\n")
