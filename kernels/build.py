"""Compiles the CUDA sources to the packaged PTX: python -m gs_addons.kernels.build

Requires Linux and nvidia-cuda-nvrtc-cu11 from the `dev` extra, but no GPU or CUDA toolkit.
"""

import ctypes
import importlib
import re
from pathlib import Path
from typing import Any, List, Sequence

from . import constants
from .launcher import PTX_DIRECTORY

SOURCES = sorted(Path(__file__).parent.glob("*.cu"))
# Older drivers reject the PTX version that NVRTC emits. The tests run ptxas to verify that this version suffices.
PTX_VERSION = "6.0"


def build_macro_flags() -> List[str]:
    values = {name: value for name, value in vars(constants).items() if name.isupper()}
    return [f"-D{name}=({value!r}{'f' * isinstance(value, float)})" for name, value in values.items()]


def compile_to_ptx(source: Path, options: Sequence[str] = ()) -> str:
    directory = Path(next(iter(importlib.import_module("nvidia.cuda_nvrtc").__path__))) / "lib"
    ctypes.CDLL(str(directory / "libnvrtc-builtins.so.11.7"))  # NVRTC loads it without a path
    nvrtc, program = ctypes.CDLL(str(directory / "libnvrtc.so.11.2")), ctypes.c_void_p()

    def read_string(get_size: Any, get_content: Any) -> str:
        size = ctypes.c_size_t()
        get_size(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        get_content(program, buffer)
        return buffer.value.decode()

    flags = ["--std=c++17", "--gpu-architecture=compute_60", f"-I{source.parent}", *build_macro_flags(), *options]
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.read_bytes(), source.name.encode(), 0, None, None)
    try:
        if nvrtc.nvrtcCompileProgram(program, len(flags), (ctypes.c_char_p * len(flags))(*map(str.encode, flags))):
            raise RuntimeError(read_string(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog))
        ptx = read_string(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
        return re.sub(r"\.version \S+", f".version {PTX_VERSION}", ptx)
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


if __name__ == "__main__":
    for path in SOURCES:
        (PTX_DIRECTORY / f"{path.stem}.ptx").write_bytes(compile_to_ptx(path).encode("ascii"))
