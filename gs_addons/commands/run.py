"""`gs-addons run`."""

import ast
import atexit
import contextlib
import functools
import importlib
import itertools
import json
import os
import sys
import types
from argparse import REMAINDER, SUPPRESS, ArgumentParser, Namespace
from pathlib import Path
from typing import Any, Callable, List, Optional

import torch

from ..common.errors import AddonsError, require, require_number
from ..common.log import logger
from ..common.seeding import offset_seeds
from ..common.supervision import terminate_after
from ..engine.run_record import DEGRADED_EXIT_STATUS, finished_statuses
from ..evaluation.frame_rate import record_times
from ..extensions import supply_extensions
from ..patched import FLAGS
from ..patching.anchors import BACKWARD_CALL
from ..patching.patch import MARKER, apply_patch, format_manual_instructions
from ..patching.recognition import detect_rasterizer, detect_trainer
from ..patching.syntax import AnchorError, Source, find_nodes


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--cpu", action="store_true", help="emulate CUDA and the trainer's extensions")
    parser.add_argument("--seed", type=int, help="add this number to every random seed that the script sets")
    # For `compare`, which holds the other end of stdin.
    parser.add_argument("--supervised", action="store_true", help=SUPPRESS)
    parser.add_argument("--render-times", type=Path, help=SUPPRESS)
    parser.add_argument("script", type=Path, help="such as train.py or render.py")
    parser.add_argument("arguments", nargs=REMAINDER, help="arguments for the script, including --addons")


def run(arguments: Namespace) -> Callable[[], int]:
    """Returns a function that runs the script, so that the CLI does not catch its exceptions."""
    script = arguments.script
    if arguments.supervised:
        terminate_after(functools.partial(os.read, os.dup(0), 1))
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    require(script.is_file(), f"script {script} does not exist; pass the path of the trainer's train.py")
    contents = _patch_in_memory(script, arguments.arguments, arguments.cpu)
    if arguments.cpu:
        emulation = importlib.import_module("gs_addons.cuda_emulation.install")  # needs the `cpu` extra
        emulation.install_emulation(detect_rasterizer(script, arguments.arguments), script)
    if arguments.seed is not None:
        require_number("--seed", arguments.seed, 0, 2**32 - 1, integer=True)
        offset_seeds(arguments.seed)
    return lambda: _run_as_main(script, contents, arguments.arguments, arguments.render_times)


def _patch_in_memory(script: Path, arguments: List[str], on_cpu: bool) -> bytes:
    contents = script.read_bytes()
    source, profile = Source(contents, str(script)), detect_trainer(script)
    has_addon_flags = any(argument.split("=")[0][2:].replace("-", "_") in FLAGS for argument in arguments)
    if profile.integration_type == "plug-in":
        return contents
    try:
        patched_contents = apply_patch(source, profile)
    except AnchorError as error:
        if has_addon_flags:
            raise AddonsError(f"{error}.\n{format_manual_instructions(profile)}") from error
        if find_nodes(source.module, BACKWARD_CALL):
            logger.warning("%s, so the script runs without hooks", error)
        return contents
    # Count GPUs only if needed: it can initialize CUDA before the script sets CUDA_VISIBLE_DEVICES.
    patched_in_memory = has_addon_flags and profile.integration_type == "strategy" and patched_contents != contents
    require(
        not patched_in_memory or on_cpu or torch.cuda.device_count() <= 1,
        f"with multiple GPUs, workers load {script.name} from disk; run gs-addons patch on it first",
    )
    return patched_contents


def _parse_with_original_lines(script: Path, contents: bytes) -> ast.Module:
    """Parse `contents` with the line numbers of the unpatched file, which tracebacks display."""
    tree = ast.parse(contents, str(script))
    if contents != script.read_bytes():
        line_numbers = [0, *itertools.accumulate(not line.endswith(MARKER.encode()) for line in contents.splitlines())]
        for node, field in itertools.product(ast.walk(tree), ("lineno", "end_lineno")):
            if getattr(node, field, None):
                setattr(node, field, max(1, line_numbers[getattr(node, field)]))
    return tree


def _record_render_times(path: Path) -> None:
    seconds: List[float] = []
    with contextlib.suppress(ImportError, AttributeError):  # the frame rate is then unknown
        module: Any = importlib.import_module("gaussian_renderer")
        module.render = record_times(module.render, seconds)
    atexit.register(lambda: path.write_text(json.dumps(seconds)))


def _run_as_main(script: Path, contents: bytes, arguments: List[str], times_path: Optional[Path] = None) -> int:
    name = str(script.absolute())
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    module.__file__ = name
    sys.argv = [str(script), *arguments]
    sys.path.insert(0, str(script.resolve().parent))
    finished_statuses.clear()
    supply_extensions(script)
    if times_path:
        _record_render_times(times_path)
    try:
        exec(compile(_parse_with_original_lines(script, contents), name, "exec", dont_inherit=True), vars(module))
    except SystemExit as script_exit:
        if script_exit.code and (script_exit.code != DEGRADED_EXIT_STATUS or "degraded" not in finished_statuses):
            raise
    return DEGRADED_EXIT_STATUS if "degraded" in finished_statuses else 0
