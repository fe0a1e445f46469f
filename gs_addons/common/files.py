"""File system helpers. Writes are atomic, so a killed process leaves the previous file intact."""

import contextlib
import os
import shutil
from pathlib import Path
from typing import BinaryIO, Iterator


@contextlib.contextmanager
def replace_path_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path. On success it replaces `path` and inherits its permissions."""
    path = path.resolve()
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield temporary_path
        with open(temporary_path, "r+b") as file:
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, temporary_path)
        os.replace(temporary_path, path)
    except OSError as error:  # report `path`; the original error names no file or the temporary one
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        if temporary_path.exists():
            temporary_path.unlink()


@contextlib.contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    with replace_path_atomically(path) as temporary_path, open(temporary_path, "wb") as file:
        yield file


def write_bytes(path: Path, contents: bytes) -> None:
    with open_atomic(path) as file:
        file.write(contents)
