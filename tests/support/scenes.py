"""Fixtures that write a small COLMAP scene to disk."""

import shutil

import pycolmap
import pytest

from gs_addons.cli import main
from gs_addons.datasets.demo import demo_scene
from gs_addons.evaluation.image_grid import convert_to_pil_image


def run_cli(*arguments):
    return main(list(map(str, arguments)))


@pytest.fixture(scope="session")
def colmap_original(tmp_path_factory):
    """Every third view of the demo scene, as a COLMAP text model."""
    scene_directory, demo = tmp_path_factory.mktemp("scene"), demo_scene(64)
    sparse_directory = scene_directory / "sparse" / "0"
    sparse_directory.mkdir(parents=True)
    (scene_directory / "images").mkdir()
    lines = []
    for image_id, view in enumerate(demo.views[::3], start=1):
        convert_to_pil_image(view.original_image).save(scene_directory / "images" / f"{view.image_name}.png")
        x, y, z, w = pycolmap.Rotation3d(view.world_to_camera[:3, :3].double().numpy()).quat
        pose = w, x, y, z, *view.world_to_camera[:3, 3].tolist()
        lines.append(f"{image_id} {' '.join(map(str, pose))} 1 {view.image_name}.png\n\n")
    (sparse_directory / "images.txt").write_text("".join(reversed(lines)))
    (sparse_directory / "cameras.txt").write_text("1 PINHOLE 64 48 60.8 60.8 32 24\n")
    points = zip(demo.points[::4].tolist(), (255 * demo.colors[::4]).int().tolist())
    (sparse_directory / "points3D.txt").write_text(
        "".join(f"{n} {' '.join(map(str, p + c))} 0\n" for n, (p, c) in enumerate(points, 1))
    )
    return scene_directory


@pytest.fixture
def scene(colmap_original, tmp_path):
    return shutil.copytree(colmap_original, tmp_path / "my scène")
