"""Supplies the compiled extensions that a trainer imports and that are not installed.

Patched scripts call `supply_extensions`, so its name and signature are a stored format.
"""

import functools
import importlib.machinery
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any, Dict, Mapping, Union

from torch import Tensor

from .common.log import logger
from .kernels.constants import WINDOW_RADIUS
from .ops.neighbors import compute_neighbor_distances
from .ops.photometric import photometric_error
from .patching.call_sites import analyze_rasterizer_usage
from .patching.recognition import detect_trainer
from .rasterizer.variants import MODULE_NAME, VARIANTS, build_module_members, compute_relocation

_KNN_MODULE, _SSIM_MODULE = "simple_knn._C", "fused_ssim"


def supply_extensions(script: Union[str, Path]) -> None:
    """Call before the trainer's own imports. A fork whose rasterizer has another interface must still build it."""
    missing = [name for name in (MODULE_NAME, _KNN_MODULE, _SSIM_MODULE) if not _is_installed(name)]
    if not missing:
        return
    script = Path(script)
    usage, profile = analyze_rasterizer_usage(script), detect_trainer(script)
    variant = VARIANTS.get(profile.sparse_adam_rasterizer or profile.rasterizer)  # the first needs no SH concatenation
    names = {name for name, _ in usage.imports} - {MODULE_NAME}
    members = {}
    if MODULE_NAME in missing and usage.modules and variant is not None and usage.matches_variant(variant):
        members = build_module_members(variant)
        # Beside the trainer's own rasterizer, an optional fused_ssim would change the result of `--addons none`.
        names |= {MODULE_NAME, *[_SSIM_MODULE] * (_SSIM_MODULE.encode() in script.read_bytes())}
    supplied = [name for name in missing if name in names]
    modules = build_modules({MODULE_NAME: members})
    sys.modules.update({name: modules[name] for name in modules if any(s.startswith(name) for s in supplied)})
    if supplied:
        packages = ", ".join(name.partition(".")[0] for name in supplied)
        logger.info("not installed, so gs_addons supplies them as for %s: %s", profile.name, packages)


def build_modules(rasterizers: Mapping[str, Mapping[str, Any]]) -> Dict[str, ModuleType]:
    """Return simple_knn, fused_ssim and the modules with the members in `rasterizers`, by name."""
    knn = create_module(_KNN_MODULE, distCUDA2=functools.partial(compute_neighbor_distances, power=2))
    modules = [knn, create_module("simple_knn", _C=knn), create_module(_SSIM_MODULE, fused_ssim=fused_ssim)]
    for name, members in rasterizers.items():
        modules.append(create_module(name, **members, compute_relocation=compute_relocation))
    return {module.__name__: module for module in modules}


def create_module(name: str, **members: Any) -> ModuleType:
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None))
    vars(module).update(members)
    return module


def fused_ssim(images: Tensor, targets: Tensor, padding: str = "same", train: bool = True) -> Tensor:
    shape = (-1, *images.shape[-2:])
    error = photometric_error(images.reshape(shape), targets.reshape(shape), dssim_weight=1.0)
    region = slice(WINDOW_RADIUS, -WINDOW_RADIUS)
    return 1 - (error[region, region] if padding == "valid" else error).mean()


def _is_installed(name: str) -> bool:
    try:
        return name in sys.modules or importlib.util.find_spec(name) is not None
    except ModuleNotFoundError:  # the parent package
        return False
