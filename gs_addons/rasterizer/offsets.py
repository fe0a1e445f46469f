"""Displaces the means inside training renders. The parameters never change, so no saved model has the offsets."""

import functools
import sys
import weakref
from typing import Any, Callable, MutableMapping, Tuple

import torch
from torch import Tensor

RENDER_OFFSETS: MutableMapping[Any, Tuple[Tensor, Any]] = weakref.WeakKeyDictionary()  # a run's means and offsets


def add_render_offsets(argument: Any) -> Any:
    """Evaluation runs without autograd, and gets no offsets."""
    for means, offsets in RENDER_OFFSETS.values() if torch.is_grad_enabled() else ():
        if argument is means and means.shape == offsets.shape:
            return means + offsets.to(means.dtype)
    return argument


def wrap_imported_rasterizers() -> None:
    """Apply `add_render_offsets` in gsplat's function and in each class with the name of Inria's rasterizer."""
    for members in [getattr(module, "__dict__", {}) for module in list(sys.modules.values())]:
        rasterizer_class, function = members.get("GaussianRasterizer"), members.get("rasterization")
        if isinstance(rasterizer_class, type):
            rasterizer_class.__call__ = _wrap_function(rasterizer_class.__call__)  # type: ignore[method-assign]
        if "gsplat" in getattr(function, "__module__", ""):
            members["rasterization"] = _wrap_function(function)  # type: ignore[arg-type]


def _wrap_function(function: Callable[..., Any]) -> Any:
    @functools.wraps(function)
    def call_with_offsets(*args: Any, **kwargs: Any) -> Any:
        if RENDER_OFFSETS:
            args, kwargs = tuple(map(add_render_offsets, args)), {k: add_render_offsets(v) for k, v in kwargs.items()}
        return function(*args, **kwargs)

    call_with_offsets.adds_offsets = True  # type: ignore[attr-defined]
    return function if hasattr(function, "adds_offsets") else call_with_offsets
