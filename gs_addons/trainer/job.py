"""Runs the built-in trainer, resuming from a checkpoint if there is one, and writes the output files."""

import json
from pathlib import Path
from typing import Any, Dict, List, Optional, Sequence

import torch
from PIL import Image

from ..common.errors import require
from ..common.files import write_bytes
from ..common.log import logger
from ..core import Frame
from ..core.renderer import Renderer
from ..datasets.views import Scene, View
from ..engine.run_record import reset_peak_memory
from ..evaluation.frame_rate import compute_frame_rate, record_times
from ..evaluation.image_grid import PREVIEW_COUNT, build_grid_images, select_preview_views, write_image_grid
from ..evaluation.lpips import LPIPS_CONVENTION, Lpips, load_lpips
from ..evaluation.metrics import Metrics, evaluate_views
from ..hooks import BlurDensifier
from ..hooks.presets import hash_user_hook_sources
from ..hosts.inria import InriaHost
from ..model_io.ply import format_origin_comments, read_ply, write_ply
from ..ops import photometric_loss
from .loop import Trainer
from .model import Gaussians, create_initial_values, create_trained_model
from .rendering import render_model
from .session import RunKey, diff_run_keys, read_checkpoint, run_training
from .settings import RUN_KEY_FIELDS, TrainerConfig

CHECKPOINT_FILENAME, METRICS_FILENAME, MODEL_FILENAME = "checkpoint.pt", "metrics.json", "point_cloud.ply"
_WARM_UP_COUNT = 8
_PREVIEW_FILENAMES = [f"view_{index}.png" for index in range(PREVIEW_COUNT)]


def build_run_key(scene: Scene, settings: TrainerConfig) -> RunKey:
    scene_fields = {"scene": scene.name, "views": len(scene.views), "points": len(scene.points), "data": scene.digest}
    fields = {key: getattr(settings, field) for key, field in RUN_KEY_FIELDS.items()}
    return json.loads(json.dumps({**scene_fields, **fields, "hook_code": hash_user_hook_sources(settings.addons)}))


