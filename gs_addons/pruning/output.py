"""Reserves the output file and its checkpoint, so that no run overwrites those of another."""

from __future__ import annotations

import contextlib
import itertools
from pathlib import Path
from typing import Iterator, List, NamedTuple, Optional

import torch
from filelock import FileLock, Timeout

from ..common.errors import AddonsError, require
from ..model_io.formats import PLY, detect_format
from ..trainer.session import RunKey, diff_run_keys


class OutputRequest(NamedTuple):
    path: Path
    is_generated: bool  # a number is appended to the name if it is in use
    overwrite: bool = False

    def get_numbered_path(self, number: int) -> Path:
        index = len(self.path.name) - len(detect_format(self.path) or PLY)
        name = f"{self.path.name[:index]}_{number}{self.path.name[index:]}"
        return self.path if number == 1 else self.path.with_name(name)

    def require_available(self) -> None:
        message = f"--output {self.path} exists; choose another path, or add --overwrite"
        require(self.overwrite or not self.path.exists(), message)


def get_checkpoint_path(output: Path) -> Path:
    return output.with_name(f".{output.name}.checkpoint.pt")


@contextlib.contextmanager
def reserve_output(request: OutputRequest, run_key: Optional[RunKey]) -> Iterator[Path]:
    """Yield a locked path. `run_key` is None for a run that has no checkpoint."""
    request.path.parent.mkdir(parents=True, exist_ok=True)
    if not request.is_generated:
        with _try_lock(request.path) as is_locked:
            require(is_locked, f"another run is writing {request.path}; wait for it, or choose another --output")
            request.require_available()
            yield request.path
        return
    resumable = _find_resumable_paths(request, run_key) if run_key else []
    for path in itertools.chain(resumable, map(request.get_numbered_path, itertools.count(1))):
        with _try_lock(path) as is_locked:
            if is_locked and not path.exists() and (path in resumable or not get_checkpoint_path(path).exists()):
                yield path
                return


def _find_resumable_paths(request: OutputRequest, run_key: RunKey) -> List[Path]:
    checkpoints, paths = sorted(request.path.parent.glob(get_checkpoint_path(Path("*")).name)), []
    for checkpoint in checkpoints:
        number = "".join(filter(str.isdecimal, checkpoint.name.rpartition("_")[2]))
        path = request.get_numbered_path(int(number or 1))
        if get_checkpoint_path(path) == checkpoint:
            with contextlib.suppress(Exception):  # an unreadable checkpoint is not this run's
                if not diff_run_keys(torch.load(checkpoint, map_location="cpu", weights_only=True)["run"], run_key):
                    paths.append(path)
    return paths


@contextlib.contextmanager
def _try_lock(output: Path) -> Iterator[bool]:
    """The operating system releases the lock if the process is killed."""
    output = output.resolve()
    lock_path = output.with_name(f".{output.name}.lock")
    lock = FileLock(lock_path)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        yield False
        return
    except OSError as error:
        raise AddonsError(f"cannot write to {output.parent} ({error.strerror}); choose another --output") from error
    try:
        yield True
    finally:
        with contextlib.suppress(OSError):  # on Windows, `release` deletes it
            lock_path.unlink()
        lock.release()
