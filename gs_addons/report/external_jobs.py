"""Plans and runs the jobs of an experiment with the user's own trainer: its training script, then its render.py."""

import contextlib
import functools
import os
import re
import shlex
import subprocess
from pathlib import Path
from typing import Any, Dict, Iterator, List, Sequence

import torch
from filelock import FileLock
from tqdm import tqdm

from ..common.errors import require
from ..engine.run_record import DEGRADED_EXIT_STATUS, RECORD_FILENAME
from ..hooks.baseline import Baseline
from ..patched import FLAGS
from ..patching.patch import apply_patch
from ..patching.recognition import detect_trainer, find_training_script
from ..patching.script_flags import select_defined_flags, select_render_flags
from ..patching.smoke_test import find_error_line
from ..patching.syntax import Source
from .fingerprints import get_run_directory, hash_files, hash_trainer
from .host_runs import HOST_METRICS_FILENAME, RENDER_TIMES_FILENAME, read_record, write_host_metrics
from .scheduler import POSITION_VARIABLE, Job
from .variants import BASELINE_NAME, Variant

_BASELINE_ADDONS = f"{Baseline.__module__}:{Baseline.__name__}"
_RESERVED_FLAGS = "s", "source_path", "m", "model_path", "start_checkpoint", *FLAGS
_RENDER_OPTIONS = {"skip_train": None, "skip_mesh": None}
_POLL_SECONDS, _LOG_TAIL_BYTES = 0.5, 4096
_PROGRESS_PATTERN = re.compile(r"(\d+)/(\d+) \[")


class ExternalTrainer:
    def __init__(self, path: Path, python: str, output_directory: Path) -> None:
        self.script = find_training_script(path).resolve()
        self.render_script = self.script.with_name("render.py")
        self.python, self.output_directory = python, output_directory.resolve()
        require(self.render_script.is_file(), f"{self.render_script} does not exist; compare evaluates its renders")
        apply_patch(Source(self.script.read_bytes(), str(self.script)), detect_trainer(self.script))
        self._digest = hash_trainer([self.script, self.render_script], self.script.parent)
        # Intermediate evaluations and models would add to the training time. Parallel runs cannot share a viewer port.
        saves_last_iteration = b"save_iterations.append" in self.script.read_bytes()
        options = {
            "eval": None,
            "port": 0,
            "test_iterations": -1,
            **({"save_iterations": -1} if saves_last_iteration else {}),
        }
        self._default_flags = select_defined_flags(self.script, options)

    def plan_job(
        self, scene_name: str, scene: Path, scene_digest: str, variant: Variant, seed: int, flags: List[str]
    ) -> Job:
        for flag in (flag.partition("=")[0] for flag in flags if flag.startswith("-")):
            is_reserved = flag.lstrip("-").replace("-", "_") in _RESERVED_FLAGS
            require(
                not is_reserved, f"--flags cannot contain {flag}; compare sets it for each run from its own options"
            )
        flags = list(map(_make_path_absolute, flags))
        paths = (self.script.parent / flag.rpartition("=")[2] for flag in flags)
        config_digests = [hash_files(path.parent, [path]) for path in paths if os.path.isfile(path)]
        inputs = self._digest, scene_digest, flags, config_digests
        directory = get_run_directory(self.output_directory, scene_name, variant, seed, inputs)
        train = functools.partial(self._run, scene, seed, flags, _build_addon_flags(variant))
        return Job(
            scene_name, variant.name, seed, directory, None if (directory / HOST_METRICS_FILENAME).is_file() else train
        )

    def _run(
        self, scene: Path, seed: int, flags: List[str], addon_flags: List[str], directory: Path, device: str
    ) -> None:
        # Trainers write a point cloud into the scene while they load it, so only one may load it at a time.
        scene_lock = FileLock(directory.parents[1] / ".scene.lock")
        trained_marker, model_flag = directory / ".trained", f"--model_path={directory}"
        if not trained_marker.exists():
            (directory / RECORD_FILENAME).unlink(missing_ok=True)
            arguments = f"--source_path={scene}", model_flag, *self._default_flags, *flags, *addon_flags
            scene_lock.acquire()
            try:
                for _ in self._run_script(self.script, arguments, seed, directory, device):
                    if (directory / RECORD_FILENAME).exists():
                        scene_lock.release()
            finally:
                scene_lock.release()
            is_complete = read_record(directory).get("status") in ("finished", "degraded")
            require(is_complete, f"{self.script.name} exited before its last iteration; see the log in {directory}")
            trained_marker.touch()
        render_flags = (
            *select_defined_flags(self.render_script, _RENDER_OPTIONS),
            *select_render_flags(self.render_script, flags),
        )
        with scene_lock:
            list(self._run_script(self.render_script, [model_flag, *render_flags], seed, directory, device))
        write_host_metrics(directory, torch.device(device))

    def _run_script(
        self, script: Path, arguments: Sequence[str], seed: int, directory: Path, device: str
    ) -> Iterator[None]:
        """Yields while the script runs, and mirrors its progress bar from its log."""
        launcher = [
            self.python,
            "-m",
            "gs_addons",
            "run",
            f"--seed={seed}",
            *["--cpu"] * (device == "cpu"),
            "--supervised",
        ]
        launcher += [f"--render-times={directory / RENDER_TIMES_FILENAME}"] * (script == self.render_script)
        command, log_path = [*launcher, str(script), *arguments], directory / f"{script.stem}.log"
        log_path.write_text(f"{shlex.join(command)}\n", "utf-8")
        title = f"{script.name}: {'/'.join(directory.parts[-3:-1])}, seed {seed}"
        with open(log_path, "ab") as log_file, tqdm(desc=title, leave=False, disable=None) as progress_bar:
            options: Dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": log_file, "stderr": subprocess.STDOUT}
            with subprocess.Popen(command, cwd=script.parent, env=_build_environment(device), **options) as process:
                try:
                    while process.returncode is None:
                        with contextlib.suppress(subprocess.TimeoutExpired):
                            process.wait(_POLL_SECONDS)
                        for count, total in _PROGRESS_PATTERN.findall(_read_log_tail(log_path))[-1:]:
                            progress_bar.total = int(total)
                            progress_bar.update(int(count) - progress_bar.n)
                        yield
                finally:
                    process.terminate()
        cause = find_error_line(_read_log_tail(log_path), process.returncode)
        require(process.returncode in (0, DEGRADED_EXIT_STATUS), f"{cause} (see {log_path})")


