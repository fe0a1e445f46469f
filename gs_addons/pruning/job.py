"""Runs `prune`: reads a model, prunes and fine-tunes it, and writes the result."""

from __future__ import annotations

import dataclasses
import hashlib
from pathlib import Path
from typing import Callable, Dict, List, Mapping, NamedTuple, Optional, Sequence, Tuple

import torch
from torch import Tensor

from ..common.errors import require
from ..common.log import logger
from ..datasets.colmap import find_colmap_models
from ..datasets.views import HOLD_OUT_EVERY, Scene, View
from ..evaluation.lpips import load_lpips
from ..evaluation.metrics import format_metrics
from ..model_io.formats import PLY, detect_format, read_model
from ..model_io.sog_reader import get_model_size
from ..model_io.spz import list_axis_interpretations
from ..model_io.stored_model import StoredModel
from ..trainer.job import evaluate_model
from ..trainer.loop import assign_random_backgrounds
from ..trainer.model import Gaussians
from ..trainer.session import RunKey, read_checkpoint, run_training
from .alignment import SceneAlignment
from .comparison_image import build_comparison_image, write_comparison_image
from .conversion_loss import MIN_CONVERSION_PSNR, measure_conversion_psnr
from .encoding import ModelEncoder
from .fine_tuning import FineTuner, ModelSubset, PruneConfig, PruneInput, prune_in_memory
from .floater_detection import detect_floaters
from .frames import SimilarityTransform
from .metadata import TrainingMetadata, read_training_metadata
from .output import OutputRequest, get_checkpoint_path, reserve_output
from .scene_selection import MissingSceneError, align_to_images, build_distillation_scene
from .size_limit import SizeLimit
from .targets import preserve_edits, render_targets

_MAX_SH_COUNT = 15
_DEFAULT_KEEP = 0.5
_SPLIT_DESCRIPTIONS = {True: "held out", False: "seen in training", None: "held out from fine-tuning"}
_TargetBuilder = Callable[[Gaussians, Sequence[View]], List[View]]


class PruneRequest(NamedTuple):
    model: Path
    output: OutputRequest
    get_target_count: Optional[Callable[[int], int]]  # input count -> target count
    max_bytes: Optional[int]
    iterations: int
    score: str
    seed: int
    scene: Optional[Path]
    is_demo: bool
    max_side: Optional[int]
    background: Optional[str]
    sh_degree: Optional[int]
    keeps_floaters: bool

    @property
    def extension(self) -> str:
        return detect_format(self.output.path) or PLY

    def get_max_count(self, input_count: int) -> int:
        if self.get_target_count is not None:
            return self.get_target_count(input_count)
        return input_count if self.max_bytes else max(1, round(_DEFAULT_KEEP * input_count))

    def reduce_sh_degree(self, subset: ModelSubset) -> ModelSubset:
        return subset if self.sh_degree is None else subset.reduce_sh_degree(self.sh_degree)


