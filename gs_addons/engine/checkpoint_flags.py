"""Reads a run's command-line flags from a trainer's checkpoint without unpickling it."""

import json
import pickletools
import zipfile
from pathlib import Path
from typing import Any, Dict, List, Mapping, NamedTuple, Optional

from .checkpoint import SCHEDULE_KEY, STATE_KEY

_PREFIX = "gs_addons flags: "


class CheckpointInfo(NamedTuple):
    flags: Optional[Dict[str, Any]] = None  # None without hook state, and empty with hook state but no flags
    planned_count: Optional[int] = None  # the iteration count in the hook state's schedule


def serialize_flags(flags: Mapping[str, Any]) -> str:
    return _PREFIX + json.dumps(flags)


def read_checkpoint_info(checkpoint: Path) -> CheckpointInfo:
    constants = _read_constants(checkpoint)
    state = constants[constants.index(STATE_KEY) :] if STATE_KEY in constants else []
    notes = (constant for constant in constants if isinstance(constant, str) and constant.startswith(_PREFIX))
    return CheckpointInfo(
        next((json.loads(note[len(_PREFIX) :]) for note in notes), {} if state else None),
        state[state.index(SCHEDULE_KEY) + 1] if SCHEDULE_KEY in state else None,
    )


def _read_constants(checkpoint: Path) -> List[Any]:
    """The strings and numbers of the checkpoint's pickle, in order."""
    if not zipfile.is_zipfile(checkpoint):
        return []
    with zipfile.ZipFile(checkpoint) as archive:
        pickles = [archive.read(name) for name in archive.namelist() if name.endswith("/data.pkl")]
    operations = (operation for pickle in pickles for operation in pickletools.genops(pickle))
    return [
        argument
        for opcode, argument, _ in operations
        if argument is not None and opcode.name[-3:] not in ("PUT", "GET")
    ]
