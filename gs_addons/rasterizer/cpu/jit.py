"""Numba decorators for the rasterizer, and interoperation with torch's tensors and thread count."""

from typing import Any, Callable

import numba
import numpy as np
import torch

Array = Any  # a numpy array inside Numba code
Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

# The fastmath flags omit nnan and ninf, because culling relies on detecting non-finite Gaussians.
_OPTIONS = {"cache": True, "error_model": "numpy", "fastmath": {"contract", "arcp", "nsz"}}
jit_serial: Decorator = numba.njit(**_OPTIONS)
jit_parallel: Decorator = numba.njit(parallel=True, **_OPTIONS)
jit_inline: Decorator = numba.njit(forceinline=True, **_OPTIONS)

# glibc returns freed memory to the OS, and the page faults on reuse cost 10-35% of an iteration. Freeing one block
# raises its dynamic mmap and trim thresholds to match (up to 32 MB), with no need for the non-portable mallopt.
np.empty(31 << 20, np.uint8)


def convert_to_array(tensor: Any) -> np.ndarray:
    return tensor.detach().to(torch.float32).contiguous().numpy()


def sync_thread_count() -> int:
    """Set Numba's thread count to torch's, up to NUMBA_NUM_THREADS, and return it."""
    torch_thread_count = torch.get_num_threads()
    thread_count = min(torch_thread_count, numba.config.NUMBA_NUM_THREADS)
    numba.set_num_threads(thread_count)
    if torch.get_num_threads() != torch_thread_count:  # starting Numba's pool resets the shared OpenMP thread count
        torch.set_num_threads(torch_thread_count)
    return thread_count
