"""The run record: one JSON file that describes a run and its outcome."""

import contextlib
import dataclasses
import functools
import json
import math
import platform
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, Dict, List, Optional

import torch

from ..common.files import write_bytes
from ..common.log import logger
from ..common.redaction import redact_arguments, redact_settings
from ..core.hook import get_scalar_attributes
from ..core.training_state import get_hook_name
from .events import DEGRADED_CODES, parse_event
from .hook_dispatcher import HookDispatcher

RECORD_FILENAME, RECORD_FORMAT = "gs_addons_run.json", 1
DEGRADED_EXIT_STATUS = 3
_MIN_CHECKPOINT_WRITE_SECONDS = 10  # a trainer may call `optimizer.state_dict()` in every iteration
finished_statuses: List[str] = []  # of this process's runs, for `gs-addons run`, which has no access to their runners


class RunRecorder:
    def __init__(self, dispatcher: HookDispatcher, seed: int) -> None:
        self._dispatcher, self._state, self._model = dispatcher, dispatcher.state, dispatcher.model
        self.output_directory: Optional[Path] = None
        self.flags: Dict[str, Any] = {}
        self.hook_names = list(map(get_hook_name, dispatcher.hooks))
        self.hook_settings = list(map(get_scalar_attributes, dispatcher.hooks))
        self._seed, self._next_checkpoint_write_time = seed, -math.inf
        self._count_history: List[List[int]] = []
        self._start_time: Optional[float] = None
        self._seconds = 0.0  # before `_start_time`
        self._peak_memory = 0
        self.is_finished = False

    @property
    def status(self) -> str:
        is_degraded = any(event.code in DEGRADED_CODES for event in self._dispatcher.event_log.events)
        return "running" if not self.is_finished else "degraded" if is_degraded else "finished"

    def start_timer(self) -> None:
        if self._start_time is None and not self.is_finished:
            self._start_time = time.perf_counter()
            self.record_count(self._state.iteration - 1, self._model.get_global_count())
            self._write_record()

    def stop_timer(self) -> None:
        self._seconds, self._start_time = self._get_seconds(), None

    def record_count(self, iteration: int, row_count: int) -> None:
        if not self._count_history or self._count_history[-1][1] != row_count:
            self._count_history.append([int(iteration), row_count])

    def record_checkpoint(self) -> None:
        if time.perf_counter() >= self._next_checkpoint_write_time:
            self._write_record()
            self._next_checkpoint_write_time = time.perf_counter() + _MIN_CHECKPOINT_WRITE_SECONDS

    def finish_record(self) -> None:
        self.stop_timer()
        self.is_finished = True
        finished_statuses.append(self.status)
        self._write_record()

    def _get_seconds(self) -> float:
        return self._seconds + (0 if self._start_time is None else time.perf_counter() - self._start_time)

    def build_history(self) -> Dict[str, Any]:
        """The part of the record that a checkpoint carries to the resumed run."""
        return {
            "count_history": self._count_history,
            "peak_memory_bytes": max(self._peak_memory, _measure_peak_memory(self._model.device)),
            "training_seconds": self._get_seconds(),
            "hook_seconds": self._dispatcher.hook_seconds,
            "events": [event._asdict() for event in self._dispatcher.event_log.events],
        }

    def restore_history(self, history: Dict[str, Any]) -> None:
        self._count_history, self._peak_memory = history["count_history"], history["peak_memory_bytes"]
        self._seconds, self._start_time = history["training_seconds"], None
        self._dispatcher.hook_seconds = history["hook_seconds"]
        self._dispatcher.event_log.events[:] = map(parse_event, history["events"])

    def build_record(self) -> Dict[str, Any]:
        state, device, script = self._state, self._model.device, Path(sys.argv[0]).resolve()
        versions = {name: str(sys.modules[name].__version__) for name in ("gs_addons", "torch")}
        hooks = zip(self.hook_names, self.hook_settings)
        return {
            "format": RECORD_FORMAT,
            "status": self.status,
            "versions": {"python": platform.python_version(), **versions},
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
            "trainer": {"script": str(script), "commit": _read_commit(script), "adapter": type(self._model).__name__},
            "command": redact_arguments(sys.argv),
            "flags": redact_settings(self.flags),
            "seed": self._seed,
            "hooks": [{"name": name, "settings": redact_settings(values)} for name, values in hooks],
            "max_gaussians": state.budget,
            "final_gaussians": state.final_count,
            "schedule": dataclasses.asdict(state.schedule),
            "iteration": state.iteration,
            "peak_count": max((row_count for _, row_count in self._count_history), default=state.start_count),
            "counters": state.counters,
            **self.build_history(),
        }

    def _write_record(self) -> None:
        if self.output_directory is None or self._model.ranks.rank:
            return
        try:
            self.output_directory.mkdir(parents=True, exist_ok=True)
            write_bytes(self.output_directory / RECORD_FILENAME, json.dumps(self.build_record(), default=int).encode())
        except OSError as error:  # the model matters more than its record
            logger.warning("cannot write %s: %s", self.output_directory / RECORD_FILENAME, error.strerror)


@functools.lru_cache(None)
def _read_commit(script: Path) -> Optional[str]:
    """None unless Git tracks `script`. The suffix "-dirty" marks uncommitted changes."""
    run_git = functools.partial(subprocess.check_output, cwd=script.parent, stderr=subprocess.DEVNULL, text=True)
    try:
        run_git(["git", "ls-files", "--error-unmatch", "--", script.name])
        return run_git(["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]).strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def _measure_peak_memory(device: torch.device) -> int:
    """Allocated bytes on a GPU, otherwise the resident set size. It is 0 on a CPU without Linux."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    with contextlib.suppress(OSError, IndexError):  # unlike `getrusage`, this excludes the parent's peak
        return 1024 * int(re.findall(rb"VmHWM:\s*(\d+)", Path("/proc/self/status").read_bytes())[0])
    return 0


def reset_peak_memory(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
