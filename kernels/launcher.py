"""Launches kernels from the packaged PTX on torch tensors."""

import re
import struct
from ctypes import c_void_p
from pathlib import Path
from typing import Any, Dict, NamedTuple, Sequence, Tuple, Union

import torch
from torch import Tensor

from ..common.errors import AddonsError
from .driver import Context

PTX_DIRECTORY = Path(__file__).with_name("ptx")
MAX_ELEMENTS = 2**31 - 2**16  # kernels use 32-bit indices, up to one tile past the end
MAX_GRID_Y = 65_535  # CUDA's limit on gridDim.y

_STRUCT_FORMATS = {"u64": "Q", "u32": "i", "f32": "f"}
Argument = Union[Tensor, float, None]


class _Kernel(NamedTuple):
    context: Context
    function: c_void_p
    block_size: int
    layout: struct.Struct


LOADED_KERNELS: Dict[Tuple[str, int], Dict[str, _Kernel]] = {}  # keyed by (source, device ordinal), then by kernel name


class Launcher:
    """Enqueues kernels on the stream that is current on `device` at its construction. It validates no tensor.

    Tensors are passed as pointers and None as a null pointer. Scalar types and the block size are read from the PTX.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._ordinal, self._stream = get_ordinal_and_stream(device)

    def launch_blocks(self, source: str, name: str, grid: Tuple[int, int], *arguments: Argument) -> None:
        """Launch the kernel `name` of `source`.cu."""
        self._launch(self._get_kernel(source, name), grid, arguments)

    def launch_rows(self, source: str, name: str, row_count: int, *arguments: Argument) -> None:
        """Launch a thread for each row, and at least one block."""
        kernel = self._get_kernel(source, name)
        self._launch(kernel, (count_blocks(row_count, kernel.block_size) or 1, 1), arguments)

    def _get_kernel(self, source: str, name: str) -> _Kernel:
        if (source, self._ordinal) not in LOADED_KERNELS:
            LOADED_KERNELS[source, self._ordinal] = _load_kernels(source, self._ordinal)
        return LOADED_KERNELS[source, self._ordinal][name]

    def _launch(self, kernel: _Kernel, grid: Tuple[int, int], arguments: Sequence[Any]) -> None:
        values = [0 if a is None else a if isinstance(a, (int, float)) else a.data_ptr() for a in arguments]
        kernel.context.launch_kernel(
            kernel.function, grid, kernel.block_size, self._stream, kernel.layout.pack(*values)
        )


class CheckingLauncher(Launcher):
    """Requires contiguous float32 or bool tensors on its device, and skips an empty grid."""

    def launch_blocks(self, source: str, name: str, grid: Tuple[int, int], *arguments: Argument) -> None:
        values = [_get_pointer(a, self._device, name) if isinstance(a, Tensor) else a for a in arguments]
        if grid[1] > MAX_GRID_Y:
            raise AddonsError(f"the kernel {name} received too many channels; pass at most {MAX_GRID_Y:,} at a time")
        if grid[0]:
            super().launch_blocks(source, name, grid, *values)


def launch_kernel(source: str, name: str, grid: Tuple[int, int], *arguments: Argument) -> None:
    """Validate the tensors, and launch on the first argument's device."""
    CheckingLauncher(arguments[0].device).launch_blocks(source, name, grid, *arguments)  # type: ignore[union-attr]


def count_blocks(size: int, block_size: int) -> int:
    return -(-size // block_size)


def get_ordinal_and_stream(device: torch.device) -> Tuple[int, int]:
    return device.index, torch.cuda.current_stream(device.index).cuda_stream


def _get_pointer(tensor: Tensor, device: torch.device, name: str) -> int:
    if tensor.numel() > MAX_ELEMENTS:
        raise AddonsError(
            f"the kernel {name} accepts tensors of up to {MAX_ELEMENTS:,} elements, not {list(tensor.shape)}; "
            "split the input, or set GS_ADDONS_BACKEND=torch"
        )
    if tensor.device != device or tensor.dtype not in (torch.float32, torch.bool) or not tensor.is_contiguous():
        raise AddonsError(
            f"the kernel {name} requires contiguous float32 on {device}, "
            f"not {tensor.dtype} with strides {tensor.stride()} on {tensor.device}"
        )
    return tensor.data_ptr()


def _load_kernels(source: str, ordinal: int) -> Dict[str, _Kernel]:
    context, ptx = Context(ordinal), (PTX_DIRECTORY / f"{source}.ptx").read_text("ascii")
    module, kernels = context.load_module(ptx.encode()), {}
    for name, parameters, block_size in re.findall(r"\.entry (\w+)\(([^)]*)\)\s*\.maxntid (\d+)", ptx):
        # struct's native alignment matches the kernel ABI: each parameter is aligned to its size.
        layout = struct.Struct("".join(_STRUCT_FORMATS[kind] for kind in re.findall(r"\.param \.(\w+)", parameters)))
        kernels[name] = _Kernel(context, context.get_function(module, name), int(block_size), layout)
    return kernels
