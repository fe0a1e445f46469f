"""Reads transforms.json in the nerfstudio, Instant NGP and NeRF Blender variants."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any, Dict, List, Optional, Tuple

import torch

from ..common.errors import AddonsError, require
from ..model_io.ply import read_points
from .images import CameraInfo, ImageDirectory, SceneInfo
from .lenses import PANORAMA, Lens, Pinhole, compute_pinholes

_FILENAMES = "transforms.json", "transforms_train.json"
_DISTORTION_KEYS = "k1", "k2", "k3", "k4", "p1", "p2"  # the order of nerfstudio's distortion_params
_PERSPECTIVE_MODELS = "OPENCV", "PINHOLE", "SIMPLE_PINHOLE", "SIMPLE_RADIAL", "RADIAL", "PERSPECTIVE"
# camera_model -> the COLMAP model and the keys of its distortion coefficients
_COLMAP_MODELS = {
    "FULL_OPENCV": ("FULL_OPENCV", "k1 k2 p1 p2 k3 k4 k5 k6"),
    "OPENCV_FISHEYE": ("OPENCV_FISHEYE", "k1 k2 k3 k4"),
    "FISHEYE624": ("RAD_TAN_THIN_PRISM_FISHEYE", "k1 k2 k3 k4 k5 k6 p1 p2 s1 s2 s3 s4"),
}
_FROM_OPENGL = torch.tensor([1.0, -1, -1, 1], dtype=torch.float64)


def find_transforms(directory: Path) -> Optional[Path]:
    return next((directory / name for name in _FILENAMES if (directory / name).is_file()), None)


def read_transforms(path: Path) -> SceneInfo:
    directory, images = path.parent, ImageDirectory(path.parent)
    try:
        contents = json.loads(path.read_bytes())
        frames = ({**contents, **frame} for frame in contents["frames"])
        cameras = [camera for frame in frames for camera in _parse_frame(path, images, frame)]
    except AddonsError:
        raise
    except (KeyError, ValueError, TypeError, AttributeError, ArithmeticError, RuntimeError) as error:
        cause = f"missing key {error}" if isinstance(error, KeyError) else error
        raise AddonsError(f"cannot read {path} ({cause}); export it again") from error
    ply_name = contents.get("ply_file_path")
    ply_path = directory / str(ply_name or "points3d.ply").replace("\\", "/")
    return SceneInfo(directory, cameras, read_points(ply_path) if ply_name or ply_path.is_file() else None)


def _parse_frame(path: Path, images: ImageDirectory, frame: Dict[str, Any]) -> List[CameraInfo]:
    name = frame["file_path"]
    camera_to_world = torch.eye(4, dtype=torch.float64)
    matrix = torch.tensor([list(map(float, row)) for row in frame["transform_matrix"]], dtype=torch.float64)
    require(matrix.shape in ((3, 4), (4, 4)), f"{path}: transform_matrix of {name} is not 4×4")
    camera_to_world[:3] = matrix[:3] * _FROM_OPENGL
    if "w" in frame:
        size = float(frame["w"]), float(frame["h"])
    else:  # missing images are skipped later, so any size is valid for them
        size = images.read_size(name) if images.find_image(name) else (8, 4)
    pose = camera_to_world.inverse()
    pinholes = _parse_pinholes(path, frame, size)
    return [CameraInfo(name, pose, pinhole, frame.get("mask_path"), has_transparency=True) for pinhole in pinholes]


def _parse_pinholes(path: Path, frame: Dict[str, Any], size: Tuple[float, float]) -> List[Pinhole]:
    width, height = size
    camera_model = "OPENCV_FISHEYE" if frame.get("is_fisheye") else frame.get("camera_model", "OPENCV")
    if camera_model == PANORAMA or frame.get("latlong") or frame.get("equirectangular"):
        return compute_pinholes(Lens(PANORAMA, round(width), round(height), size))
    require(
        camera_model in _PERSPECTIVE_MODELS or camera_model in _COLMAP_MODELS,
        f"{path}: camera_model {camera_model} is unknown or has no single center of projection; "
        f"supported models: {', '.join([*_PERSPECTIVE_MODELS, *_COLMAP_MODELS, PANORAMA])}",
    )
    has_focal_length = "fl_x" in frame or "camera_angle_x" in frame
    require(has_focal_length, f"{path}: {frame['file_path']} has neither fl_x nor camera_angle_x")
    focal_x = _parse_focal_length(frame, "x", width)
    focal_y = _parse_focal_length(frame, "y", height) if "fl_y" in frame or "camera_angle_y" in frame else focal_x
    principal_point = float(frame.get("cx", width / 2)), float(frame.get("cy", height / 2))
    colmap_model, keys = _COLMAP_MODELS.get(camera_model, _COLMAP_MODELS["FULL_OPENCV"])
    listed_keys = keys.split() if camera_model == "FISHEYE624" else _DISTORTION_KEYS
    listed_values = dict(zip(listed_keys, frame.get("distortion_params", ())))
    values = {key: float(listed_values.get(key, frame.get(key)) or 0) for key in keys.split()}
    if camera_model in _PERSPECTIVE_MODELS:
        require(not values["k4"], f"{path}: camera_model {camera_model} has no k4; use FULL_OPENCV or OPENCV_FISHEYE")
        if not any(values.values()):
            return [Pinhole(size, (focal_x, focal_y), principal_point)]
    parameters = focal_x, focal_y, *principal_point, *values.values()
    return compute_pinholes(Lens(colmap_model, round(width), round(height), parameters))


def _parse_focal_length(frame: Dict[str, Any], axis: str, size: float) -> float:
    if f"fl_{axis}" in frame:
        return float(frame[f"fl_{axis}"])
    return 0.5 * size / math.tan(0.5 * float(frame[f"camera_angle_{axis}"]))
