"""Lists the coordinate frames in which trainers store a model of a scene."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Dict, Iterator, List, Mapping, NamedTuple, Optional

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor

from ..common.errors import AddonsError
from ..datasets.transforms import find_transforms
from ..datasets.views import Scene, View

_COLMAP_TO_NERFSTUDIO = np.array([[1.0, 0, 0], [0, 0, 1], [0, -1, 0]])


class SimilarityTransform(NamedTuple):
    """stored position = `scale` * training position + `translation`."""

    scale: float
    translation: Tensor

    def map_to_training(self, values: Mapping[str, Tensor]) -> Dict[str, Tensor]:
        positions = ((values["xyz"] - self.translation) / self.scale).float()
        return {**values, "xyz": positions, "scaling": values["scaling"] - math.log(self.scale)}

    def map_to_file(self, values: Mapping[str, Tensor]) -> Dict[str, Tensor]:
        values = {name: tensor.detach().cpu() for name, tensor in values.items()}
        positions = values["xyz"].double() * self.scale + self.translation
        return {**values, "xyz": positions, "scaling": values["scaling"] + math.log(self.scale)}


class CoordinateFrame(NamedTuple):
    """model position = `scale` * `rotation` @ (position in `Scene` - `center`)."""

    name: str
    rotation: np.ndarray
    center: np.ndarray
    scale: float = 1.0

    def rotate_views(self, views: List[View]) -> List[View]:
        """Rotating the cameras, not the model, leaves its quaternions and SH coefficients unchanged."""
        if np.array_equal(self.rotation, np.eye(3)):
            return views
        to_scene = torch.block_diag(torch.tensor(self.rotation.T), torch.ones(1, 1, dtype=torch.float64))
        return [view.replace_pose(view.world_to_camera.double() @ to_scene) for view in views]

    def build_transform(self, model_origin: Tensor) -> SimilarityTransform:
        return SimilarityTransform(self.scale, torch.tensor(-self.scale * self.rotation @ self.center) - model_origin)


def get_scene_frame(scene: Scene) -> CoordinateFrame:
    return CoordinateFrame("", np.eye(3), -np.array(scene.origin))


def generate_trainer_frames(scene: Scene, dataparser_path: Optional[Path]) -> Iterator[CoordinateFrame]:
    poses = torch.stack([view.world_to_camera for view in scene.views]).double().numpy()
    centers, up = np.linalg.inv(poses)[:, :3, 3], -poses[:, 1, :3].mean(0)
    transforms_path = scene.directory and find_transforms(scene.directory)
    applied = _read_transform(transforms_path, "applied_transform") if transforms_path else None
    # The scene is in COLMAP's frame or in that of transforms.json, which differ by `applied_transform`.
    bases = [np.eye(4)] + ([] if applied is None else [np.linalg.inv(applied), applied])
    for base in bases[1:]:
        yield _convert_matrix("the coordinate frame of applied_transform", base, scene)
    dataparser = _read_transform(dataparser_path, "transform") if dataparser_path else None
    if dataparser is not None:
        for base in bases:
            yield _convert_matrix(f"the coordinate frame of {dataparser_path}", dataparser @ base, scene)
    # nerfstudio centers the cameras, optionally rotates their mean up vector to z, and scales them into the unit cube.
    for base_rotation in (_COLMAP_TO_NERFSTUDIO, *(base[:3, :3] for base in bases)):
        for rotation in (_compute_rotation(base_rotation @ up, [0, 0, 1]) @ base_rotation, base_rotation):
            half_extent = float(np.abs((centers - centers.mean(0)) @ rotation.T).max()) or 1.0
            yield CoordinateFrame("nerfstudio's coordinate frame", rotation, centers.mean(0), 1 / half_extent)
    if len(scene.points) > 1:
        yield from _generate_gsplat_frames(centers, poses[:, 2, :3], up, scene.points.double().numpy())


def _generate_gsplat_frames(
    centers: np.ndarray, directions: np.ndarray, up: np.ndarray, points: np.ndarray
) -> Iterator[CoordinateFrame]:
    """gsplat scales the cameras' median distance from their focus to 1, and uses the points' principal axes."""
    upright = _compute_rotation(up, [0, -1, 0])
    centers, directions, points = centers @ upright.T, directions @ upright.T, points @ upright.T
    focus = np.median(centers - (centers * directions).sum(1, keepdims=True) * directions, axis=0)
    radius = float(np.median(np.linalg.norm(centers - focus, axis=1))) or 1.0
    axes, center = np.linalg.eigh(np.cov(points.T))[1].T[::-1], np.median(points, axis=0) @ upright
    for x_sign, y_sign in ((1, 1), (1, -1), (-1, 1), (-1, -1)):  # eigenvector signs depend on the LAPACK build
        x_axis, y_axis = x_sign * axes[0], y_sign * axes[1]
        rotation = np.stack([x_axis, y_axis, np.cross(x_axis, y_axis)]) @ upright
        yield CoordinateFrame("gsplat's normalized coordinate frame", rotation, center, 1 / radius)


def _compute_rotation(source: np.ndarray, target: List[int]) -> np.ndarray:
    return Rotation.align_vectors([target], [source])[0].as_matrix() if source.any() else np.eye(3)


def _read_transform(path: Path, key: str) -> Optional[np.ndarray]:
    """Return a [4,4] matrix that includes the file's `scale` if it is a dataparser transform."""
    try:
        contents = json.loads(path.read_bytes())
        if key not in contents:
            return None
        scale = float(contents.get("scale", 1)) if key == "transform" else 1.0
        matrix = np.vstack([scale * np.array(contents[key], np.float64)[:3], [0, 0, 0, 1]])
        if not 0 < abs(np.linalg.det(matrix)) < math.inf:
            raise ValueError("the matrix is singular or not finite")
        return matrix
    except (ValueError, TypeError, IndexError) as error:
        raise AddonsError(f"cannot read {key} in {path} ({error}); expected a 3×4 matrix") from error


def _convert_matrix(name: str, matrix: np.ndarray, scene: Scene) -> CoordinateFrame:
    scale = abs(float(np.linalg.det(matrix))) ** (1 / 3)
    return CoordinateFrame(name, matrix[:3, :3] / scale, np.linalg.inv(matrix)[:3, 3] - scene.origin, scale)
