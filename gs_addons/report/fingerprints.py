"""Hashes the inputs of a run, so that a finished run is reused only while they are unchanged."""

import functools
import hashlib
import re
from pathlib import Path
from typing import Iterable, Set

from .. import kernels, patches
from ..hooks.presets import hash_user_hook_sources
from .variants import Variant

_IMPORT_PATTERN = re.compile(rb"^[ \t]*(?:from[ \t]+(\w+)|import[ \t]+([\w., \t]+))", re.MULTILINE)
_SCENE_PATTERNS = "images*", "sparse", "train", "test", "depth*", "mask*", "*.json"
# In a checkout, kernels/ and patches/ are outside the package directory.
LIBRARY_DIRECTORIES = [Path(__file__).parents[1], Path(kernels.__file__).parent, Path(patches.__file__).parent]
_SOURCE_SUFFIXES = ".py", ".cu", ".cuh", ".ptx"
_MAX_NAME_LENGTH = 60


def compute_fingerprint(*inputs: object) -> str:
    """Identifies a run by the `repr` of `inputs` and by the source of gs_addons."""
    return hashlib.sha256(repr((_hash_library(), inputs)).encode()).hexdigest()[:10]


def get_run_directory(output_directory: Path, scene_name: str, variant: Variant, seed: int, inputs: object) -> Path:
    """Any change selects a new directory, which preserves the earlier runs. Renaming a row is no change."""
    counts = [f"{name}={count}" for name, count in variant.counts.items() if count is not None]
    specification = " ".join([variant.addons, *variant.addons_set, *counts])
    fingerprint = compute_fingerprint(specification, hash_user_hook_sources(variant.addons), inputs)
    name = re.sub(r"[^\w+.]", "-", specification, flags=re.ASCII)[:_MAX_NAME_LENGTH]
    return output_directory / "scenes" / scene_name / name / f"seed_{seed}-{fingerprint}"


@functools.lru_cache(None)
def _hash_library() -> object:
    sources = {root: [p for p in root.rglob("*") if p.suffix in _SOURCE_SUFFIXES] for root in LIBRARY_DIRECTORIES}
    return [hash_files(root, paths) for root, paths in sources.items()]


def hash_files(root: Path, paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in sorted(paths):
        digest.update(path.relative_to(root).as_posix().encode(errors="surrogateescape") + path.read_bytes())
    return digest.hexdigest()


def hash_scene(directory: Path) -> str:
    """Excludes PLY files, which trainers write into the scene."""
    entries = [entry for pattern in _SCENE_PATTERNS for entry in directory.glob(pattern)]
    paths = [*entries, *(path for entry in entries for path in entry.rglob("[!.]*"))]
    return hash_files(directory, (path for path in paths if path.is_file() and path.suffix != ".ply"))


def hash_trainer(scripts: Iterable[Path], directory: Path) -> str:
    """Hash `scripts` and the modules and packages in `directory` that they import, directly or indirectly."""
    sources: Set[Path] = set()
    pending = list(scripts)
    while pending:
        path = pending.pop()
        if path.is_file() and path not in sources:
            sources.add(path)
            statements = b" ".join(map(b"".join, _IMPORT_PATTERN.findall(path.read_bytes())))
            for name in set(re.findall(r"\w+", statements.decode())):
                pending += [directory / f"{name}.py", *(directory / name).rglob("*.py")]
    return hash_files(directory, sources)
