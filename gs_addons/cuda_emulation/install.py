"""Runs a CUDA-only trainer without a GPU. It patches torch for the whole process, so only `run --cpu` uses it."""

from __future__ import annotations

import functools
import os
import sys
import time
from pathlib import Path
from types import ModuleType
from typing import Any, Callable, Dict, List, Optional, Tuple

import torch
from torch import Tensor

from ..extensions import build_modules, create_module
from ..patching.call_sites import analyze_rasterizer_usage
from ..rasterizer.variants import MODULE_NAME
from . import contracts, gsplat
from .extensions import load_extension_member
from .generic_rasterizer import build_generic_members

_NO_OP_FUNCTIONS = "set_device", "synchronize", "empty_cache", "reset_peak_memory_stats"
_MEMORY_FUNCTIONS = "memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved"
_CLASS_NAMES_BY_SUFFIX = {"Rasterizer": "GaussianRasterizer", "RasterizationSettings": "GaussianRasterizationSettings"}
_FILL_FUNCTIONS = "empty", "full", "ones", "rand", "randint", "randn", "zeros"
_OTHER_FACTORIES = "arange", "as_tensor", "eye", "linspace", "normal", "randperm", "tensor"
_FACTORY_FUNCTIONS = *_FILL_FUNCTIONS, *(f"{name}_like" for name in _FILL_FUNCTIONS), *_OTHER_FACTORIES


def install_emulation(variant: str, script: Optional[Path] = None) -> None:
    """`variant` is the name of the host's rasterizer variant in `contracts`, or "gsplat"."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    sys.modules.update(build_extension_modules(variant, script))
    gsplat_patches = gsplat.list_replacements() if variant == "gsplat" else []
    for owner, name, replacement in [*_list_torch_patches(), *gsplat_patches]:
        setattr(owner, name, replacement)


def build_extension_modules(variant: str, script: Optional[Path] = None) -> Dict[str, ModuleType]:
    """Return replacement modules for the host's compiled extensions, matched to the call sites of `script`."""
    base_variant = "GaussianRasterizer" if variant == "gsplat" else variant
    names, members = {MODULE_NAME}, contracts.build_variant_members(base_variant)
    usage = None if script is None or variant == "gsplat" else analyze_rasterizer_usage(script)
    if usage is not None and not usage.matches_variant(contracts.EMULATED_VARIANTS[base_variant]):
        names, members = names | usage.modules, build_generic_members(usage.image_channels)
        if "dc" not in usage.inputs or variant == "DepthRasterizer":
            del members["SparseGaussianAdam"]  # trainers use it to detect the accelerated rasterizer
    modules = build_modules(dict.fromkeys(names, members))
    if usage is not None:
        for module, name in sorted(usage.imports):
            if not hasattr(modules.setdefault(module, create_module(module)), name):
                matches = (members[key] for suffix, key in _CLASS_NAMES_BY_SUFFIX.items() if name.endswith(suffix))
                setattr(modules[module], name, next(matches, None) or load_extension_member(usage.root, module, name))
    return modules


def _map_device_to_cpu(value: Any) -> Any:
    return "cpu" if isinstance(value, (str, torch.device)) and str(value).startswith("cuda") else value


def _redirect_to_cpu(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call_on_cpu(*args: Any, **kwargs: Any) -> Any:
        return function(*map(_map_device_to_cpu, args), **{k: _map_device_to_cpu(v) for k, v in kwargs.items()})

    return call_on_cpu


def _list_torch_patches() -> List[Tuple[Any, str, Any]]:
    return [
        *((torch, name, _redirect_to_cpu(getattr(torch, name))) for name in _FACTORY_FUNCTIONS),
        (torch, "load", _redirect_to_cpu(functools.partial(torch.load, map_location="cpu"))),
        (Tensor, "to", _redirect_to_cpu(Tensor.to)),
        *((Tensor, name, lambda tensor, *_, **__: tensor) for name in ("cuda", "pin_memory")),
        (torch.jit, "script", lambda function, *_, **__: function),  # TorchScript cannot compile the wrappers
        (torch, "Generator", _Generator),
        (torch.cuda, "Event", Event),
        *((torch.cuda, name, lambda *_, **__: None) for name in _NO_OP_FUNCTIONS),
        *((torch.cuda, name, lambda *_, **__: 0) for name in _MEMORY_FUNCTIONS),
        (torch.nn.Module, "cuda", lambda module, *_, **__: module),
        (torch.nn.Module, "to", _redirect_to_cpu(torch.nn.Module.to)),
    ]


class _Generator(torch.Generator):
    def __new__(cls, device: Any = "cpu") -> Any:
        return super().__new__(cls, _map_device_to_cpu(device))  # type: ignore[call-arg]


class Event:
    def __init__(self, *_: Any, **__: Any) -> None:
        self.record()

    def record(self, *_: Any) -> None:
        self.time = time.perf_counter()

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, end: Event) -> float:
        return 1000 * (end.time - self.time)
