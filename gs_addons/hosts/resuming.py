"""Restores the hooks and the count limits of a run that resumes without naming them."""

import dataclasses
import json
from typing import List, Optional, Tuple

from torch.optim import Optimizer

from .. import hooks as built_in_hooks
from ..common.errors import require
from ..core import Hook
from ..core.count_policy import validate_count_limits
from ..engine.checkpoint import STATE_KEY, check_format, merge_count_limits
from ..hooks.presets import Hooks, HookSpecs, create_hooks, resolve_hooks
from .options import RunOptions


def read_stored_hooks(optimizer: Optimizer) -> Optional[HookSpecs]:
    """None unless the loaded checkpoint has the settings of all its hooks. Those that no longer exist are omitted."""
    stored = optimizer.param_groups[0].get(STATE_KEY, {})
    settings = json.loads(stored.get("hook_settings", "[null]"))
    if None in settings:
        return None
    specs: HookSpecs = {}
    for name, values in zip(stored["hooks"], settings):
        if name in built_in_hooks.__all__:
            hook_class = getattr(built_in_hooks, name)
            fields = {field.name for field in dataclasses.fields(hook_class)}
            specs[hook_class] = {key: value for key, value in values.items() if key in fields and value is not None}
    return specs


def resolve_run(optimizer: Optimizer, hooks: Optional[Hooks], options: RunOptions) -> Tuple[List[Hook], RunOptions]:
    stored = optimizer.param_groups[0].get(STATE_KEY)
    if hooks is not None or stored is None:
        return resolve_hooks([] if hooks is None else hooks), options
    check_format(stored)
    specs, names = read_stored_hooks(optimizer), ", ".join(stored.get("hooks", []))
    message = f'cannot restore the checkpoint\'s hooks ({names}); pass them again, or pass "none" to drop them'
    require(specs is not None or not names, message)
    # A runner without hooks or limits is inactive, and would never load the checkpoint's limits.
    limits = merge_count_limits(stored, *validate_count_limits(options.max_gaussians, options.final_gaussians))
    return create_hooks(specs or {}), dataclasses.replace(options, max_gaussians=limits[0], final_gaussians=limits[1])
