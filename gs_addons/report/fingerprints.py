"""Hashes the inputs of an external trainer's run, so that a finished run is reused only while they are unchanged."""

import hashlib
import re
from pathlib import Path
from typing import Iterable, Set

_IMPORT_PATTERN = re.compile(rb"^[ \t]*(?:from[ \t]+(\w+)|import[ \t]+([\w., \t]+))", re.MULTILINE)
_SCENE_PATTERNS = "images*", "sparse", "train", "test", "depth*", "mask*", "*.json"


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