def prune_model(request: PruneRequest, device: torch.device) -> str:
    """Return the run's status. Also prints the Gaussian count, file size and image metrics before and after."""
    stored = _limit_sh_degree(read_model(request.model))
    input_count = len(stored.values["xyz"])
    rows, values = _select_finite_rows(stored, request.model)
    stored, max_count = stored._replace(values=values), min(len(rows), request.get_max_count(input_count))
    metadata = _apply_overrides(read_training_metadata(request.model), request)
    try:
        alignment = align_to_images(list(list_axis_interpretations(stored)), metadata, bool(request.scene), device)
    except MissingSceneError as error:
        require(max_count == len(rows), f"{error}. To convert the model without pruning it, add --keep 100%")
        _convert_model(request, stored, rows, input_count, str(error), device)
        return "finished"
    has_images = alignment is not None
    if alignment is None:
        alignment = build_distillation_scene(list(list_axis_interpretations(stored)), metadata, device)
        reference = "the full model's renders, not ground-truth images"
    else:
        if metadata.is_3dgs and not find_colmap_models(alignment.scene.directory or Path()):
            metadata = metadata._replace(has_test_split=False)  # 3DGS trains on all of transforms_train.json
        scene_name = "the demo scene" if metadata.is_demo else alignment.scene.name
        reference = f"every eighth image of {scene_name}, {_SPLIT_DESCRIPTIONS[metadata.has_test_split]}"
    alignment, lpips = alignment._replace(scene=alignment.scene.to(device)), load_lpips(device)
    scene, encoder = alignment.scene, ModelEncoder(alignment.stored, rows, alignment.transform, request.extension)
    full = ModelSubset(alignment.transform.map_to_training(alignment.stored.values), torch.arange(len(rows)))
    is_halved = has_images and metadata.holds_out_right_half and metadata.has_test_split
    test_views = list(map(_crop_right_half, scene.test_views)) if is_halved else scene.test_views
    metrics = evaluate_model(full.create_model(1.0, device), test_views, lpips)
    print(f"{_format_summary('before', input_count, request.model)}: {format_metrics(metrics)}", flush=True)

    build_targets: _TargetBuilder = preserve_edits if has_images else render_targets
    if metadata.describes_model(input_count, metrics["psnr"]):  # it has no edits to preserve
        build_targets = lambda _, views: list(views)  # noqa: E731
    is_held_out = has_images and metadata.has_test_split is not False
    source = _build_input(full, alignment, request, build_targets, is_held_out, device)
    config = PruneConfig(
        max_count, source.subset.sh_degree, request.iterations, request.score, request.seed, alignment.is_transparent
    )
    run_key = _build_run_key(request.reduce_sh_degree(full).values, scene, config, request)
    if metadata.is_3dgs:  # earlier releases stored these keys for images that they had resized differently
        run_key["3dgs_data"] = [run_key.pop("data"), run_key.pop("size")]
    with reserve_output(request.output, run_key if config.is_fine_tuned else None) as output_path:
        checkpoint_path = get_checkpoint_path(output_path)
        result, status = _reduce_model(source, config, request, encoder, checkpoint_path, run_key)
        encoder.write_file(output_path, result)
        if config.is_fine_tuned:
            checkpoint_path.unlink(missing_ok=True)
        written = encoder.read_file(output_path, device)
    metrics = evaluate_model(written, test_views, lpips)
    print(f"{_format_summary('after', len(written), output_path)}: {format_metrics(metrics)}")
    print(f"Measured against {'the right half of ' * bool(is_halved)}{reference}\nWrote {output_path}", flush=True)
    image = build_comparison_image(full.create_model(1.0, device), written, scene.test_views)
    try:
        print(f"Wrote {write_comparison_image(image, output_path, request.output.overwrite)}")
    except OSError as error:  # the model is already written
        logger.warning("cannot write the comparison image of %s: %s", output_path, error.strerror)
    return status


def _crop_right_half(view: View) -> View:
    start, intrinsics = view.image_width // 2, view.intrinsics.clone()
    intrinsics[0, 2] -= start
    cropped = view.map_pixels(lambda pixels: pixels[..., start:])
    cropped.image_width -= start
    return cropped.replace_camera(view.world_to_camera, intrinsics)


def _format_summary(stage: str, count: int, path: Path) -> str:
    return f"{stage:<7}{count:>11,} Gaussians, {get_model_size(path) / 1e6:,.2f} MB"


def _convert_model(
    request: PruneRequest, stored: StoredModel, rows: Tensor, input_count: int, cause: str, device: torch.device
) -> None:
    subset = request.reduce_sh_degree(ModelSubset(stored.values, torch.arange(len(rows))))
    encoder = ModelEncoder(stored, rows, SimilarityTransform(1.0, torch.zeros(3)), request.extension)
    if request.max_bytes is not None:
        size = encoder.measure_size(subset)
        message = f"the converted model has {size:,} bytes, over --max-size, and pruning needs its scene: {cause}"
        require(size <= request.max_bytes, message)
    with reserve_output(request.output, None) as output_path:
        encoder.write_file(output_path, subset)
    print(_format_summary("before", input_count, request.model))
    print(_format_summary("after", len(rows), output_path))
    if request.extension != PLY or subset.values["f_rest"].shape != stored.values["f_rest"].shape:
        output = read_model(output_path)
        output.values["xyz"] += output.origin - stored.origin
        psnr = measure_conversion_psnr(stored.values, output.values, device)
        print(f"Close-up renders of the output match those of the input at {psnr:.1f} dB")
        if psnr < MIN_CONVERSION_PSNR:
            logger.warning("the conversion has visibly lost precision; write a .ply to keep the model intact")
    print(f"Converted only. Nothing was cleaned, because {cause}\nWrote {output_path}")


