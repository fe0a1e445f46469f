"""Stubs for the members of a fork's compiled extensions that are not emulated. They import, and raise if called."""

from __future__ import annotations

import functools
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any, Callable, Dict

from ..common.errors import AddonsError


def _create_stub(name: str) -> Callable[..., None]:
    def raise_error(*_: Any, **__: Any) -> None:
        raise AddonsError(f"the trainer calls {name}, a custom CUDA function that --cpu cannot emulate")

    return raise_error


class _StubModule(ModuleType):
    def __getattr__(self, name: str) -> Callable[..., None]:
        if name.startswith("__"):
            raise AttributeError(name)
        return _create_stub(f"{self.__name__}.{name}")


def load_extension_member(root: Path, module: str, name: str) -> Any:
    """Load a pure Python member, such as a settings class, from the extension's source; otherwise return a stub."""
    return _load_python_members(root, module).get(name) or _create_stub(f"{module}.{name}")


@functools.lru_cache(maxsize=None)
def _load_python_members(root: Path, module: str) -> Dict[str, Any]:
    source = next(root.glob(f"submodules/*/{module}/__init__.py"), None)
    if source is None:
        return {}
    spec: Any = importlib.util.spec_from_file_location(f"own_{module}", source)
    package = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.modules[f"{spec.name}._C"] = _StubModule(f"{module}._C")
    spec.loader.exec_module(package)
    return vars(package)