def _make_path_absolute(flag: str) -> str:
    """The trainer runs in its own directory. A bare name such as `images` may be relative to the scene."""
    name, equals, value = flag.rpartition("=")
    is_path = os.path.isfile(value) or ("/" in value and os.path.isdir(value))
    return name + equals + os.path.abspath(value) if is_path else flag


def _build_addon_flags(variant: Variant) -> List[str]:
    addons = _BASELINE_ADDONS if variant.addons == BASELINE_NAME else variant.addons
    counts = [f"--{name}={count}" for name, count in variant.counts.items() if count is not None]
    return [f"--addons={addons}", *(f"--addons_set={setting}" for setting in variant.addons_set), *counts]


def _build_environment(device: str) -> Dict[str, str]:
    """Trainers use cuda:0, so the job's GPU becomes the only visible one."""
    environment = {name: value for name, value in os.environ.items() if name != POSITION_VARIABLE}
    paths = environment.get("PYTHONPATH", "").split(os.pathsep)
    environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, [*paths, "."]))  # custom hooks are in "."
    if device != "cpu":
        index, visible_devices = torch.device(device).index or 0, environment.get("CUDA_VISIBLE_DEVICES")
        environment["CUDA_VISIBLE_DEVICES"] = (
            visible_devices.split(",")[index].strip() if visible_devices else str(index)
        )
    return environment


def _read_log_tail(path: Path) -> str:
    with open(path, "rb") as file:
        file.seek(max(0, path.stat().st_size - _LOG_TAIL_BYTES))
        return file.read().decode(errors="replace")
