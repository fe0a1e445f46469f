"""Detects a scene's format and loads it."""

from __future__ import annotations

import hashlib
import math
from pathlib import Path
from typing import List, Optional

import torch
from torch import Tensor

from ..common.errors import AddonsError, require
from ..common.log import logger
from .alpha import interpret_alpha
from .colmap import find_colmap_models, read_colmap
from .demo import demo_scene
from .images import CameraInfo, SceneInfo, load_views
from .initial_points import sample_initial_points
from .transforms import find_transforms, read_transforms
from .views import Scene, View, sample_evenly

# In camera radii. Beyond this, float32 is too coarse for the final position updates.
_MAX_ORIGIN_DISTANCE = 100
_MIN_SCENE_DISTANCE = 1.0  # from the cameras to the points; below this, the default near plane clips the scene
_NEAR_PLANE_FRACTION = 0.05  # of that distance


def load_scene(directory: Optional[Path], max_side: int) -> Scene:
    """Load the scene in `directory` with images downscaled to `max_side`, or the demo scene if it is None."""
    return demo_scene(max_side) if directory is None else build_scene(directory, read_scene_info(directory), max_side)


def read_scene_info(directory: Path, model_directory: Optional[Path] = None) -> SceneInfo:
    """`model_directory` selects a COLMAP reconstruction other than the largest."""
    require(directory.is_dir(), f"scene directory {directory} does not exist; omit the argument to use the demo scene")
    models, transforms_path = find_colmap_models(directory), find_transforms(directory)
    if len(models) > 1:
        logger.info("%s has %d reconstructions; reading %s", directory, len(models), model_directory or models[0])
    if models:
        return read_colmap(directory, model_directory or models[0])
    if transforms_path is not None:
        return read_transforms(transforms_path)
    raise AddonsError(
        f"{directory} has no camera poses: no sparse/0/cameras.bin, cameras.txt or transforms.json. Pass the scene's "
        "root, or put the photos in SCENE/images and compute their poses with COLMAP: colmap automatic_reconstructor "
        "--workspace_path SCENE --image_path SCENE/images --dense 0"
    )


def build_scene(directory: Path, scene_info: SceneInfo, max_side: int) -> Scene:
    origin = compute_local_origin(scene_info.cameras)
    if origin.any():
        logger.info("%s is far from its origin; using the local origin %s", directory, origin.tolist())
    cameras, cloud = [recenter_camera(camera, origin) for camera in scene_info.cameras], scene_info.points
    views, digest = load_views(scene_info.image_directory, cameras, max_side)
    cloud = cloud and ((cloud[0] - origin).float(), cloud[1])
    if any(camera.has_transparency for camera in cameras):
        views = interpret_alpha(views, cloud)
    points, colors = cloud or sample_initial_points(views)
    is_finite = points.isfinite().all(1)
    require(is_finite.any(), f"{directory} has no 3D points for initialization; run COLMAP's point_triangulator")
    points, colors = points[is_finite], colors[is_finite]
    views = _fit_near_plane(views, points)
    if cloud is not None:
        digest += points.numpy().tobytes() + colors.numpy().tobytes()
    directory, hex_digest = directory.resolve(), hashlib.sha256(digest).hexdigest()
    return Scene(directory.name, views, points, colors, directory, tuple(origin.tolist()), hex_digest)


def _fit_near_plane(views: List[View], points: Tensor) -> List[View]:
    centers = torch.stack([view.camera_center for view in sample_evenly(views, 100)])
    distance = float((centers[:, None] - points[:: len(points) // 1000 + 1]).norm(dim=2).median())
    if not 0 < distance < _MIN_SCENE_DISTANCE:
        return views
    return [view.replace_settings(near_plane=_NEAR_PLANE_FRACTION * distance) for view in views]


def compute_local_origin(cameras: List[CameraInfo]) -> Tensor:
    """Return zero, or for a georeferenced scene a rounded position near its cameras."""
    zero = torch.zeros(3, dtype=torch.float64)
    if not cameras:
        return zero
    centers = torch.linalg.inv_ex(torch.stack([camera.world_to_camera for camera in cameras])).inverse[:, :3, 3]
    centroid = centers.mean(0)
    radius = float((centers - centroid).norm(dim=1).max())
    if not (radius > 1e-12 * centroid.norm() and centroid.norm() > _MAX_ORIGIN_DISTANCE * radius):
        return zero
    return centroid.round(decimals=-math.floor(math.log10(radius)))


def recenter_camera(camera: CameraInfo, origin: Tensor) -> CameraInfo:
    pose = camera.world_to_camera.clone()
    pose[:3, 3] += pose[:3, :3] @ origin
    return camera._replace(world_to_camera=pose)
