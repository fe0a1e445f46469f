"""Runs a trainer to completion, saving checkpoints from which the same command resumes after an interruption."""

import contextlib
import signal
import threading
import time
from pathlib import Path
from typing import Any, Dict, Iterator, List, Optional

import torch
from tqdm import tqdm

from ..common.errors import AddonsError, require
from ..common.files import open_atomic
from ..common.log import logger
from ..engine.checkpoint import FORMAT_VERSION, check_format
from ..hooks.presets import select_stored_settings
from ..hooks.settings import read_hook_settings
from .loop import Trainer

RunKey = Dict[str, Any]  # identifies a run; values are as they read back from JSON

_CHECKPOINT_SECONDS = 300
_DIGEST_DESCRIPTIONS = {
    "data": "different images, cameras or points",
    "3dgs_data": "different images, cameras or points",
    "model": "another model",
    "hook_code": "different hook code",
}


def diff_run_keys(stored: RunKey, expected: RunKey) -> List[str]:
    """Earlier releases did not store two of the keys. Settings of hooks removed from the preset are ignored."""
    stored_settings = select_stored_settings(expected.get("addons", "none"), stored.get("addons_set", ()))
    stored = {"final_gaussians": None, "all_views": False, **stored, "addons_set": stored_settings}
    expected_settings = [setting.text for setting in read_hook_settings(expected.get("addons_set", ()))]
    expected = {**expected, "addons_set": expected_settings}
    changed_keys = (name for name, value in expected.items() if stored.get(name, value) != value)
    return [_DIGEST_DESCRIPTIONS.get(name, f"{name} {stored[name]!r}") for name in changed_keys]


def require_same_run(path: Path, stored: RunKey, expected: RunKey) -> None:
    changes = diff_run_keys(stored, expected)
    require(not changes, f"{path} is from a run with {', '.join(changes)}; delete it, or choose another --output")


def read_checkpoint(path: Path, run_key: RunKey) -> Optional[Dict[str, Any]]:
    if not path.exists():
        return None
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        stored = checkpoint["run"]
    except Exception as error:
        raise AddonsError(f"{path} is not a gs-addons checkpoint; move it, or choose another --output") from error
    check_format(checkpoint)
    require_same_run(path, stored, run_key)
    logger.info("resuming from %s", path)
    return checkpoint


def run_training(trainer: Trainer, checkpoint_path: Path, run_key: RunKey, title: str = "Training") -> None:
    """On Ctrl-C or SIGTERM, save a checkpoint and then raise KeyboardInterrupt."""
    iteration_count, last_save_time = trainer.settings.iterations, time.monotonic()
    with _defer_interrupts() as interrupted, tqdm(total=iteration_count, initial=trainer.iteration, desc=title) as bar:
        while trainer.iteration < iteration_count:
            loss = trainer.step()
            if bar.update():
                _show_loss(bar, loss, len(trainer.model))
            if interrupted.is_set() or time.monotonic() - last_save_time > _CHECKPOINT_SECONDS:
                is_saved, last_save_time = save_checkpoint(trainer, checkpoint_path, run_key), time.monotonic()
                if interrupted.is_set():
                    if is_saved:
                        message = "saved iteration %d to %s; rerun the same command to resume"
                        logger.info(message, trainer.iteration, checkpoint_path)
                    raise KeyboardInterrupt


def _show_loss(progress_bar: tqdm, loss: torch.Tensor, count: int) -> None:
    """Reading `loss` synchronizes with the GPU, so call this only when the progress bar is redrawn."""
    progress_bar.set_postfix(loss=f"{float(loss):.4f}", gaussians=f"{count:,}", refresh=False)


def save_checkpoint(trainer: Trainer, path: Path, run_key: RunKey) -> bool:
    """Return False on a write error: a disk too full for a checkpoint (3x the model size) may still fit the model."""
    try:
        with open_atomic(path) as file:
            torch.save({"format": FORMAT_VERSION, "run": run_key, **trainer.build_checkpoint()}, file)
    except (OSError, RuntimeError) as error:  # torch.save raises RuntimeError on a failed write
        reason = getattr(error.__context__ or error, "strerror", error)
        logger.warning("cannot save the checkpoint %s: %s", path, reason)
        return False
    return True


@contextlib.contextmanager
def _defer_interrupts() -> Iterator[threading.Event]:
    """Convert SIGINT and SIGTERM into an event, so that the current iteration completes first."""
    interrupted = threading.Event()
    signals = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous_handlers = [signal.signal(signal_number, lambda *_: interrupted.set()) for signal_number in signals]
    try:
        yield interrupted
    finally:
        for signal_number, handler in zip(signals, previous_handlers):
            signal.signal(signal_number, handler)
