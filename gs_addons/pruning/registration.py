"""Estimates a model's coordinate frame without knowing its trainer or editor."""

from __future__ import annotations

from typing import Callable, List, Mapping, NamedTuple, Tuple

import numpy as np
import torch
from scipy.spatial import cKDTree
from scipy.spatial.transform import Rotation
from torch import Tensor

from ..datasets.views import Scene
from ..ops.geometry import SH_DC
from .frames import CoordinateFrame

_FRAME_NAME = "a coordinate frame that was estimated from the images"
_MIN_POINT_COUNT, _MAX_POINT_COUNT = 10, 20_000
_ICP_ROUNDS = (200, 10, 12), (500, 40, 4)  # query count, iteration count, number of transforms that remain
_INLIER_QUANTILE, _COLOR_STD = 0.8, 0.2
_MAX_REFINEMENT_STEPS, _MAX_ERROR_RATIO = 12, 0.995  # refinement stops at a step that reduces the error less
_STEP_PIXELS = 0.2  # the approximate image motion of a finite difference


class _PointCloud(NamedTuple):
    features: np.ndarray  # [P,6] in random order: (position - `center`) / `radius`, and color
    center: np.ndarray
    radius: float
    axes: np.ndarray  # [3,3] right-handed principal axes as columns, by ascending variance
    tree: cKDTree


def _build_point_cloud(positions: Tensor, colors: Tensor) -> _PointCloud:
    rows = torch.randperm(len(positions), generator=torch.Generator().manual_seed(0))[:_MAX_POINT_COUNT]
    points = positions[rows].double().numpy()
    center = np.median(points, axis=0)
    distances = np.linalg.norm(points - center, axis=1)
    radius = float(np.median(distances)) or 1.0
    # One Gaussian's color is noisy, and its mean and contrast differ from those of the blended image.
    smooth = colors[rows].numpy()[cKDTree(points).query(points, _MIN_POINT_COUNT)[1]].mean(1)
    features = np.hstack([(points - center) / radius, (smooth - smooth.mean(0)) * _COLOR_STD / (smooth.std() + 1e-9)])
    axes = np.linalg.eigh(np.cov(points[distances <= np.quantile(distances, _INLIER_QUANTILE)].T))[1]
    return _PointCloud(features, center, radius, axes * np.linalg.det(axes), cKDTree(features))


def estimate_frames(values: Mapping[str, Tensor], origin: Tensor, scene: Scene) -> List[CoordinateFrame]:
    """Register the scene's sparse points to the Gaussians by colored ICP, from many initial rotations."""
    is_opaque = values["opacity"][:, 0] >= values["opacity"].median()
    if min(len(scene.points), int(is_opaque.sum())) < _MIN_POINT_COUNT:
        return []
    source = _build_point_cloud(scene.points, scene.colors)
    target = _build_point_cloud(values["xyz"][is_opaque] + origin, values["f_dc"][is_opaque, 0] * SH_DC + 0.5)
    # The dihedral group covers scenes with a ground plane, and the icosahedral group all others.
    rotations = np.concatenate([Rotation.create_group(name, axis="X").as_matrix() for name in ("D12", "I")])
    matrices = [np.c_[target.axes @ rotation @ source.axes.T, np.zeros(3)] for rotation in rotations]
    for query_count, iteration_count, kept_count in _ICP_ROUNDS:
        results = [_run_icp(source, target, matrix, query_count, iteration_count) for matrix in matrices]
        matrices = [matrix for _, matrix in sorted(results, key=lambda result: result[0])[:kept_count]]
    frames = []
    for matrix in matrices:
        linear = matrix[:, :3] * target.radius / source.radius
        center = source.center - np.linalg.solve(linear, target.center + target.radius * matrix[:, 3])
        scale = float(np.cbrt(np.linalg.det(linear)))
        frames.append(CoordinateFrame(_FRAME_NAME, linear / scale, center, scale))
    return frames


def _run_icp(
    source: _PointCloud, target: _PointCloud, matrix: np.ndarray, query_count: int, iteration_count: int
) -> Tuple[float, np.ndarray]:
    """Return the error and the [3,4] similarity transform. Matching in both directions prevents a scale of 0."""
    from_source, from_target = source.features[:query_count], target.features[:query_count]
    for _ in range(iteration_count):
        mapped = from_source[:, :3] @ matrix[:, :3].T + matrix[:, 3]
        unmapped = (from_target[:, :3] - matrix[:, 3]) @ np.linalg.inv(matrix[:, :3]).T
        forward = target.tree.query(np.c_[mapped, from_source[:, 3:]], eps=1)
        backward = source.tree.query(np.c_[unmapped, from_target[:, 3:]], eps=1)
        is_inlier = np.concatenate([d <= np.quantile(d, _INLIER_QUANTILE) for d in (forward[0], backward[0])])
        points = np.vstack([from_source, source.features[backward[1]]])[is_inlier, :3]
        matches = np.vstack([target.features[forward[1]], from_target])[is_inlier, :3]
        centered_points, centered_matches = points - points.mean(0), matches - matches.mean(0)
        left, _, right = np.linalg.svd(centered_matches.T @ centered_points)
        scale = (np.linalg.norm(centered_matches) + 1e-9) / (np.linalg.norm(centered_points) + 1e-9)
        linear = scale * left * [1, 1, np.linalg.det(left @ right)] @ right
        matrix = np.c_[linear, matches.mean(0) - linear @ points.mean(0)]
    return float(np.concatenate([forward[0], backward[0]])[is_inlier].mean()), matrix


def refine_frame(
    frame: CoordinateFrame, scene: Scene, image_side: int, compute_residuals: Callable[[CoordinateFrame], Tensor]
) -> CoordinateFrame:
    """Minimize the image residuals over rotation, translation and scale, by reweighted Gauss-Newton steps."""
    pivot = scene.points.median(0).values.double().numpy()
    distance = float(np.median([np.linalg.norm(view.camera_center.cpu().numpy() - pivot) for view in scene.views]))

    def apply_step(frame: CoordinateFrame, step: np.ndarray) -> CoordinateFrame:
        rotation, scale = Rotation.from_rotvec(step[:3]).as_matrix(), float(np.exp(step[6].clip(-1, 1)))
        center = pivot + rotation.T @ (frame.center - pivot) / scale + distance * step[3:6]
        return CoordinateFrame(_FRAME_NAME, frame.rotation @ rotation, center, frame.scale * scale)

    residuals, step_size = compute_residuals(frame), _STEP_PIXELS / image_side
    for _ in range(_MAX_REFINEMENT_STEPS):
        differences = [compute_residuals(apply_step(frame, step)) - residuals for step in step_size * np.eye(7)]
        jacobian = torch.stack(differences, dim=1).double() / step_size
        weighted = jacobian.T / (residuals.abs() + residuals.abs().mean() + 1e-9)  # limits the effect of edits
        step = -np.linalg.lstsq((weighted @ jacobian).numpy(), (weighted @ residuals.double()).numpy(), rcond=None)[0]
        # Far from the minimum, Gauss-Newton steps are too short.
        trials = [(trial, compute_residuals(trial)) for trial in (apply_step(frame, k * step) for k in (1, 2, 4))]
        new_frame, new_residuals = min(trials, key=lambda trial: float(trial[1].abs().mean()))
        if not new_residuals.abs().mean() < _MAX_ERROR_RATIO * residuals.abs().mean():
            break
        frame, residuals = new_frame, new_residuals
    return frame
