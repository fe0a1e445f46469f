"""Dispatches between a CUDA kernel and its PyTorch fallback. A kernel must first pass a parity test per device."""

import contextlib
import functools
import os
import re
from typing import Any, Callable, ContextManager, Dict, Iterable, Iterator, List, Optional, Tuple, TypeVar, cast

import torch
from torch import Tensor

from ..common.errors import AddonsError
from ..common.log import logger
from ..kernels.driver import DriverError

BACKEND_VARIABLE = "GS_ADDONS_BACKEND"
_is_cpu_autocast_enabled = (
    functools.partial(torch.is_autocast_enabled, "cpu") if torch.__version__ >= "2.4" else torch.is_autocast_cpu_enabled
)

Implementation = Callable[..., Any]
Fallback = TypeVar("Fallback", bound=Implementation)
Sampler = Callable[..., Tensor]  # returns uniform random numbers of a shape; both implementations get the same ones
# Calls an implementation on small inputs, and yields each result with its relative tolerance.
ParityTest = Callable[[Implementation, Sampler], Iterable[Tuple[Tensor, float]]]


class Operation:
    """A CUDA kernel with its PyTorch fallback."""

    def __init__(self, fallback: Implementation, kernel: Implementation, parity_test: ParityTest) -> None:
        self.name, self._fallback, self._kernel, self._parity_test = fallback.__name__, fallback, kernel, parity_test
        self.kernel_errors: Dict[torch.device, Optional[str]] = {}

    def __call__(self, tensor: Tensor, *args: Any) -> Any:
        if self.uses_kernel(tensor):
            return self._kernel(tensor, *args)
        with force_full_precision(tensor.device):
            return self._fallback(tensor, *args)

    def uses_kernel(self, tensor: Tensor) -> bool:
        """Whether a call whose first argument is `tensor` runs the CUDA kernel."""
        device, requested = tensor.device, get_requested_backend()
        if requested == "torch" or tensor.dtype != torch.float32 or not has_driver(device):
            return False
        error_message = self.get_kernel_error(device)
        if error_message is not None and requested == "cuda":
            raise AddonsError(f"{BACKEND_VARIABLE} is cuda, but {error_message}")
        return error_message is None

    def get_kernel_error(self, device: torch.device) -> Optional[str]:
        """Return why the kernel is unusable on `device`, or None. The first call per device synchronizes."""
        if device not in self.kernel_errors:
            error_message = self._run_parity_test(device)
            is_logged = any(operation.kernel_errors.get(device) == error_message for operation in OPERATIONS)
            if error_message is not None and not is_logged and get_requested_backend() != "cuda":
                logger.warning("on %s, %s; using the slower PyTorch fallback", device, error_message)
            self.kernel_errors[device] = error_message
        return self.kernel_errors[device]

    def _run_parity_test(self, device: torch.device) -> Optional[str]:
        try:
            actual = self._collect_results(self._kernel, device)
            expected = self._collect_results(self._fallback, device)
        except DriverError as error:
            return str(error)
        for (value, tolerance), (reference, _) in zip(actual, expected):
            difference = float((value - reference).norm() / reference.norm())
            if not difference <= tolerance:
                return f"the kernel of {self.name} differs from its PyTorch fallback by {difference:.2%}"
        return None

    def _collect_results(self, implementation: Implementation, device: torch.device) -> List[Tuple[Tensor, float]]:
        generator = torch.Generator().manual_seed(0)  # the global RNG determines the trainer's view order

        def sample_uniform(*shape: int) -> Tensor:
            return torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu").to(device)

        with torch.no_grad(), force_full_precision(device), _allow_nondeterminism():
            return list(self._parity_test(implementation, sample_uniform))


OPERATIONS: List[Operation] = []


def register_kernel(kernel: Implementation, parity_test: ParityTest) -> Callable[[Fallback], Fallback]:
    """Decorate a fallback. `kernel` takes the same positional arguments, the first of which is a tensor."""

    def decorate_fallback(fallback: Fallback) -> Fallback:
        OPERATIONS.append(Operation(fallback, kernel, parity_test))
        return cast(Fallback, functools.update_wrapper(OPERATIONS[-1], fallback))

    return decorate_fallback


def get_requested_backend() -> str:
    name = os.environ.get(BACKEND_VARIABLE) or "auto"
    if name not in ("auto", "cuda", "torch"):
        raise AddonsError(f"{BACKEND_VARIABLE} must be auto, cuda or torch, not {name!r}")
    return name


def has_driver(device: torch.device) -> bool:
    # ROCm devices also have the type "cuda".
    return device.type == "cuda" and torch.version.hip is None


_MEMORY_ERROR_PATTERN = re.compile(r"(?i)(out of|allocate|insufficient) memory|bad_alloc|can't start new thread")


def is_out_of_memory(error: BaseException) -> bool:
    # torch 1.12 has no OutOfMemoryError, and the CPU allocator never raises one.
    return isinstance(error, MemoryError) or bool(_MEMORY_ERROR_PATTERN.search(str(error)))


def disable_autocast(device: torch.device) -> ContextManager:
    """`torch.autocast` raises for a device type that it does not support, and is slow to enter."""
    if device.type in ("cpu", "cuda") and not (torch.is_autocast_enabled() or _is_cpu_autocast_enabled()):
        return contextlib.nullcontext()
    is_available = getattr(getattr(torch, "amp", None), "is_autocast_available", ("cpu", "cuda").__contains__)
    return torch.autocast(device.type, enabled=False) if is_available(device.type) else contextlib.nullcontext()


def convert_to_float64(tensor: Tensor) -> Tensor:
    """Apple's MPS has no float64, so its tensors move to the CPU."""
    return (tensor.cpu() if tensor.device.type == "mps" else tensor).double()


@contextlib.contextmanager
def force_full_precision(device: torch.device) -> Iterator[None]:
    """Temporarily disable autocast and TF32, which the trainer may have enabled."""
    matmul = torch.backends.cuda.matmul
    setting, value = ("fp32_precision", "ieee") if hasattr(torch.backends, "fp32_precision") else ("allow_tf32", False)
    previous = getattr(matmul, setting)
    setattr(matmul, setting, value)
    try:
        with disable_autocast(device):
            yield
    finally:
        setattr(matmul, setting, previous)


@contextlib.contextmanager
def _allow_nondeterminism() -> Iterator[None]:
    """Temporarily allow nondeterministic algorithms; otherwise torch may reject the fallbacks' matrix products."""
    strict = torch.are_deterministic_algorithms_enabled() and not torch.is_deterministic_algorithms_warn_only_enabled()
    if strict:
        torch.use_deterministic_algorithms(False)
    try:
        yield
    finally:
        if strict:
            torch.use_deterministic_algorithms(True)


def cast_to_working_dtype(tensor: Tensor, reference: Tensor) -> Tensor:
    """Return `tensor` as contiguous float32, or as float64 if `reference` is float64."""
    dtype = torch.float64 if reference.dtype == torch.float64 else torch.float32
    return (tensor if tensor.dtype == dtype else tensor.to(dtype)).contiguous()


def forbid_double_backward(backward: Implementation) -> Implementation:
    """Like torch's `once_differentiable`, but skips its overhead (about one kernel launch) if grad mode is off."""
    guarded = torch.autograd.function.once_differentiable(backward)
    return lambda ctx, *gradients: (guarded if torch.is_grad_enabled() else backward)(ctx, *gradients)
