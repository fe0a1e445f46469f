"""Named sets of hooks."""

from __future__ import annotations

import hashlib
import inspect
import itertools
from pathlib import Path
from typing import Any, Dict, Iterable, List, Mapping, Optional, Sequence, Tuple, Type, Union

from ..core import AddonsError, Hook, require
from ..core.composition import sort_and_validate_hooks
from .annealer import Annealer
from .blur_densifier import BlurDensifier
from .coherence_splitter import CoherenceSplitter
from .few_view_regularizer import FewViewRegularizer
from .fisher_pruner import FisherPruner
from .grid_densifier import GridDensifier
from .kernel_fusion import KernelFusion
from .momentum_sgld import MomentumSGLD
from .opacity_attenuator import SoftOpacityAttenuator
from .settings import create_hook, get_short_name, read_hook_settings
from .short_schedule import ShortSchedule
from .size_limiter import SizeLimiter
from .staged_pruner import StagedPruner
from .user_hooks import load_hook_class

Hooks = Union[str, Hook, Iterable[Union[str, Hook]]]
HookSpecs = Dict[Type[Hook], Mapping[str, Any]]  # each hook class with its nondefault settings
_Overrides = Mapping[Type[Hook], Optional[Mapping[str, Any]]]

_UNLIMITED = 10**9
_SHARP: HookSpecs = {
    BlurDensifier: {"update_every": 48},
    SoftOpacityAttenuator: {},
    GridDensifier: {"steps": 40, "final_prune": 0.15},
    Annealer: {},
    FewViewRegularizer: {},
    KernelFusion: {},
}
PRESETS: Dict[str, HookSpecs] = {
    "none": {},
    "sharp": _SHARP,
    # Slightly above the paper's 10%, so that the count is still 10% lower after the five split steps.
    "denoise": {MomentumSGLD: {}, FisherPruner: {"fraction": 0.103}, CoherenceSplitter: {}, KernelFusion: {}},
    "compact": {
        **_SHARP,
        GridDensifier: {"steps": 20, "growth_end": 0.2, "count_scale": 0.9, "final_prune": 0.0},
        StagedPruner: {"keep": 0.37, "stages": 6, "span": 0.3},
    },
    "fast": {
        GridDensifier: {},
        ShortSchedule: {},
        SizeLimiter: {},
        FewViewRegularizer: {"jitter": 0.15, "opacity_penalty": 0.0},  # in a short run, the penalty raises LPIPS
        KernelFusion: {},
    },
    # The published methods. They keep only the corrections without which a printed formula cannot work.
    "sharpgs": {
        BlurDensifier: {"reference_pixels": _UNLIMITED},
        SoftOpacityAttenuator: {"raise_opacity": True},
    },
    "denoising-gs": {
        MomentumSGLD: {"noise_limit": _UNLIMITED, "rescale_noise": False},
        FisherPruner: {"score": "trace"},
        CoherenceSplitter: {"skip_background": False},
    },
}
# Overrides that apply when two presets are combined. None removes a hook.
_WITHOUT_SHARP = dict.fromkeys([BlurDensifier, SoftOpacityAttenuator, Annealer])
_PAIR_OVERRIDES: Dict[Tuple[str, str], _Overrides] = {
    # In a short run, the other hooks of `sharp` add nothing to those of `fast`.
    ("fast", "sharp"): {
        **_WITHOUT_SHARP,
        GridDensifier: {"steps": GridDensifier.steps, "final_prune": 0.1},
        ShortSchedule: {"length": 0.3},
    },
    ("fast", "compact"): {
        **_WITHOUT_SHARP,
        GridDensifier: {"growth_end": 0.35, "final_prune": 0.0},
        StagedPruner: {"span": 0.55},
    },
}
REMOVED_SETTINGS = "wait", "keep_reset", "prune"  # checkpoints of release 0.3.0 may have them
CHOICES = f"{', '.join(PRESETS)} or a custom hook as module:Class, joined with +"


def split_preset_names(names: str) -> List[str]:
    """Split at "+". Preset names are case-insensitive; module:Class names are not."""
    return [part if ":" in part else part.lower() for part in map(str.strip, names.split("+"))]


