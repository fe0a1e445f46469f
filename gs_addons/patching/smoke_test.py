"""Runs a user's training script through a preset's whole schedule, in a few hundred steps."""

import os
import re
import subprocess
import sys
from pathlib import Path
from typing import List, Optional, Sequence

from ..core import Hook, Run
from ..engine.events import DEGRADED_CODES, EVENT_FILE_VARIABLE, Event, EventCode, format_event, read_events
from ..engine.run_record import DEGRADED_EXIT_STATUS
from ..patched import LOOP_ERROR
from .script_flags import select_defined_flags

# So few steps cannot recover from a trainer's opacity resets, so divergence is no failure here.
FAILURE_CODES = {*DEGRADED_CODES, EventCode.DENSIFICATION_MISSED, EventCode.HOOK_NEVER_FIRED} - {EventCode.DIVERGED}
_STEP_COUNT, _BASELINE_ITERATION_COUNT, _TIMEOUT_SECONDS = 200, 60, 1800
_MAX_GAUSSIANS = 4000  # after so few steps the gradients are high, and would select far too many rows
# The script's evaluation may download a network, and a real run may be using the viewer's default port.
_SHORT_RUN_FLAGS = {"test_iterations": -1, "port": 0, "cap_max": _MAX_GAUSSIANS}


class SmokeTest(Hook):
    """Shortens any preset's run."""

    reads_scales = False

    def get_iteration_count(self, default_count: int, image_count: Optional[int]) -> int:
        return _STEP_COUNT

    def finish(self, run: Run) -> None:
        run.count(self, "runs")


def build_script_flags(script: Path, scene: Path, downscale_factor: int) -> List[str]:
    """The flags for a short run, limited to those that the script defines."""
    return select_defined_flags(script, {**_SHORT_RUN_FLAGS, "source_path": scene, "resolution": downscale_factor})


def run_preset(script: Path, flags: Sequence[str], preset: str, directory: Path, on_cpu: bool) -> Optional[str]:
    """Returns the cause of the failure, or None on success. A loop that cannot skip iterations runs all of them."""
    if preset == "none":
        flags = [*select_defined_flags(script, {"iterations": _BASELINE_ITERATION_COUNT}), *flags]
        return run_smoke_test(script, flags, directory / preset, on_cpu)
    flags = [f"--max_gaussians={_MAX_GAUSSIANS}", *flags]
    error = run_smoke_test(script, [*flags, f"--addons={preset}+{__name__}:SmokeTest"], directory / preset, on_cpu)
    if LOOP_ERROR not in (error or ""):
        return error
    return run_smoke_test(script, [*flags, f"--addons={preset}"], directory / f"{preset}_full", on_cpu)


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
        return f"the run exceeded the timeout of {_TIMEOUT_SECONDS} seconds"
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
