"""Routes the calls of a trainer's compiled rasterizer to gs_addons', while the two agree and that is faster."""

import functools
import inspect
import math
import sys
import time
from types import ModuleType
from typing import Any, Callable, Dict, List, Optional, Set, Tuple

import torch
from torch import Tensor

from ..common.log import logger
from ..rasterizer.variants import MODULE_NAME, VARIANTS, Variant, mask_first_warps

_TIMED_CHECK_COUNT, _MAX_CHECK_INTERVAL = 3, 500  # after the timed checks, the interval doubles up to this many calls
_OUTPUT_TOLERANCE, _GRADIENT_TOLERANCE = 2e-3, 1e-2  # L1, relative
_MAX_CONFIGURATION_COUNT = 50
_PER_VIEW_SETTINGS = "image_height", "image_width", "tanfovx", "tanfovy"
# Through any other member, a trainer could switch its rasterizer to another phase without changing the arguments.
_KNOWN_MEMBERS = {
    "GaussianRasterizationSettings", "GaussianRasterizer", "SparseGaussianAdam", "_RasterizeGaussians", "NamedTuple",
    "cpu_deep_copy_tuple", "compute_relocation", "rasterize_gaussians", "rasterize_gaussians_backward", "mark_visible",
    "adamUpdate", "fusedssim", "fusedssim_backward", "forward", "markVisible",
}  # fmt: skip

Inputs = Dict[str, Tensor]
Render = Callable[[Inputs], Tuple[Tensor, ...]]


def restore_rasterizer() -> None:
    rasterizer_class: Any = getattr(sys.modules.get(MODULE_NAME), "GaussianRasterizer", None)
    if hasattr(getattr(rasterizer_class, "forward", None), "gs_addons_original"):
        rasterizer_class.forward = rasterizer_class.forward.gs_addons_original


def replace_rasterizer(count_call: Callable[[], None]) -> None:
    """Wrap the rasterizer that the trainer has imported, until `restore_rasterizer`."""
    module = sys.modules.get(MODULE_NAME)
    rasterizer_class: Any = getattr(module, "GaussianRasterizer", None)
    original = getattr(rasterizer_class, "forward", None)
    if original is None or getattr(original, "is_supplied", False):
        return
    fields = getattr(getattr(module, "GaussianRasterizationSettings", None), "_fields", None)
    interface = fields, tuple(inspect.signature(original).parameters)[1:]
    variants = [variant for variant in VARIANTS.values() if (variant.settings, variant.inputs) == interface]
    members = {**vars(module), **getattr(getattr(module, "_C", None), "__dict__", {}), **vars(rasterizer_class)}
    names = {name for name, value in members.items() if not (name.startswith("__") or isinstance(value, ModuleType))}
    if not variants or names - _KNOWN_MEMBERS:
        logger.info("keeping the trainer's rasterizer, because its interface is modified")
        return
    replacement = _Replacement(original, variants, count_call)
    rasterizer_class.forward = functools.wraps(original)(lambda *args, **kwargs: replacement.render(*args, **kwargs))
    rasterizer_class.forward.gs_addons_original = original