def resolve_preset(names: str) -> HookSpecs:
    parts = split_preset_names(names)
    for name in parts:
        require(":" in name or name in PRESETS, f"unknown preset {name!r}; choose from {CHOICES}")
    # Merge in table order, so that the result does not depend on the order in `names`.
    layers: List[_Overrides] = [specs for name, specs in PRESETS.items() if name in parts]
    layers += [specs for pair, specs in _PAIR_OVERRIDES.items() if set(pair) <= set(parts)]
    layers += [{load_hook_class(name): {}} for name in parts if ":" in name]
    merged: HookSpecs = {}
    for hook_class, values in (spec for layer in layers for spec in layer.items()):
        if values is None:
            merged.pop(hook_class, None)
        else:
            merged[hook_class] = {**merged.get(hook_class, {}), **values}
    return merged


def hash_user_hook_sources(names: str) -> str:
    """Hash the source files of the user-defined hooks in `names`. Return "" if there are none."""
    bases = (base for name in split_preset_names(names) if ":" in name for base in load_hook_class(name).__mro__)
    files = {inspect.getfile(base) for base in bases if base.__module__.split(".")[0] not in ("gs_addons", "builtins")}
    digest = hashlib.sha256(b"".join(sorted(Path(file).read_bytes() for file in files))).hexdigest()
    return digest[:8] if any(":" in name for name in split_preset_names(names)) else ""


def select_settings(names: str, settings: Sequence[str]) -> List[str]:
    """Return the `settings` that apply to a hook of the presets `names`."""
    specs = resolve_preset(names)
    return [setting.text for setting in read_hook_settings(settings) if any(map(setting.matches_class, specs))]


def select_stored_settings(names: str, settings: Sequence[str]) -> List[str]:
    """Also omit the settings that built-in hooks no longer have."""
    selected = read_hook_settings(select_settings(names, settings))
    return [setting.text for setting in selected if setting.field not in REMOVED_SETTINGS]


def validate_setting_targets(specs: HookSpecs, settings: Sequence[str]) -> None:
    hook_names = ", ".join(map(get_short_name, specs)) or "no hooks"
    for setting in read_hook_settings(settings):
        message = f"{setting.text!r} matches no hook of this run; available: {hook_names}"
        require(any(map(setting.matches_class, specs)), message)


def validate_setting_effects(settings: Sequence[str], iteration_count: Any, final_count: Any) -> None:
    """Reject a setting that an explicit `iteration_count` or `final_count` overrides."""
    overridden = {
        (ShortSchedule, "length"): iteration_count and "--iterations",
        (StagedPruner, "keep"): final_count and "--final_gaussians",
        (GridDensifier, "final_prune"): final_count and "--final_gaussians",
    }
    for setting, ((hook_class, field), flag) in itertools.product(read_hook_settings(settings), overridden.items()):
        is_overridden = flag and setting.matches_class(hook_class) and setting.field == field
        require(not is_overridden, f"{setting.text} has no effect with {flag}; remove either")


def preset(names: str, settings: Sequence[str] = ()) -> List[Hook]:
    """Create the hooks of presets and module:Class names joined with "+". A setting is like "blur.threshold=1.5"."""
    return create_hooks(resolve_preset(names), settings)


def create_hooks(specs: HookSpecs, settings: Sequence[str] = ()) -> List[Hook]:
    validate_setting_targets(specs, settings)
    hooks = [create_hook(hook_class, values, read_hook_settings(settings)) for hook_class, values in specs.items()]
    sort_and_validate_hooks(hooks)  # report conflicts before the scene is loaded
    return hooks


def resolve_hooks(hooks: Hooks) -> List[Hook]:
    if isinstance(hooks, str):
        return preset(hooks)
    if isinstance(hooks, Hook):
        return [hooks]
    if isinstance(hooks, (list, tuple)):
        return [hook for item in hooks for hook in resolve_hooks(item)]
    raise AddonsError(f"{hooks!r} is not a hook; pass an instance such as BlurDensifier(), or a preset name")
