"""Detects which trainer a directory contains."""

import re
from pathlib import Path
from typing import Sequence

from ..common.errors import require
from ..hosts.table import TRAINERS
from ..patches.profile import TrainerProfile

_SCRIPT_PATHS = "train.py", "simple_trainer.py", "examples/simple_trainer.py"
_SOURCE_PATHS = "train.py", "scene/gaussian_model.py", "gaussian_renderer/__init__.py"
# These match a fork that defaults to sparse Adam, or that bundles the rasterizer providing it.
_SPARSE_ADAM_MARKERS = {
    "arguments/__init__.py": rb"optimizer_type\s*=\s*.sparse_adam",
    "submodules/*/diff_gaussian_rasterization/__init__.py": rb"class SparseGaussianAdam",
}


def find_training_script(path: Path) -> Path:
    """`path` is a trainer's directory or its training script."""
    candidates = [path / name for name in _SCRIPT_PATHS]
    script = next((file for file in candidates if file.is_file()), candidates[0]) if path.is_dir() else path
    require(script.is_file(), f"{script} does not exist; pass the trainer's directory or its training script")
    return script


def detect_trainer(script: Path) -> TrainerProfile:
    files = [script, *(script.parent / name for name in _SOURCE_PATHS)]
    code = b"\n".join(re.sub(rb"#[^\r\n]*", b"", file.read_bytes()) for file in files if file.is_file())
    identifiers = {word.decode() for word in re.findall(rb"\w+", code)}
    return next(profile for profile, _ in TRAINERS if identifiers.issuperset(profile.marker_identifiers))


def detect_rasterizer(script: Path, arguments: Sequence[str]) -> str:
    """The rasterizer variant that `script` requires with these command-line arguments."""
    profile = detect_trainer(script)
    uses_sparse_adam = any(argument.endswith("sparse_adam") for argument in arguments) or any(
        re.search(marker, file.read_bytes())
        for pattern, marker in _SPARSE_ADAM_MARKERS.items()
        for file in script.parent.glob(pattern)
    )
    return (uses_sparse_adam and profile.sparse_adam_rasterizer) or profile.rasterizer
