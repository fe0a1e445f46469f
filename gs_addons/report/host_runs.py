"""Evaluates an external trainer's run from the images of its render.py, which has the right rasterizer."""

import json
import re
from pathlib import Path
from typing import Any, Dict, Optional, Tuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..common.errors import AddonsError, require
from ..common.files import write_bytes
from ..common.log import logger
from ..engine.run_record import RECORD_FILENAME
from ..evaluation.frame_rate import compute_frame_rate
from ..evaluation.image_grid import build_grid_images, select_preview_views, write_image_grid
from ..evaluation.lpips import LPIPS_CONVENTION, load_lpips
from ..evaluation.metrics import average_metrics, compute_image_metrics
from ..ops import photometric_error, variable_blur

HOST_METRICS_FILENAME, HOST_PREVIEW_FILENAME = "gs_addons_metrics.json", "gs_addons_view.png"
RENDER_TIMES_FILENAME = "gs_addons_render_times.json"
_BLUR_SIGMAS = 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0
_ERROR_SMOOTHING_SIGMA = 4.0
_BLUR_PENALTY = 2e-3  # per pixel of σ; without it, σ is arbitrary in flat regions


def read_record(directory: Path) -> Dict[str, Any]:
    path = directory / RECORD_FILENAME
    return json.loads(path.read_bytes()) if path.is_file() else {}


def write_host_metrics(directory: Path, device: torch.device) -> None:
    with torch.cuda.device(device if device.type == "cuda" else -1):
        metrics, grid_images = evaluate_host_run(directory, device)
        torch.cuda.empty_cache()  # the next run trains on this GPU
    write_image_grid(directory / HOST_PREVIEW_FILENAME, grid_images)
    write_bytes(directory / HOST_METRICS_FILENAME, json.dumps(metrics).encode())


def evaluate_host_run(directory: Path, device: torch.device) -> Tuple[Dict[str, Any], Dict[str, Image.Image]]:
    """Return the metrics, with the keys of the built-in trainer's metrics.json, and the images of one view."""
    models = {
        path.parent.name.partition("_")[2]: path for path in directory.glob("point_cloud/iteration_*/point_cloud.ply")
    }
    counts = sorted([int(suffix), _read_vertex_count(path)] for suffix, path in models.items() if suffix.isdecimal())
    require(counts, f"{directory} has neither metrics.json nor point_cloud/iteration_N; pass another run")
    (iteration, gaussian_count), record = counts[-1], read_record(directory)
    test_directory = directory / "test" / f"ours_{iteration}"
    # Mip-Splatting has test_preds_N and gt_N for each -r N that it has rendered.
    scales = sorted(test_directory.glob("test_preds_*"), key=lambda path: (len(path.name.replace("-", "")), path.name))
    config_path = directory / "cfg_args"
    trained = re.findall(rb"\bresolution=(-?\d+)", config_path.read_bytes()) if config_path.is_file() else []
    names = ["renders", *(f"test_preds_{scale.decode()}" for scale in trained), *(path.name for path in scales)]
    render_paths = next(filter(None, (sorted(test_directory.glob(f"{name}/*.png")) for name in names)), [])
    if len(scales) > 1:
        logger.info("%s has renders at %d scales; evaluating %s", directory, len(scales), render_paths[0].parent.name)
    require(render_paths, f"{test_directory} has no renders; train with --eval, then run the trainer's render.py")
    view_metrics, grid_images, preview_path = [], {}, select_preview_views(render_paths)[:2][-1]
    for path in render_paths:
        gt_directory = re.sub("^(renders|test_preds)", "gt", path.parent.name)
        image, gt_image = (_read_image(file, device) for file in (path, test_directory / gt_directory / path.name))
        view_metrics.append(compute_image_metrics(image, gt_image, None, load_lpips(device)))
        if path == preview_path:
            grid_images = build_grid_images(image, gt_image, _estimate_blur_map(image, gt_image))
    is_incomplete = record.get("status") == "running" and iteration < record["schedule"]["iterations"]
    record = record if record.get("iteration") == iteration else {}  # otherwise it is from another run
    times_path = directory / RENDER_TIMES_FILENAME
    metrics: Dict[str, Optional[Any]] = {
        **average_metrics(view_metrics),
        "lpips_convention": LPIPS_CONVENTION,
        "status": "incomplete" if is_incomplete else record.get("status"),
        "gaussians": gaussian_count,
        "peak_gaussians": record.get("peak_count"),
        "seconds": record.get("training_seconds"),
        "model_bytes": models[str(iteration)].stat().st_size,
        "peak_memory_bytes": record.get("peak_memory_bytes"),
        "fps": compute_frame_rate(json.loads(times_path.read_bytes())) if times_path.is_file() else None,
        "counts": [*record["count_history"], counts[-1]] if record else counts,
    }
    return metrics, grid_images


def _read_vertex_count(model_path: Path) -> int:
    """Read only the header: `PlyData.read` rejects truncated files and parses every row of ASCII files."""
    with open(model_path, "rb") as file:
        match = re.search(rb"element vertex (\d+)", file.read(4096))
    if match is None:
        raise AddonsError(f"{model_path} is not a PLY file; finish or rerun the training")
    return int(match[1])


def _read_image(path: Path, device: torch.device) -> Tensor:
    with Image.open(path) as image:
        return torch.from_numpy(np.array(image.convert("RGB"))).to(device).permute(2, 0, 1) / 255


def _estimate_blur_map(image: Tensor, gt_image: Tensor) -> Tensor:
    """Estimate without a model: the per-pixel σ at which the blurred ground truth best matches the render."""
    ones = torch.ones_like(image[0])
    errors = [photometric_error(image, variable_blur(gt_image, s * ones)) + _BLUR_PENALTY * s for s in _BLUR_SIGMAS]
    return ones.new_tensor(_BLUR_SIGMAS)[variable_blur(torch.stack(errors), _ERROR_SMOOTHING_SIGMA * ones).argmin(0)]
