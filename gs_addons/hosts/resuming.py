"""Restores the hooks and the count limits of a run that resumes without naming them."""

import json
from typing import Any, List, Optional, Tuple

from torch.optim import Optimizer

from .. import hooks as built_in_hooks
from ..common.counts import Count
from ..common.errors import require
from ..core import Hook
from ..core.count_policy import validate_count_limits
from ..engine.checkpoint import STATE_KEY, check_format, merge_count_limits
from ..hooks.presets import Hooks, resolve_hooks

Limits = Tuple[Count, Count]  # max_gaussians, final_gaussians


def resolve_run(optimizer: Optimizer, hooks: Optional[Hooks], limits: Limits) -> Tuple[List[Hook], Limits]:
    stored = optimizer.param_groups[0].get(STATE_KEY)
    if hooks is not None or stored is None:
        return resolve_hooks([] if hooks is None else hooks), limits
    check_format(stored)
    names = stored.get("hooks", [])
    settings: List[Any] = json.loads(stored["hook_settings"]) if "hook_settings" in stored else [None] * len(names)
    require(
        all(values is not None and name in built_in_hooks.__all__ for name, values in zip(names, settings)),
        f'cannot restore the checkpoint\'s hooks ({", ".join(names)}); pass them again, or pass "none" to drop them',
    )
    restored = [getattr(built_in_hooks, name)(**values) for name, values in zip(names, settings)]
    # A runner without hooks or limits is inactive, and would never load the checkpoint's limits.
    return restored, merge_count_limits(stored, *validate_count_limits(*limits))
