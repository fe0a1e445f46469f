"""Reads a finished run of the built-in trainer or of an external trainer."""

import functools
import json
from pathlib import Path
from typing import Any, Callable, Dict, List, NamedTuple, Sequence

import torch
from PIL import Image

from ..common.errors import AddonsError, require
from ..common.log import logger
from ..evaluation.image_grid import read_image_grid
from ..trainer.job import METRICS_FILENAME
from .host_runs import HOST_METRICS_FILENAME, HOST_PREVIEW_FILENAME, evaluate_host_run
from .scheduler import Job

_LATER_METRIC_NAMES = "worst_psnr", "model_bytes", "peak_memory_bytes", "fps"  # release 0.3.0 did not store them
METRIC_NAMES = "psnr", "ssim", "lpips", "gaussians", "peak_gaussians", "seconds", *_LATER_METRIC_NAMES
_PREVIEW_FILENAMES = HOST_PREVIEW_FILENAME, "view_1.png", "view_0.png"  # view 0 is at the edge of the capture


class FinishedRun(NamedTuple):
    scene: str
    name: str  # of the variant
    seed: int  # runs with the same scene and seed are paired
    directory: Path
    metrics: Dict[str, Any]  # by METRIC_NAMES
    status: str = "finished"  # or "degraded" or "incomplete"
    count_history: Sequence[List[int]] = ()  # [iteration, Gaussian count] pairs
    load_images: Callable[[], Dict[str, Image.Image]] = dict  # of one held-out view


def read_run(job: Job, device: torch.device) -> FinishedRun:
    directory = job.directory
    has_host_model = (directory / "point_cloud").is_dir()  # such a trainer may write a metrics.json of its own
    path = directory / (HOST_METRICS_FILENAME if has_host_model else METRICS_FILENAME)
    try:
        if path.is_file():
            previews = (directory / name for name in _PREVIEW_FILENAMES)
            preview_path = next(filter(Path.is_file, previews), directory / _PREVIEW_FILENAMES[-1])
            stored, load_images = json.loads(path.read_bytes()), functools.partial(read_image_grid, preview_path)
        else:
            stored, grid_images = evaluate_host_run(directory, device)
            load_images = grid_images.copy  # type: ignore[assignment]
        stored = {**dict.fromkeys(_LATER_METRIC_NAMES), **stored}
        metrics, counts = {key: stored[key] for key in METRIC_NAMES}, stored["counts"]
    except (json.JSONDecodeError, KeyError, TypeError) as error:
        raise AddonsError(f"{path} was not written by gs-addons") from error
    require(metrics["psnr"] is not None, f"{directory} has not been evaluated; rerun gs-addons train")
    require(not stored.get("settings", {}).get("all_views"), f"{directory} was trained without held-out views")
    if metrics["lpips"] is not None and "lpips_convention" not in stored:
        logger.warning("omitting the rescaled LPIPS of %s; repeat its gs-addons train command", directory)
        metrics["lpips"] = None
    status = stored.get("status") or "finished"
    return FinishedRun(job.scene, job.name, job.seed, directory, metrics, status, counts, load_images)
