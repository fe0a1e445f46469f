"""Exports the demo scene as a COLMAP directory for external trainers."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Dict, List

from PIL import Image
from scipy.spatial.transform import Rotation
from torch import Tensor

from .demo import demo_scene
from .views import View

_MAX_SIDE = 96
_TRACK_LENGTH = 3  # observations per point; some forks discard points with shorter tracks


def _project_observations(view: View, positions: Tensor) -> List[float]:
    projected = (positions @ view.world_to_camera[:3, :3].T + view.world_to_camera[:3, 3]) @ view.intrinsics.T
    pixels = (projected[:, :2] / projected[:, 2:]).tolist()
    return [value for point_id, pixel in enumerate(pixels, start=1) for value in (*pixel, point_id)]


def write_demo(directory: Path) -> None:
    scene, model_directory = demo_scene(_MAX_SIDE), directory / "sparse" / "0"
    model_directory.mkdir(parents=True)
    (directory / "images").mkdir()
    poses, positions = [], scene.points[::2]
    for image_id, view in enumerate(scene.views[::3], start=1):
        Image.fromarray(view.pixels.permute(1, 2, 0).numpy()).save(directory / "images" / f"{view.image_name}.png")
        x, y, z, w = Rotation.from_matrix(view.world_to_camera[:3, :3].numpy()).as_quat()
        poses += [
            [image_id, w, x, y, z, *view.world_to_camera[:3, 3].tolist(), 1, f"{view.image_name}.png"],
            _project_observations(view, positions) if image_id <= _TRACK_LENGTH else [0.0, 0.0, -1],
        ]
    (fx, _, cx), (_, fy, cy), _ = view.intrinsics.tolist()
    colored_points = zip(positions.tolist(), (255 * scene.colors[::2]).int().tolist())
    points = [
        [row + 1, *point, *color, 0.0, *(value for image in range(_TRACK_LENGTH) for value in (image + 1, row))]
        for row, (point, color) in enumerate(colored_points)
    ]
    cameras = [[1, "PINHOLE", *view.size, fx, fy, cx, cy]]
    tables: Dict[str, List[Any]] = {"cameras": cameras, "images": poses, "points3D": points}
    for name, rows in tables.items():
        (model_directory / f"{name}.txt").write_text("".join(" ".join(map(str, row)) + "\n" for row in rows))
