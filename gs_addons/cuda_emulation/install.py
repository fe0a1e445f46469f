"""Runs a CUDA-only trainer without a GPU. It patches torch for the whole process, so only `run --cpu` uses it."""

from __future__ import annotations

import functools
import importlib.machinery
import importlib.util
import os
import sys
import time
from pathlib import Path
from types import ModuleType
from typing import Any, Callable, Dict, List, Optional, Tuple

import torch
from torch import Tensor

from ..kernels.constants import WINDOW_RADIUS
from ..ops.geometry import divide_gaussians
from ..ops.neighbors import compute_neighbor_distances
from ..ops.photometric import photometric_error
from . import contracts, gsplat
from .call_sites import analyze_rasterizer_usage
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
    modules = {}

    def add_module(name: str, **members: Any) -> ModuleType:
        modules[name] = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None))
        vars(modules[name]).update(members)
        return modules[name]

    base_variant = "GaussianRasterizer" if variant == "gsplat" else variant
    names, members = {"diff_gaussian_rasterization"}, contracts.build_variant_members(base_variant)
    usage = None if script is None or variant == "gsplat" else analyze_rasterizer_usage(script)
    if usage is not None and not contracts.matches_variant(base_variant, usage):
        names, members = names | usage.modules, build_generic_members(usage.image_channels)
        if "dc" not in usage.inputs or variant == "DepthRasterizer":
            del members["SparseGaussianAdam"]  # trainers use it to detect the accelerated rasterizer
    for name in names:
        add_module(name, **members, compute_relocation=lambda o, s, copies, *_: divide_gaussians(o, s, copies))
    knn_extension = add_module("simple_knn._C", distCUDA2=functools.partial(compute_neighbor_distances, power=2))
    add_module("simple_knn", _C=knn_extension)
    add_module("fused_ssim", fused_ssim=fused_ssim)
    if usage is not None:
        for module, name in sorted(usage.imports):
            if not hasattr(modules.get(module) or add_module(module), name):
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


def fused_ssim(images: Tensor, targets: Tensor, padding: str = "same") -> Tensor:
    error = photometric_error(images.flatten(0, 1), targets.flatten(0, 1), dssim_weight=1.0)
    region = slice(WINDOW_RADIUS, -WINDOW_RADIUS) if padding == "valid" else slice(None)
    return 1 - error[region, region].mean()