def read_metrics(output_directory: Path) -> Optional[Dict[str, Any]]:
    """Return None if metrics.json is missing or was not written by `train`."""
    try:
        metrics = json.loads((output_directory / METRICS_FILENAME).read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    return metrics if isinstance(metrics, dict) and {"settings", "peak_gaussians"} <= metrics.keys() else None


def is_evaluated(metrics: Optional[Dict[str, Any]]) -> bool:
    """False if the run stopped before its evaluation, or if its LPIPS predates `LPIPS_CONVENTION`."""
    if metrics is None or metrics["psnr"] is None:
        return False
    return metrics["lpips"] is None or "lpips_convention" in metrics


def evaluate_model(model: Gaussians, views: Sequence[View], lpips: Optional[Lpips]) -> Metrics:
    return evaluate_views(lambda view: render_model(model, view).image, views, lpips)


def create_renderer(model: Gaussians) -> Renderer:
    return Renderer(InriaHost(model.optimizer, model), lambda view: render_model(model, view).image, None, None)


def train_scene(
    scene: Scene, settings: TrainerConfig, output_directory: Path, device: torch.device, overwrite: bool = False
) -> Dict[str, Any]:
    """Return the contents of metrics.json. Repeating an interrupted call resumes it without redoing finished steps."""
    require(not output_directory.is_file(), f"--output {output_directory} is a file; pass a directory")
    lpips, run_key = load_lpips(device), build_run_key(scene, settings)
    checkpoint = read_checkpoint(output_directory / CHECKPOINT_FILENAME, run_key)
    metrics = None if overwrite or checkpoint else _read_existing_metrics(output_directory, run_key)
    if metrics is not None and is_evaluated(metrics):
        logger.info("%s already contains this run; add --overwrite to train it again", output_directory)
        return metrics
    output_directory.mkdir(parents=True, exist_ok=True)
    scene = scene.to(device)
    if metrics is None:
        _load_kernels(scene, device)
        reset_peak_memory(device)
        trainer = Trainer(scene, settings, device, checkpoint, output_directory=output_directory)
        run_training(trainer, output_directory / CHECKPOINT_FILENAME, run_key)
        model, metrics = trainer.model, _write_model(trainer, scene, output_directory, run_key)
    else:
        model = create_trained_model(read_ply(output_directory / MODEL_FILENAME), scene.extent, device)
    if metrics["lpips"] is not None:
        metrics["lpips_rescaled"] = metrics["lpips"]
    metrics.update(evaluate_model(model, scene.test_views, lpips), lpips_convention=LPIPS_CONVENTION)
    seconds: List[float] = []
    with torch.no_grad():
        render_and_record = record_times(render_model, seconds)
        for view in scene.test_views:
            render_and_record(model, view)
    metrics.update(fps=compute_frame_rate(seconds), model_bytes=(output_directory / MODEL_FILENAME).stat().st_size)
    _write_previews(model, scene, output_directory)
    write_bytes(output_directory / METRICS_FILENAME, json.dumps(metrics, indent=1).encode())
    return metrics


def _load_kernels(scene: Scene, device: torch.device) -> None:
    """Compiling them takes up to a minute, which must not count as training time."""
    values = create_initial_values(scene.points[:_WARM_UP_COUNT], scene.colors[:_WARM_UP_COUNT], 1)
    view = scene.views[0]
    image = render_model(create_trained_model(values, 1.0, device), view).image
    photometric_loss(image, view.original_image).backward()


def _read_existing_metrics(output_directory: Path, run_key: RunKey) -> Optional[Dict[str, Any]]:
    """Raises if the run would overwrite a file from a different run or program."""
    metrics, hint = read_metrics(output_directory), "choose another --output, or add --overwrite"
    if metrics is None:
        for name in (MODEL_FILENAME, METRICS_FILENAME, *_PREVIEW_FILENAMES):
            require(not (output_directory / name).exists(), f"{output_directory / name} exists; {hint}")
        return None
    changes = diff_run_keys({"data": None, **metrics["settings"]}, run_key)
    require(not changes, f"{output_directory} contains a finished run with {', '.join(changes)}; {hint}")
    return metrics if (output_directory / MODEL_FILENAME).is_file() else None


def _write_model(trainer: Trainer, scene: Scene, output_directory: Path, run_key: RunKey) -> Dict[str, Any]:
    """Write the model before evaluation, with partial metrics from which a rerun resumes the evaluation."""
    write_ply(output_directory / MODEL_FILENAME, trainer.model.parameters, format_origin_comments(scene.origin))
    device = trainer.model.parameters["xyz"].device
    metrics = {
        **dict.fromkeys(("psnr", "ssim", "lpips")),
        "status": trainer.addons.status,
        "gaussians": len(trainer.model),
        "peak_gaussians": trainer.peak_count,
        "seconds": round(trainer.seconds, 2),
        "peak_memory_bytes": trainer.addons.build_record()["peak_memory_bytes"],
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "scene_folder": scene.directory and str(scene.directory),
        "origin": scene.origin,
        "settings": run_key,
        "hooks": trainer.addons.run.counts,
        "counts": trainer.count_history,
    }
    (output_directory / CHECKPOINT_FILENAME).unlink(missing_ok=True)
    write_bytes(output_directory / METRICS_FILENAME, json.dumps(metrics, indent=1).encode())
    return metrics


@torch.no_grad()
def _render_grid_images(model: Gaussians, view: View) -> Dict[str, Image.Image]:
    renderer = create_renderer(model)
    frame = Frame(view, renderer.render(view), renderer.get_target_image(view), renderer.get_mask(view))
    return build_grid_images(frame.image, frame.target, BlurDensifier().measure_blur_map(renderer, frame, len(model)))


def _write_previews(model: Gaussians, scene: Scene, output_directory: Path) -> None:
    for name in _PREVIEW_FILENAMES:
        (output_directory / name).unlink(missing_ok=True)
    for name, view in zip(_PREVIEW_FILENAMES, select_preview_views(scene.test_views)):
        try:
            write_image_grid(output_directory / name, _render_grid_images(model, view))
        except OSError as error:
            logger.warning("cannot write %s: %s", output_directory / name, error.strerror)
