"""Runs a user's training script for a few dozen iterations to test a preset on it."""

import os
import re
import subprocess
import sys
from pathlib import Path
from typing import List, Optional, Sequence

from ..engine.events import DEGRADED_CODES, EVENT_FILE_VARIABLE, Event, EventCode, format_event, read_events
from ..engine.run_record import DEGRADED_EXIT_STATUS
from ..hooks import SoftOpacityAttenuator
from ..hooks.length import SCHEDULE_NAMES
from ..hooks.presets import PRESETS
from .script_flags import select_defined_flags

FAILURE_CODES = *DEGRADED_CODES, EventCode.DENSIFICATION_MISSED, EventCode.HOOK_NEVER_FIRED
_ITERATION_COUNT, _TIMEOUT_SECONDS = 60, 900
_SCHEDULE = {"growth_start": 6, "interval": 6, "growth_end": 48}
_SHORT_RUN_FLAGS = {
    "iterations": _ITERATION_COUNT,
    **{name: value for field, value in _SCHEDULE.items() for name in SCHEDULE_NAMES[field]},
    "test_iterations": _ITERATION_COUNT + 1,  # the script's evaluation may download a network
    "port": 0,  # a real run may be using the viewer's default port
    "cap_max": 100_000,
}


def build_script_flags(script: Path, scene: Path, downscale_factor: int) -> List[str]:
    """The flags for a short run, limited to those that the script defines."""
    return select_defined_flags(script, {**_SHORT_RUN_FLAGS, "source_path": scene, "resolution": downscale_factor})


def build_preset_flags(preset: str) -> List[str]:
    has_attenuator = SoftOpacityAttenuator in PRESETS[preset]  # its default period exceeds the run's length
    return [f"--addons={preset}"] * bool(PRESETS[preset]) + ["--addons_set=attenuation.every=6"] * has_attenuator


def run_smoke_test(script: Path, flags: Sequence[str], output_directory: Path, on_cpu: bool) -> Optional[str]:
    """Returns the cause of the failure, or None on success. The exit status and the event codes decide."""
    output_directory.mkdir(parents=True)
    event_file = output_directory.resolve().with_name(f"{output_directory.name}.events.jsonl")
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "1", EVENT_FILE_VARIABLE: str(event_file)}
    command = [sys.executable, "-m", "gs_addons", "run", *["--cpu"] * on_cpu, str(script.resolve()), *flags]
    try:
        process = subprocess.run(
            [*command, f"--model_path={output_directory}"], cwd=script.parent, env=environment,
            stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=_TIMEOUT_SECONDS,
        )  # fmt: skip
    except subprocess.TimeoutExpired:
        return f"{_ITERATION_COUNT} iterations exceeded the timeout of {_TIMEOUT_SECONDS} seconds"
    if process.returncode not in (0, DEGRADED_EXIT_STATUS):
        return find_error_line(process.stderr, process.returncode)
    return find_failure(read_events(event_file), any(flag.startswith("--addons") for flag in flags))


def find_error_line(output: str, exit_status: int) -> str:
    lines = [line for line in output.splitlines() if line.strip() and "%|" not in line]  # no progress bars
    errors = re.findall(r"gs.addons: error: (.*)", output)
    return (errors or lines * (exit_status > 0) or [f"the script exited with status {exit_status}"])[-1]


def find_failure(events: Sequence[Event], has_hooks: bool) -> Optional[str]:
    failures = [format_event(event) for event in events if event.code in FAILURE_CODES]
    if has_hooks and all(event.code != EventCode.RUN_FINISHED for event in events):
        failures.append("the script exited before the hooks reached the last iteration")
    return next(iter(failures), None)
