"""Parses hook settings such as blur.threshold=1.5."""

from __future__ import annotations

import inspect
import re
from typing import Any, List, Mapping, NamedTuple, Sequence, Type

from ..core import Hook, parse_count, require
from ..core.hook import get_scalar_attributes

_LITERALS = {"true": True, "false": False, "auto": None, "none": None}


class Setting(NamedTuple):
    hook: str
    field: str
    value: str
    text: str

    def matches_class(self, hook_class: Type[Hook]) -> bool:
        return self.hook in (hook_class.key, hook_class.__name__)


def read_hook_settings(texts: Sequence[str]) -> List[Setting]:
    settings = []
    for text in (part.strip() for joined in texts for part in joined.split(",")):
        path, equals, value = (part.strip() for part in text.partition("="))
        hook, _, field = path.partition(".")
        require(equals and hook and field, f"cannot parse setting {text!r}; expected e.g. blur.threshold=1.5")
        settings.append(Setting(hook, field, value, text))
    return settings


def get_short_name(hook_class: Type[Hook]) -> str:
    return hook_class.key or hook_class.__name__


def create_hook(hook_class: Type[Hook], preset_values: Mapping[str, Any], settings: Sequence[Setting]) -> Hook:
    """Apply the matching `settings` to constructor parameters or public scalar attributes of `hook_class`."""
    keyword_kinds = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    defaults = {p.name: p.default for p in inspect.signature(hook_class).parameters.values() if p.kind in keyword_kinds}
    overrides = {setting.field: setting for setting in settings if setting.matches_class(hook_class)}
    values = dict(preset_values)
    values.update({name: _convert_setting(overrides[name], defaults[name]) for name in overrides if name in defaults})
    for name, default in defaults.items():
        message = f"{hook_class.__name__} needs a value for {name}, e.g. {get_short_name(hook_class)}.{name}=1"
        require(name in values or default is not inspect.Parameter.empty, message)
    hook = hook_class(**values)
    attributes = get_scalar_attributes(hook)
    for name in overrides.keys() - defaults.keys():
        fields = ", ".join({**defaults, **attributes}) or "none: it has no settings"
        require(name in attributes, f"{overrides[name].hook} has no setting {name!r}; choose from {fields}")
        vars(hook)[name] = _convert_setting(overrides[name], attributes[name])
    return hook


def _convert_setting(setting: Setting, default: object) -> object:
    """Convert the value to the type of `default`. Each hook validates the range itself."""
    if isinstance(default, str):
        return setting.value
    value = _parse_literal(setting.value)
    path = f"{setting.hook}.{setting.field}"
    if isinstance(default, bool):
        require(isinstance(value, bool), f"{path} must be true or false, not {setting.value!r}")
    elif type(default) is int and not isinstance(value, bool) and re.search(r"\d\s*[ekm]", setting.value.lower()):
        return value if isinstance(value, float) and not value.is_integer() else parse_count(path, setting.value)
    elif isinstance(default, (int, float)):
        require(type(value) in (int, float), f"{path} must be a number, not {setting.value!r}")
    return value


def _parse_literal(text: str) -> object:
    for convert in (int, float):
        try:
            return convert(text)
        except ValueError:
            continue
    return _LITERALS.get(text.lower(), text)
