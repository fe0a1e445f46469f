"""Runs the step of a trainer's plain Adam optimizer on the fused kernel."""

import contextlib
import os
import sys
from typing import Any, Dict, Iterator, Optional, cast

import torch
from torch import Tensor
from torch.optim import Adam, Optimizer

from ..kernels.adam import launch_adam_step
from ..kernels.launcher import MAX_ELEMENTS, Launcher
from ..ops.adam import apply_adam_step
from ..ops.backend import Operation

_UNSUPPORTED_OPTIONS = "amsgrad", "weight_decay", "maximize", "capturable", "differentiable", "fused"
_TORCH_DIRECTORY = os.path.dirname(torch.__file__) + os.sep


@contextlib.contextmanager
def fuse_adam_step(optimizer: Optimizer, row_mask: Optional[Tensor] = None) -> Iterator[bool]:
    """Step each supported parameter, and hide its gradient from the optimizer's own step inside this context.

    That step still initializes new state, updates the other parameters and notifies learning rate schedulers.
    `row_mask` [N] selects the rows to step in each parameter with N rows. Yields whether any parameter was stepped.
    """
    hidden, launchers = [], {}  # by device; None where the kernel is unusable
    try:
        for group in optimizer.param_groups if _is_plain_adam(optimizer) else ():
            for parameter in () if any(map(group.get, _UNSUPPORTED_OPTIONS)) else group["params"]:
                state, gradient, device = optimizer.state.get(parameter), parameter.grad, parameter.device
                if not (state and gradient is not None and _supports_parameter(parameter, gradient, state)):
                    continue
                if device not in launchers:
                    launchers[device] = cast(Operation, apply_adam_step).uses_kernel(parameter) and Launcher(device)
                if launchers[device]:
                    mask = row_mask if row_mask is not None and row_mask.shape == parameter.shape[:1] else None
                    tensors = parameter, gradient, state["exp_avg"], state["exp_avg_sq"]
                    settings = float(state["step"]) + 1, group["lr"], group["betas"], group["eps"]
                    launch_adam_step(cast(Launcher, launchers[device]), *tensors, *settings, mask)
                    state["step"] += 1
                    hidden.append((parameter, gradient))
                    parameter.grad = None
        yield bool(hidden)
    finally:
        for parameter, gradient in hidden:
            parameter.grad = gradient


def _is_plain_adam(optimizer: Optimizer) -> bool:
    """False for a subclass with its own `step`, and where a pre-hook or a wrapper may still change the gradients."""
    instance_step = getattr(optimizer.step, "gs_addons_original", optimizer.step)
    code = getattr(getattr(instance_step, "__func__", instance_step), "__code__", None)
    if not getattr(code, "co_filename", "").startswith(_TORCH_DIRECTORY):  # torch's schedulers only count the calls
        return False
    step = type(optimizer).step  # torch's wrappers keep the wrapped function's names
    is_stock = (step.__module__, step.__qualname__) == (Adam.__module__, "Adam.step")
    global_hooks = getattr(sys.modules[Optimizer.__module__], "_global_optimizer_pre_hooks", None)
    return is_stock and not (global_hooks or getattr(optimizer, "_optimizer_step_pre_hooks", None))


def _supports_parameter(parameter: Tensor, gradient: Tensor, state: Dict[str, Any]) -> bool:
    """The launch validates nothing, so this must."""
    layout = torch.float32, parameter.shape, parameter.device
    tensors = parameter, gradient, state["exp_avg"], state["exp_avg_sq"]
    return (
        not gradient.is_sparse
        and 0 < parameter.numel() <= MAX_ELEMENTS
        and not getattr(state["step"], "is_cuda", False)  # reading it would synchronize
        and all((tensor.dtype, tensor.shape, tensor.device) == layout and tensor.is_contiguous() for tensor in tensors)
    )
