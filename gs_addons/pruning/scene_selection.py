"""Selects the views on which a model is fine-tuned and measured: a scene's images, or else cameras.json."""

from __future__ import annotations

import dataclasses
from pathlib import Path, PureWindowsPath
from typing import Iterator, Optional, Sequence

import torch

from ..common.errors import AddonsError, require
from ..common.log import logger
from ..datasets import images
from ..datasets.colmap import find_colmap_models
from ..datasets.loading import build_scene, compute_local_origin, load_scene, read_scene_info, recenter_camera
from ..datasets.views import Scene, View
from ..model_io.stored_model import StoredModel
from ..trainer.model import Gaussians, create_trained_model
from ..trainer.rendering import render_model
from .alignment import SceneAlignment, align_model, apply_declared_filter
from .frames import SimilarityTransform
from .metadata import TrainingMetadata, read_cameras, read_exposures
from .targets import BACKGROUNDS, render_targets

_DEMO_MAX_SIDE = 256
_MIN_VISIBLE_FRACTION = 0.5  # of the model's total opacity, in the cameras of cameras.json


class MissingSceneError(AddonsError):
    """There are neither images nor cameras, so the model can only be converted."""


def align_to_images(
    interpretations: Sequence[StoredModel], metadata: TrainingMetadata, is_scene_required: bool, device: torch.device
) -> Optional[SceneAlignment]:
    """Return None if only cameras.json is available."""
    scenes = []
    for scene in _generate_scenes(metadata, is_scene_required):
        alignment = align_model(interpretations, scene, metadata, device)
        if alignment is not None:
            return alignment
        scenes.append(scene)
    for scene in scenes:  # only now, because another reconstruction's poses can fit approximately
        alignment = align_model(interpretations, scene, metadata, device, estimates_frame=True)
        if alignment is not None:
            return alignment
    if scenes:
        raise AddonsError(
            f"the model does not match the images of {scenes[0].name}: it is from another scene or in another "
            "coordinate frame that cannot be estimated; pass the scene that it was trained on"
        )
    return None


def _generate_scenes(metadata: TrainingMetadata, is_scene_required: bool) -> Iterator[Scene]:
    """Yield a scene for each reconstruction that the model can have been trained on."""
    if metadata.is_demo:
        yield load_scene(None, metadata.max_side or _DEMO_MAX_SIDE)
        return
    reason = "no metadata file next to the model specifies its scene"
    if metadata.scene is not None:
        models, errors = find_colmap_models(metadata.scene), []
        models.sort(key=lambda path: metadata.is_3dgs and path.name != "0")  # 3DGS reads only sparse/0
        for index in range(len(models) or 1):
            try:
                yield _load_training_scene(metadata.scene, models[index] if models else None, metadata)
            except AddonsError as error:
                errors.append(error)
        if len(errors) < (len(models) or 1):
            return
        if is_scene_required:
            raise errors[0]
        reason = f"the model's scene cannot be loaded ({errors[0]})"
    if metadata.cameras_path is None:
        raise MissingSceneError(f"{reason}; pass the scene directory after the model, or --demo for the demo scene")
    logger.info("%s; using the full model's renders at the poses in %s as ground truth", reason, metadata.cameras_path)


def _load_training_scene(directory: Path, model_directory: Optional[Path], metadata: TrainingMetadata) -> Scene:
    scene_info = read_scene_info(directory, model_directory)
    if metadata.image_directory and scene_info.image_directory != directory:
        scene_info = scene_info._replace(image_directory=_find_image_directory(directory, metadata.image_directory))
    image_directory = images.ImageDirectory(scene_info.image_directory)
    names = (camera.name for camera in scene_info.cameras)
    size = next((image_directory.read_size(name) for name in names if image_directory.find_image(name)), (1, 1))
    if scene_info.points is not None and not len(scene_info.points[0]):  # pruning needs no points
        scene_info = scene_info._replace(points=None)
    if metadata.is_3dgs and metadata.max_side is None:
        cameras = [camera._replace(resolution=metadata.resolution) for camera in scene_info.cameras]
        scene_info = scene_info._replace(cameras=cameras)
    scene = build_scene(directory, scene_info, metadata.get_max_side(*size))
    exposures = read_exposures(metadata.exposure_path) if metadata.exposure_path else {}
    if exposures:
        logger.info("applying the exposures in %s to the renders", metadata.exposure_path)
    found = (exposures.get(view.image_name, exposures.get(Path(view.image_name).stem)) for view in scene.views)
    views = [view.replace_settings(exposure=exposure) for view, exposure in zip(scene.views, found)]
    return dataclasses.replace(scene, views=views)


def _find_image_directory(scene_directory: Path, recorded_path: str) -> Path:
    """`recorded_path` can be absolute, and from another machine or operating system."""
    resolver = images.ImageDirectory(scene_directory)
    for path in map(resolver.resolve_path, (recorded_path, PureWindowsPath(recorded_path).name)):
        if path.is_dir():
            return path
    logger.warning("the training images %s are not in %s; using its images directory", recorded_path, scene_directory)
    return scene_directory / "images"


def build_distillation_scene(
    interpretations: Sequence[StoredModel], metadata: TrainingMetadata, device: torch.device
) -> SceneAlignment:
    cameras = read_cameras(metadata.cameras_path or Path())
    is_antialiased = metadata.is_antialiased or interpretations[0].is_antialiased
    local_origin, views = compute_local_origin(cameras), []
    for name, pose, pinhole, *_ in (recenter_camera(camera, local_origin) for camera in cameras):
        downscale = min(1, metadata.get_max_side(*pinhole.size) / max(pinhole.size))
        size = images.scale_size(pinhole.size, (downscale, downscale))
        view = View(name, pose, pinhole.compute_intrinsics(size), torch.zeros(3, 0, 0), size)
        view = apply_declared_filter(view, interpretations[0], metadata)
        views.append(view.replace_background(BACKGROUNDS[metadata.background or "black"]).to(device))
    transform = SimilarityTransform(1.0, local_origin - interpretations[0].origin)
    models = [create_trained_model(transform.map_to_training(stored.values), 1.0, device) for stored in interpretations]
    fractions = [_compute_visible_fraction(model, views) for model in models]
    index = fractions.index(max(fractions))
    require(
        fractions[index] >= _MIN_VISIBLE_FRACTION,
        f"the cameras of {metadata.cameras_path} see only {fractions[index]:.0%} of the model, so it is in another "
        "coordinate frame; pass the scene that it was trained on",
    )
    points = models[index].parameters["xyz"].detach().cpu()
    scene = Scene("cameras.json", render_targets(models[index], views), points, points)
    return SceneAlignment(scene, transform, False, interpretations[index]._replace(is_antialiased=is_antialiased))


@torch.no_grad()
def _compute_visible_fraction(model: Gaussians, views: Sequence[View]) -> float:
    is_visible = torch.zeros_like(model.opacities[:, 0], dtype=torch.bool)
    for view in views:
        is_visible |= render_model(model, view).radii > 0
    return float(model.opacities[is_visible].sum() / model.opacities.sum())
