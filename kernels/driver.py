"""ctypes bindings to the CUDA driver API, which JIT-compiles PTX for the installed GPU and launches kernels."""

import ctypes
import struct
import sys
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from typing import Any, Tuple

LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"

_ARGUMENT_TYPES = {
    "cuInit": [c_uint],
    "cuGetErrorString": [c_int, c_void_p],
    "cuDeviceGet": [c_void_p, c_int],
    "cuDevicePrimaryCtxRetain": [c_void_p, c_int],
    "cuCtxPushCurrent_v2": [c_void_p],
    "cuCtxPopCurrent_v2": [c_void_p],
    "cuModuleLoadData": [c_void_p, c_char_p],
    "cuModuleGetFunction": [c_void_p, c_void_p, c_char_p],
    "cuLaunchKernel": [c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p],
}
_END, _BUFFER_POINTER, _BUFFER_SIZE = range(3)  # CU_LAUNCH_PARAM_*
_EXTRA = struct.Struct("5P")


class DriverError(RuntimeError):
    """The CUDA driver could not be loaded, or a driver call failed."""


class Context:
    """A device's primary context, which torch also uses.

    It is pushed for each call, because an autograd thread may have no current context, or that of another GPU.
    """

    def __init__(self, ordinal: int) -> None:
        try:
            library = ctypes.CDLL(LIBRARY)
            self._functions = {name: getattr(library, name) for name in _ARGUMENT_TYPES}
        except (OSError, AttributeError) as error:
            raise DriverError(f"cannot load the NVIDIA driver: {error}") from error
        for name, function in self._functions.items():
            function.argtypes = _ARGUMENT_TYPES[name]
        device, self._handle = c_int(), c_void_p()
        self._call_driver("cuInit", 0)
        self._call_driver("cuDeviceGet", byref(device), ordinal)
        self._call_driver("cuDevicePrimaryCtxRetain", byref(self._handle), device)

    def load_module(self, ptx: bytes) -> c_void_p:
        module = c_void_p()
        self._call_in_context("cuModuleLoadData", byref(module), ptx)
        return module

    def get_function(self, module: c_void_p, name: str) -> c_void_p:
        function = c_void_p()
        self._call_in_context("cuModuleGetFunction", byref(function), module, name.encode())
        return function

    def launch_kernel(self, function: c_void_p, grid: Tuple[int, int], block: int, stream: int, args: bytes) -> None:
        """Enqueue the kernel asynchronously. The driver copies `args` before this returns."""
        buffer, size = (ctypes.c_char * len(args)).from_buffer_copy(args), c_size_t(len(args))
        extra = _EXTRA.pack(_BUFFER_POINTER, ctypes.addressof(buffer), _BUFFER_SIZE, ctypes.addressof(size), _END)
        self._call_in_context("cuLaunchKernel", function, *grid, 1, block, 1, 1, 0, stream, None, extra)

    def _call_in_context(self, name: str, *arguments: Any) -> None:
        self._call_driver("cuCtxPushCurrent_v2", self._handle)
        try:
            self._call_driver(name, *arguments)
        finally:
            self._functions["cuCtxPopCurrent_v2"](byref(c_void_p()))

    def _call_driver(self, name: str, *arguments: Any) -> None:
        status = self._functions[name](*arguments)
        if status:
            message = c_char_p()
            self._functions["cuGetErrorString"](status, byref(message))
            raise DriverError(f"{name} failed: {(message.value or b'unknown error').decode()} ({status})")
