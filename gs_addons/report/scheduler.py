"""Runs the jobs of an experiment, one at a time on each device. A failed job does not stop the others."""

import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import traceback
from pathlib import Path
from typing import Any, Callable, Dict, Iterator, List, NamedTuple, Optional, Sequence, Tuple

from filelock import FileLock

from ..common.errors import AddonsError
from ..common.log import logger
from ..common.supervision import terminate_after

POSITION_VARIABLE = "TQDM_POSITION"  # gives each worker's progress bar its own terminal line
_ERROR_FILENAME, _LOCK_FILENAME = "gs_addons_error.txt", ".gs_addons.lock"


class Job(NamedTuple):
    scene: str
    name: str
    seed: int
    directory: Path
    train: Optional[Callable[[Path, str], Any]]  # takes `directory` and a device name; None if the run is finished

    @property
    def title(self) -> str:
        return f"{self.scene}, {self.name}, seed {self.seed}"


def run_jobs(jobs: Sequence[Job], devices: Sequence[str]) -> Dict[Path, str]:
    """Return the error of each failed job by its directory. With several devices, each job gets a new process."""
    pending = [job for job in jobs if job.train]
    if len(pending) < len(jobs):
        logger.info("skipping %d finished runs of %d", len(jobs) - len(pending), len(jobs))
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if min(len(devices), len(pending)) > 1:
            _run_in_processes(_announce_jobs(pending), devices)
        else:
            for job in _announce_jobs(pending):
                _run_job(job, devices[0])
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    error_paths = (job.directory / _ERROR_FILENAME for job in pending)
    return {path.parent: path.read_text("utf-8") for path in error_paths if path.exists()}


def _announce_jobs(jobs: Sequence[Job]) -> Iterator[Job]:
    for number, job in enumerate(jobs, start=1):
        logger.info("run %d of %d: %s", number, len(jobs), job.title)
        job.directory.mkdir(parents=True, exist_ok=True)
        yield job


def _run_job(job: Job, device: str) -> None:
    assert job.train is not None
    with FileLock(job.directory / _LOCK_FILENAME):  # another `compare` may have the same job
        (job.directory / _ERROR_FILENAME).unlink(missing_ok=True)
        try:
            job.train(job.directory, device)
        except AddonsError as error:
            _record_failure(job, str(error))
        except Exception as error:
            traceback.print_exc()
            _record_failure(job, f"{type(error).__name__}: {error}")


def _record_failure(job: Job, message: str) -> None:
    logger.warning("%s failed: %s", job.title, message)
    (job.directory / _ERROR_FILENAME).write_text(message, "utf-8")


def _run_worker(job: Job, device: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent forwards Ctrl-C as SIGTERM, so that it arrives once
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    terminate_after(multiprocessing.parent_process().join)  # type: ignore[union-attr]
    try:
        _run_job(job, device)
    except KeyboardInterrupt:
        sys.exit(130)


def _run_in_processes(jobs: Iterator[Job], devices: Sequence[str]) -> None:
    workers: Dict[int, Tuple[Any, Job]] = {}  # by index into `devices`
    try:
        while True:
            free_indices: List[int] = [index for index in range(len(devices)) if index not in workers]
            for index, job in zip(free_indices, jobs):
                os.environ[POSITION_VARIABLE] = str(index)
                process = multiprocessing.get_context("spawn").Process(target=_run_worker, args=(job, devices[index]))
                process.start()
                workers[index] = process, job
            if not workers:
                return
            multiprocessing.connection.wait([process.sentinel for process, _ in workers.values()])
            for index, (process, job) in list(workers.items()):
                if process.exitcode is not None:
                    del workers[index]
                    if process.exitcode:
                        _record_failure(job, f"the worker process exited with status {process.exitcode}")
    finally:
        os.environ.pop(POSITION_VARIABLE, None)
        for process, _ in workers.values():
            process.terminate()
        for process, _ in workers.values():
            process.join()
