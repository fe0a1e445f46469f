"""An emulated NVIDIA driver that runs the kernel sources on the CPU. Requires g++ and the `kernels` extra."""

import ctypes
import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from gs_addons.kernels import build, driver, launcher

from gs_addons.ops import backend

SOURCE_DIRECTORY = Path(__file__).parent
THREAD_ORDERS = "forward", "backward", "shuffled"
SANITIZER_FLAGS = (
    "-O1",
    "-g1",
    "-fsanitize=address,bounds-strict",
    "-fno-sanitize-recover=all",
    "-fsanitize-sections=shared_memory",
)


class DriverControls(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int) for name in ("order", "runs_kernels", "load_status", "launches", "device")),
        ("stream", ctypes.c_void_p),
    )


def find_wheel_directory(name):
    """Return the installation directory of the wheel `nvidia.<name>`, or skip the test if it is not installed."""
    spec = importlib.util.find_spec("nvidia") and importlib.util.find_spec(f"nvidia.{name}")
    if not spec:
        pytest.skip("the `kernels` extra is not installed")
    return Path(next(iter(spec.submodule_search_locations)))


def is_sanitized():
    return hasattr(ctypes.CDLL(None), "__asan_init")


def make_sanitizer_environment():
    """Return environment variables that preload AddressSanitizer, so that it instruments every tensor allocation."""
    paths = (
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True)
        for name in ("libasan.so", "libstdc++.so")
    )
    return {
        **os.environ,
        "LD_PRELOAD": " ".join(map(str.strip, paths)),
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1",
    }


def build_driver(replacements=(), sanitized=None):
    """Return the shared library's path. `replacements` are (old, new) text pairs that inject a bug into a kernel."""
    if not shutil.which("g++"):
        pytest.skip("g++ is not installed")
    sources = [path.read_text("utf-8") for path in build.SOURCES]
    for old, new in replacements:
        assert sum(source.count(old) for source in sources) == 1
        sources = [source.replace(old, new) for source in sources]
    units = [(SOURCE_DIRECTORY / name).read_text("utf-8") for name in ("blocks.cpp", "driver.cpp")]
    for path, source in zip(build.SOURCES, sources):
        kernel_names = re.findall(r"\.entry (\w+)", (launcher.PTX_DIRECTORY / f"{path.stem}.ptx").read_text())
        registrations = "".join(
            f'static bool has_{name} = add_kernel("{name}", make_binder({name}));\n' for name in kernel_names
        )
        units.append(f'#include "device.h"\n#line 1 "{path.name}"\n{source}{registrations}')
    include_directories = SOURCE_DIRECTORY, build.SOURCES[0].parent, find_wheel_directory("cuda_runtime") / "include"
    build_flags = SANITIZER_FLAGS if (is_sanitized() if sanitized is None else sanitized) else ["-O2"]
    flags = [
        "-std=c++17",
        "-fPIC",
        *build_flags,
        *build.build_macro_flags(),
        *(f"-I{directory}" for directory in include_directories),
    ]
    header_paths = SOURCE_DIRECTORY / "device.h", *sorted(include_directories[1].glob("*.cuh"))
    headers = "".join(path.read_text("utf-8") for path in header_paths)
    objects = [_compile_cached(["-c", "-x", "c++", "-", *flags], unit, headers) for unit in units]
    return _compile_cached(["-shared", "-Wl,-Bsymbolic", *build_flags, *objects])


def _compile_cached(arguments, source="", headers=""):
    """Run g++ and return the output path, cached across processes under a hash of the inputs."""
    directory = Path(tempfile.gettempdir()) / f"gs-addons-driver-{os.getuid()}"
    output = directory / hashlib.sha256(repr((arguments, source, headers)).encode()).hexdigest()[:24]
    if not output.exists():
        directory.mkdir(mode=0o700, exist_ok=True)
        temp_path = output.with_suffix(f".{os.getpid()}")
        subprocess.run(["g++", *arguments, "-o", temp_path], input=source.encode(), check=True)
        temp_path.replace(output)
    return str(output)


def use_driver(monkeypatch, library=None, for_cpu_tensors=True):
    """Point the launcher at the emulated driver, clear its module and parity caches, and return `DriverControls`."""
    library = library or build_driver()
    monkeypatch.setattr(driver, "LIBRARY", library)
    monkeypatch.setattr(launcher, "LOADED_KERNELS", {})
    for operation in backend.OPERATIONS:
        monkeypatch.setattr(operation, "kernel_errors", {})
    if for_cpu_tensors:
        monkeypatch.setattr(backend, "has_driver", lambda device: True)
        monkeypatch.setattr(launcher, "get_ordinal_and_stream", lambda device: (0, 0))
    controls = DriverControls.in_dll(ctypes.CDLL(library), "controls")
    controls.order, controls.runs_kernels, controls.load_status, controls.launches = 0, True, 0, 0
    return controls
