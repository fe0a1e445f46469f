"""`gs-addons doctor`."""

import importlib
import importlib.util
import platform
import shlex
import tempfile
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Optional

import torch

from .. import __version__
from ..common.errors import AddonsError, require
from ..hooks.presets import PRESETS
from ..ops import backend
from ..patching.patch import apply_patch, is_patched
from ..patching.recognition import detect_trainer, find_training_script
from ..patching.smoke_test import build_script_flags, run_preset
from ..patching.syntax import Source

_PACKAGES = "torch", "numpy", "libcst", "scipy", "numba", "pycolmap", "gsplat", "nerfstudio"
_EXTENSIONS = "diff_gaussian_rasterization", "simple_knn._C"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("trainer", nargs="?", type=Path, help="a trainer's directory, or its training script")
    parser.add_argument("scene", nargs="?", type=Path, help="test each preset on this scene, in a temporary directory")
    parser.add_argument("--demo", action="store_true", help="test each preset on the demo scene")
    parser.add_argument("--flags", default="", help='additional arguments for the script, such as --flags="--budget 5"')


def run(arguments: Namespace) -> int:
    device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
    require(arguments.trainer or not arguments.demo, "--demo needs a trainer to test")
    require(not arguments.scene or arguments.scene.is_dir(), f"the scene directory {arguments.scene} does not exist")
    _print_row("gs_addons", __version__)
    _print_row("python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    for name in (*_PACKAGES, *_EXTENSIONS):
        _print_row(name, _get_version(name))
    _print_row("GPU", torch.cuda.get_device_name(device) if device.type == "cuda" else "none; use `run --cpu`")
    _print_row("kernels", _describe_kernels(device))
    if arguments.trainer is None:
        return 0
    try:
        script, will_test = find_training_script(arguments.trainer), bool(arguments.scene or arguments.demo)
        _print_row("trainer", _describe_trainer(script, will_test))
    except AddonsError as error:
        _print_row("trainer", str(error))
        return 1
    return _test_presets(script, arguments.scene, arguments.flags, device.type == "cpu") if will_test else 0


def _print_row(label: str, value: str) -> None:
    print(f"{label:<29}{value}", flush=True)


def _get_version(name: str) -> str:
    try:
        return getattr(importlib.import_module(name), "__version__", "installed")
    except Exception as error:  # a broken build can raise anything
        is_absent = isinstance(error, ModuleNotFoundError) and name.startswith(str(error.name))
        return "not installed" if is_absent else f"fails to import: {' '.join(str(error).split())}"


def _describe_kernels(device: torch.device) -> str:
    """Runs the parity test that each kernel passes at its first use."""
    if backend.get_requested_backend() == "torch":
        return f"PyTorch fallback, because {backend.BACKEND_VARIABLE} requests it"
    if not backend.has_driver(device):
        return "PyTorch fallback, because the CUDA kernels need an NVIDIA GPU"
    errors = {operation.name: operation.get_kernel_error(device) for operation in backend.OPERATIONS}
    failed_names = [name for name, error in errors.items() if error]
    if not failed_names:
        return f"CUDA on {device}; all {len(errors)} agree with their PyTorch fallbacks"
    causes = "; ".join(dict.fromkeys(filter(None, errors.values())))
    scope = "" if len(failed_names) == len(errors) else f" for {', '.join(failed_names)} and CUDA for the rest"
    return f"PyTorch fallback{scope}, because {causes}"


def _describe_trainer(script: Path, will_test: bool) -> str:
    profile, source = detect_trainer(script), Source(script.read_bytes(), str(script))
    is_testable = profile.integration_type == "loop"
    require(is_testable or not will_test, f"{profile.name} cannot be tested by doctor; use gs-addons run")
    apply_patch(source, profile)
    status = f"{profile.name}, {'patched' if is_patched(source) else 'patchable'}"
    hint = "; add a scene or --demo to test it" * is_testable
    return status if will_test else f"{status}, not tested{hint}"


def _test_presets(script: Path, scene: Optional[Path], extra_flags: str, on_cpu: bool) -> int:
    """Returns the exit status, which is 0 only if every preset works."""
    with tempfile.TemporaryDirectory() as name:
        directory, errors = Path(name), []
        if scene is None:
            importlib.import_module("gs_addons.datasets.demo_files").write_demo(directory / "scene")  # needs Pillow
        flags = build_script_flags(script, (scene or directory / "scene").resolve(), 8 if scene else 1)
        flags += shlex.split(extra_flags)
        for preset in PRESETS:
            errors.append(run_preset(script, flags, preset, directory, on_cpu))
            success = "works, with CPU emulation" if on_cpu else "works"
            _print_row(preset, success if errors[-1] is None else f"does not work: {errors[-1]}")
            if errors[0]:
                _print_row("the presets", "not tested, because the trainer fails without them; see --flags")
                break
    return int(any(errors))