class _Replacement:
    """Compares the two rasterizers at first, at growing intervals, and on each new configuration of a call."""

    def __init__(self, original: Callable[..., Any], variants: List[Variant], count_call: Callable[[], None]) -> None:
        """`variants` differ only in their outputs."""
        self._original, self._variants, self._count_call = original, variants, count_call
        self._verified: Set[Any] = set()
        self._check_count = self._call_count = self._next_check = 0
        self._seconds = [math.inf, math.inf]  # the trainer's rasterizer, and gs_addons'

    def render(self, module: Any, *args: Any, **kwargs: Any) -> Any:
        settings, variant = module.raster_settings, self._variants[0]
        inputs = variant.bind_inputs(args, kwargs)
        scalars = (
            value for name, value in zip(variant.settings, settings)
            if not (name in _PER_VIEW_SETTINGS or isinstance(value, Tensor))
        )  # fmt: skip
        configuration = *inputs, *scalars, len(vars(module))
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs.values()):
            self._call_count += 1
            if configuration not in self._verified or self._call_count >= self._next_check:
                self._verify_configuration(configuration, module, inputs)
        if configuration not in self._verified or self._check_count < _TIMED_CHECK_COUNT:
            return self._original(module, *args, **kwargs)
        self._count_call()
        return self._variants[0].render(settings, inputs)

    def _verify_configuration(self, configuration: Any, module: Any, inputs: Inputs) -> None:
        try:
            cause = self._compare_rasterizers(module, inputs)
        except (RuntimeError, TypeError, ValueError) as error:  # such as a lack of memory for the second gradient
            cause = f"the comparison failed ({' '.join(str(error).split())})"
        self._check_count += 1
        interval = 1 if self._check_count < _TIMED_CHECK_COUNT else min(self._call_count, _MAX_CHECK_INTERVAL)
        self._next_check = self._call_count + interval
        self._verified.add(configuration)
        if len(self._verified) > _MAX_CONFIGURATION_COUNT:
            cause = "its settings keep changing"
        if cause is None and self._check_count == _TIMED_CHECK_COUNT:
            speedup = self._seconds[0] / self._seconds[1]
            if speedup > 1:
                logger.info("using gs_addons' rasterizer, which matches the trainer's at %.1f times its speed", speedup)
            else:
                cause = "it is faster"
        if cause is not None:
            logger.info("keeping the trainer's rasterizer, because %s", cause)
            self._verified.clear()
            restore_rasterizer()

    def _compare_rasterizers(self, module: Any, inputs: Inputs) -> Optional[str]:
        """Return the first difference, or None."""
        outputs, expected_gradients = self._run_pass(0, lambda leaves: self._original(module, **leaves), inputs)
        self._variants = [v for v in self._variants if len(v.outputs) == len(outputs)] or self._variants
        variant = self._variants[0]
        actual, gradients = self._run_pass(1, functools.partial(variant.render, module.raster_settings), inputs)
        if len(actual) != len(outputs):
            return f"it has {len(outputs)} outputs"
        for name, value, expected in zip(variant.outputs, actual, outputs):
            if not _is_close(value, expected, _OUTPUT_TOLERANCE):
                return f"its {name} differs"
        for name, expected in expected_gradients.items():
            # The rotation gradient of an isotropic Gaussian is only rounding error, in proportion to this.
            floor = (gradients["scales"] * inputs["scales"]).abs().nansum() if name == "rotations" else 0
            if not _is_close(gradients[name], expected, _GRADIENT_TOLERANCE, 0.01 * floor):
                return f"its gradient of {name} differs"
        return None

    def _run_pass(self, index: int, render: Render, inputs: Inputs) -> Tuple[Tuple[Tensor, ...], Inputs]:
        """Return the outputs, and the inputs' gradients under a fixed random gradient of each float plane."""
        leaves, device = {name: t.detach().requires_grad_() for name, t in inputs.items()}, inputs["means3D"].device
        start_time = _read_clock(device)
        outputs, generator = tuple(render(leaves)), torch.Generator(device).manual_seed(0)
        planes = [output for output in outputs if output.dim() == 3]
        noise = [torch.rand(plane.shape, generator=generator, device=device) - 0.5 for plane in planes]
        if "dc" in self._variants[0].inputs:
            noise = list(map(mask_first_warps, noise))
        # The accelerated rasterizer cannot run its backward pass on an empty view.
        found = torch.autograd.grad(planes, list(leaves.values()), noise, allow_unused=True) if outputs[1].any() else ()
        self._seconds[index] = min(self._seconds[index], _read_clock(device) - start_time)
        gradients = {name: torch.zeros_like(leaves[name]) if g is None else g for name, g in zip(leaves, found)}
        return tuple(output.detach() for output in outputs), gradients


def _read_clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


@torch.no_grad()
def _is_close(actual: Tensor, expected: Tensor, tolerance: float, floor: Any = 0) -> bool:
    """Non-finite Gaussians have no defined result, so NaN is ignored."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    return bool((actual - expected).abs_().float().nansum() <= tolerance * (expected.abs().float().nansum() + floor))
