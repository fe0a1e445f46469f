"""The `gs-addons` command."""

import argparse
import importlib
import sys
from typing import Any, Optional, Sequence

import torch

from . import __version__
from .common.errors import AddonsError, RaisingParser, require
from .ops.backend import is_out_of_memory

_ADDON_COMMANDS = {
    "patch": "Insert the gs_addons calls into a trainer's train.py, print them as a diff, or remove them.",
    "run": "Run a trainer's script with the patch applied in memory, without modifying any file.",
    "doctor": "Report versions and the kernels in use, and test each preset on a trainer.",
}
_BUILT_IN_COMMANDS = {
    "train": "Train a scene with the built-in trainer.",
    "compare": "Train variants over scenes and seeds, on your trainer or the built-in one, and write a report.",
    "prune": "Prune a trained model in stages, fine-tune it, and write it in the chosen format.",
}
_TRAIN_MODULES = {"numba", "llvmlite", "numpy", "scipy", "plyfile", "PIL", "matplotlib", "jinja2", "pycolmap"}
_TRAIN_MODULES |= {"filelock", "tomli", "zstandard"}
_MEMORY_ERROR = "out of memory; use a smaller model or --max-side, or a machine with more memory"


def main(argv: Optional[Sequence[str]] = None) -> int:
    try:
        arguments = _parse_arguments(sys.argv[1:] if argv is None else list(argv))
        result = arguments.handler(arguments)
    except AddonsError as error:
        is_memory_error = error.__cause__ is not None and is_out_of_memory(error.__cause__)
        return _report_error(_MEMORY_ERROR if is_memory_error else str(error))
    except ModuleNotFoundError as error:
        if error.name not in _TRAIN_MODULES:
            raise
        return _report_error(f"{error.name} is not installed; in the gs-addons directory, run: pip install '.[train]'")
    except (OSError, MemoryError, RuntimeError) as error:
        if is_out_of_memory(error):
            return _report_error(_MEMORY_ERROR)
        if not isinstance(error, OSError) or error.filename is None:
            raise
        return _report_error(f"cannot use {error.filename}: {error.strerror}")
    except KeyboardInterrupt:
        return 130
    return (result() if callable(result) else result) or 0


def _parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = RaisingParser(prog="gs-addons", description="Better density control for 3D Gaussian Splatting trainers.")
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, description in {**_ADDON_COMMANDS, **_BUILT_IN_COMMANDS}.items():
        subparser = subparsers.add_parser(name, help=description, description=description)
        if argv and argv[0] == name:
            command = _import_command(name)
            subparser.set_defaults(handler=command.run)
            command.add_arguments(subparser)
    return parser.parse_args(argv)


def _import_command(name: str) -> Any:
    """Commands are imported on demand, because some need extras that may not be installed."""
    # The built-in trainer uses fused Adam on the CPU, added in torch 2.4. The hooks do not need it.
    require(
        name not in _BUILT_IN_COMMANDS or (sys.version_info >= (3, 9) and torch.__version__ >= "2.4"),
        "the built-in trainer needs Python 3.9 and torch 2.4 or later; install it in a new environment"
        + ", and pass your trainer's interpreter as --python" * (name == "compare"),
    )
    return importlib.import_module(f"gs_addons.commands.{name}")


def _report_error(message: str) -> int:
    print(f"gs-addons: error: {message}", file=sys.stderr)
    return 2
