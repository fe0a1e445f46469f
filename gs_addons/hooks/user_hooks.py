"""Loads a user-defined hook class given as module:Class."""

from __future__ import annotations

import importlib
import os
import sys
from types import ModuleType
from typing import Type

from ..core import AddonsError, Hook, require


def load_hook_class(name: str) -> Type[Hook]:
    """Search the working directory, then installed packages. `name` must come from a command line or a config."""
    path, _, class_name = (part.strip() for part in name.rpartition(":"))
    # Also accept a file path, as produced by shell completion.
    parts = os.path.normpath(path[:-3] if path.endswith(".py") else path).replace(os.sep, ".").split(".")
    require(
        all(part.isidentifier() for part in (*parts, class_name)),
        f"cannot parse hook {name!r}; expected e.g. my_hooks:FaintPruner, for my_hooks.py in the working directory",
    )
    module = _import_module(".".join(parts), name)
    hook_class = getattr(module, class_name, None)
    if not _is_hook(hook_class):
        hook_names = ", ".join(key for key, value in vars(module).items() if _is_hook(value)) or "none"
        problem = "is not defined" if hook_class is None else "is not a subclass of gs_addons.Hook"
        location = getattr(module, "__file__", None) or module.__name__
        raise AddonsError(f"{location}: {class_name} {problem}; available hooks: {hook_names}")
    return getattr(module, class_name)


def _is_hook(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, Hook) and value is not Hook


def _import_module(module: str, name: str) -> ModuleType:
    directory = os.getcwd()
    sys.path.insert(0, directory)  # console scripts do not have it in sys.path
    importlib.invalidate_caches()
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # an import inside the module failed, so keep its traceback
        raise AddonsError(f"cannot load {name}: no module {module} in {directory} or site-packages") from None
    finally:
        sys.path.remove(directory)
        if directory not in sys.path:
            sys.path.append(directory)  # for the hook's deferred imports
