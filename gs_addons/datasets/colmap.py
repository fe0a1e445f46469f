"""Reads a COLMAP directory: `images/` and a text or binary model in `sparse/N/` or `sparse/`."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Callable, Iterator, List, NamedTuple, Optional, Tuple, TypeVar

import numpy as np
import torch

from ..common.errors import AddonsError, require
from .images import CameraInfo, SceneInfo
from .lenses import Lens, compute_pinholes

T = TypeVar("T")

_CAMERA_FILENAMES = "cameras.bin", "cameras.txt"
_POINT_DTYPE = np.dtype((np.float64, 7))  # ID, position and color


class _PosedImage(NamedTuple):
    name: str
    lens: Lens
    camera_from_world: Any


def find_colmap_models(directory: Path) -> List[Path]:
    """Return the reconstructions, the one with the most images first. COLMAP numbers them in order of creation."""
    numbered = sorted((path for path in directory.glob("sparse/*") if path.name.isdecimal()), key=lambda p: int(p.name))
    candidates = [*numbered, directory / "sparse"]
    models = [path for path in candidates if any((path / name).is_file() for name in _CAMERA_FILENAMES)]
    return sorted(models, key=_count_images, reverse=True) if len(models) > 1 else models


def _count_images(model_directory: Path) -> int:
    try:
        if (model_directory / "cameras.bin").is_file():
            with open(model_directory / "images.bin", "rb") as file:
                return int.from_bytes(file.read(8), "little")
        return sum(_parse_lines(model_directory / "images.txt", lambda line: not _is_points_line(line.split())))
    except (OSError, ValueError):
        return 0


def _is_points_line(fields: List[str]) -> bool:
    """In images.txt, a line of 2D points follows each image."""
    return len(fields) % 3 == 0 and fields[-1].lstrip("-").isdigit()


def read_colmap(directory: Path, model_directory: Path) -> SceneInfo:
    import pycolmap

    pycolmap.logging.minloglevel = 3  # its log duplicates its exceptions
    try:
        read_model = _read_binary if (model_directory / "cameras.bin").is_file() else _read_text
        images, points = read_model(model_directory)
    except (ValueError, RuntimeError, IndexError, MemoryError, OSError) as error:
        cause = " ".join(str(error).split())
        raise AddonsError(f"cannot read the COLMAP model in {model_directory} ({cause}); export it again") from error
    cameras = []
    for name, lens, camera_from_world in images:
        pose = torch.eye(4, dtype=torch.float64)
        pose[:3] = torch.from_numpy(camera_from_world.matrix())
        cameras += [CameraInfo(name, pose, pinhole) for pinhole in compute_pinholes(lens)]
    table = torch.from_numpy(points[points[:, 0].argsort()])
    return SceneInfo(directory / "images", cameras, (table[:, 1:4], table[:, 4:].float() / 255))


def _read_binary(model_directory: Path) -> Tuple[List[_PosedImage], np.ndarray]:
    import pycolmap

    reconstruction = pycolmap.Reconstruction(str(model_directory))
    lenses = {
        camera_id: Lens(camera.model.name, camera.width, camera.height, tuple(camera.params.tolist()))
        for camera_id, camera in reconstruction.cameras.items()
    }
    registered = (image for image in reconstruction.images.values() if image.has_pose)
    images = [_PosedImage(image.name, lenses[image.camera_id], image.cam_from_world()) for image in registered]
    points = ((point_id, *point.xyz, *point.color) for point_id, point in reconstruction.points3D.items())
    return images, np.fromiter(points, _POINT_DTYPE)


def _read_text(model_directory: Path) -> Tuple[List[_PosedImage], np.ndarray]:
    """pycolmap's reader truncates names at the first space and drops images whose empty 2D point line is missing."""
    import pycolmap

    def parse_camera(line: str) -> Tuple[int, Lens]:
        camera_id, camera_model, width, height, *values = line.split()
        lens = Lens(camera_model, int(width), int(height), tuple(map(float, values)))
        lens.create_camera()  # validate here, so that the error includes the line number
        return int(camera_id), lens

    def parse_image(line: str) -> Optional[_PosedImage]:
        fields = line.split()
        if _is_points_line(fields):
            return None
        _, w, x, y, z, *translation, camera_id, name = line.split(maxsplit=9)
        require(len(fields) >= 10 and int(camera_id) in cameras, "expected a pose, a known camera ID and an image name")
        quaternion = np.array([x, y, z, w], np.float64)
        require(quaternion.any(), "the quaternion is zero")
        rotation = pycolmap.Rotation3d(quaternion / np.linalg.norm(quaternion))
        return _PosedImage(name, cameras[int(camera_id)], pycolmap.Rigid3d(rotation, np.array(translation, np.float64)))

    def parse_point(line: str) -> Tuple[float, ...]:
        point_id, x, y, z, red, green, blue = map(float, line.split(maxsplit=7)[:7])
        return point_id, x, y, z, red, green, blue

    cameras = dict(_parse_lines(model_directory / "cameras.txt", parse_camera))
    images = [image for image in _parse_lines(model_directory / "images.txt", parse_image) if image]
    return images, np.fromiter(_parse_lines(model_directory / "points3D.txt", parse_point), _POINT_DTYPE)


def _parse_lines(path: Path, parse: Callable[[str], T]) -> Iterator[T]:
    with open(path, encoding="utf-8-sig") as file:
        for line_number, line in enumerate(map(str.strip, file), start=1):
            if line and not line.startswith("#"):
                try:
                    yield parse(line)
                except (ValueError, TypeError) as error:
                    raise ValueError(f"{path.name}, line {line_number}: {str(error).splitlines()[0]}") from error
