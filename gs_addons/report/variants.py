"""Parses the variants of an experiment, such as "fast grid.recycle=0,0.07 max_gaussians=1M"."""

import itertools
import re
from typing import Any, Dict, List, NamedTuple, Optional, Sequence, Tuple

from ..common.counts import parse_count
from ..common.errors import require, require_number
from ..core.count_policy import validate_count_limits
from ..hooks.presets import (
    preset,
    resolve_preset,
    select_settings,
    split_preset_names,
    validate_setting_effects,
    validate_setting_targets,
)

BASELINE_NAME = "none"
COUNT_NAMES = "iterations", "max_gaussians", "final_gaussians"
_GROUPED_COUNT_PATTERN = re.compile(r"\d{1,3}(,\d{3})+")


class Variant(NamedTuple):
    name: str
    addons: str
    addons_set: Tuple[str, ...]
    counts: Dict[str, Optional[int]]  # by COUNT_NAMES
    flags: Tuple[str, ...] = ()  # for the trainer, in the syntax of --flags
    trainer: Optional[str] = None  # replaces --trainer


def parse_variants(
    specs: Sequence[str], shared_settings: Sequence[str], shared_counts: Dict[str, Any], requires_targets: bool = True
) -> List[Variant]:
    """Expand each sweep. A shared setting applies to the variants that contain its hook, unless they override it."""
    variants = {}
    for addons, sweeps in map(_parse_spec, specs):
        for values in itertools.product(*sweeps.values()):
            overrides = dict(zip(sweeps, values))
            texts = [f"{key}={value}" for key, value in overrides.items()]
            settings = *select_settings(addons, shared_settings), *(text for text in texts if _is_hook_setting(text))
            counts = {key: parse_count(key, overrides.get(key, shared_counts[key])) for key in COUNT_NAMES}
            name = " ".join([addons, *texts])
            variants[name] = Variant(name, addons, settings, counts)
    hook_classes = (hook_class for variant in variants.values() for hook_class in resolve_preset(variant.addons))
    validate_setting_targets(
        {hook_class: {} for hook_class in hook_classes}, shared_settings if requires_targets else ()
    )
    for variant in variants.values():  # before any run starts
        preset(variant.addons, variant.addons_set)
        validate_setting_effects(variant.addons_set, variant.counts["iterations"], variant.counts["final_gaussians"])
        validate_count_limits(variant.counts["max_gaussians"], variant.counts["final_gaussians"], "--{}-gaussians")
        if variant.counts["iterations"] is not None:
            require_number("--iterations", variant.counts["iterations"], 1, integer=True)
    return list(variants.values())


def _is_hook_setting(text: str) -> bool:
    return text.partition("=")[0] not in COUNT_NAMES


def _parse_spec(spec: str) -> Tuple[str, Dict[str, List[str]]]:
    """Return the presets, and the values of each setting."""
    addons, *parts = re.split(r"(?:^|[\s,]+)-{0,2}([\w.-]+)\s*=", spec)
    sweeps: Dict[str, List[str]] = {}
    for key, text in zip(parts[::2], map(str.strip, parts[1::2])):
        key = key if "." in key else key.replace("-", "_")
        hint = f"expected HOOK.SETTING or one of {', '.join(COUNT_NAMES)}"
        require("." in key or key in COUNT_NAMES, f"variant {spec!r} has the unknown setting {key!r}; {hint}")
        require(key not in sweeps, f"variant {spec!r} sets {key} twice; list the values of a sweep as {key}=1,2")
        is_one_count = key in COUNT_NAMES and _GROUPED_COUNT_PATTERN.fullmatch(text)
        sweeps[key] = [text] if is_one_count else [value.strip() for value in text.split(",")]
    require(addons.strip(), f"variant {spec!r} must start with a preset or module:Hook, as in 'fast grid.recycle=0'")
    return "+".join(split_preset_names(addons)), sweeps
