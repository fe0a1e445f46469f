"""Combines a trainer's settings and the hooks' requests into the length and the densification schedule of a run."""

import dataclasses
import functools
from typing import Any, Optional, Sequence

from .composition import sort_and_validate_hooks
from .hook import Hook
from .schedule import DEFAULT_ITERATION_COUNT, Schedule

# For each field of `Schedule`: 3DGS's name, gsplat's, then those that forks use.
SCHEDULE_NAMES = {
    "growth_start": ("densify_from_iter", "refine_start_iter", "update_from"),
    "growth_end": ("densify_until_iter", "refine_stop_iter", "update_until"),
    "interval": ("densification_interval", "refine_every", "densify_interval", "update_interval", "control_interval"),
}
_MIN_INTERVAL_RATIO = 3  # of the planned interval to the trainer's; below it, alignment makes the gaps too uneven


def get_step_count(
    hooks: Sequence[Hook], iteration_count: int = DEFAULT_ITERATION_COUNT, view_count: Optional[int] = None
) -> int:
    return min([iteration_count, *(hook.get_iteration_count(iteration_count, view_count) for hook in hooks)])


def get_sh_interval(hooks: Sequence[Hook], iteration_count: int) -> Optional[int]:
    return min(filter(None, (hook.get_sh_interval(iteration_count) for hook in hooks)), default=None)


def read_schedule(settings: Any, iteration_count: int) -> Schedule:
    """Build a schedule from the attributes of a trainer's `settings`, with defaults for missing ones."""
    default = Schedule.create_default(iteration_count)
    values = {
        field: next((getattr(settings, name) for name in names if hasattr(settings, name)), getattr(default, field))
        for field, names in SCHEDULE_NAMES.items()
    }
    return Schedule(iteration_count, **values)


def plan_schedule(hooks: Sequence[Hook], trainer_schedule: Schedule) -> Schedule:
    ordered = sort_and_validate_hooks(hooks)
    planned = functools.reduce(lambda schedule, hook: hook.plan_schedule(schedule), ordered, trainer_schedule)
    if planned.interval < _MIN_INTERVAL_RATIO * trainer_schedule.interval:
        return planned
    return dataclasses.replace(planned, alignment=trainer_schedule.interval)