def _build_input(
    full: ModelSubset,
    alignment: SceneAlignment,
    request: PruneRequest,
    build_targets: _TargetBuilder,
    is_held_out: bool,
    device: torch.device,
) -> PruneInput:
    """Remove the floaters first, so that the fine-tuning targets do not contain them."""
    scene, subset = alignment.scene, full
    if not request.keeps_floaters:
        views = scene.train_views if is_held_out else scene.views
        views = assign_random_backgrounds(views) if alignment.is_transparent else views
        is_floater = detect_floaters(full.create_model(1.0, device), scene.views, views).cpu()
        if is_floater.any():
            logger.info("removed %d floaters", int(is_floater.sum()))
            subset = full.select_rows(~is_floater)
    model = subset.create_model(1.0, device)
    views = build_targets(model, scene.views)
    if is_held_out:
        views[::HOLD_OUT_EVERY] = render_targets(model, scene.test_views)
    return PruneInput(request.reduce_sh_degree(subset), scene, views, device)


def _reduce_model(
    source: PruneInput,
    config: PruneConfig,
    request: PruneRequest,
    encoder: ModelEncoder,
    checkpoint_path: Path,
    run_key: RunKey,
) -> Tuple[ModelSubset, str]:
    """Return the pruned model and the run's status."""
    config = dataclasses.replace(config, count=min(config.count, len(source.subset.rows)))
    checkpoint = read_checkpoint(checkpoint_path, run_key) if config.is_fine_tuned else None
    limit, is_count_fixed = request.max_bytes and SizeLimit(request.max_bytes, encoder), bool(request.get_target_count)
    if checkpoint:
        config = dataclasses.replace(config, **checkpoint.get("config", {}))
    elif limit:
        config = limit.choose_config(source, config, is_count_fixed, request.sh_degree is not None)
    if config.is_fine_tuned:
        estimate_count = limit.estimate_count if limit and not is_count_fixed else None
        fine_tuner = FineTuner(source, config, checkpoint, estimate_count)
        run_training(fine_tuner, checkpoint_path, run_key, "Pruning")
        result, status = ModelSubset.from_model(fine_tuner.model), fine_tuner.addons.status
    else:
        result, status = prune_in_memory(source, config), "finished"
    if limit:
        result = limit.trim_model(result, source, config)
    if is_count_fixed and len(result.rows) < config.count and status == "finished":
        logger.warning("kept %d fewer Gaussians than --keep, to meet --max-size", config.count - len(result.rows))
    return result, status


def _limit_sh_degree(stored: StoredModel) -> StoredModel:
    if stored.values["f_rest"].shape[1] <= _MAX_SH_COUNT:
        return stored
    logger.warning("the rasterizers support SH degrees up to 3; the metrics and the output omit degree 4")
    return stored._replace(values={**stored.values, "f_rest": stored.values["f_rest"][:, :_MAX_SH_COUNT]})


def _select_finite_rows(stored: StoredModel, path: Path) -> Tuple[Tensor, Dict[str, Tensor]]:
    is_finite = torch.stack([tensor.flatten(1).isfinite().all(1) for tensor in stored.values.values()]).all(0)
    require(is_finite.any(), f"every Gaussian in {path} has a NaN or infinite value")
    if is_finite.all():
        return torch.arange(len(is_finite)), dict(stored.values)
    logger.warning("removed %d Gaussians with NaN or infinite values", int((~is_finite).sum()))
    return is_finite.nonzero()[:, 0], {name: tensor[is_finite] for name, tensor in stored.values.items()}


def _apply_overrides(metadata: TrainingMetadata, request: PruneRequest) -> TrainingMetadata:
    return metadata._replace(
        scene=request.scene or metadata.scene,
        is_demo=request.is_demo or (metadata.is_demo and not request.scene),
        max_side=request.max_side or metadata.max_side,
        background=request.background or metadata.background,
        # Below the training resolution, antialiasing also improves a model that was trained without it.
        is_antialiased=bool(metadata.is_antialiased) if request.max_side else metadata.is_antialiased,
    )


def _build_run_key(values: Mapping[str, Tensor], scene: Scene, config: PruneConfig, request: PruneRequest) -> RunKey:
    arrays = (tensor.contiguous().numpy() for tensor in values.values() if tensor.numel())
    digest = hashlib.sha256(b"".join(hashlib.sha256(array.data).digest() for array in arrays))
    # Never change a key: they are stored in checkpoints, and a missing key compares as equal.
    return {
        "model": digest.hexdigest(),
        "data": scene.digest,
        "size": list(scene.views[0].size),
        "count": config.count,
        "iterations": config.iterations,
        "score": config.score,
        "seed": config.seed,
        "is_transparent": config.is_transparent,
        "max_size": request.max_bytes and [request.max_bytes, request.extension, request.sh_degree],
        "keep_floaters": request.keeps_floaters,
    }
