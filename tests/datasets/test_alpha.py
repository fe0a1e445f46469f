"""Detection of an alpha channel that masks pixels, as opposed to one that marks empty space."""

import json

import pytest
import torch

pytest.importorskip("pycolmap")

import numpy as np
from PIL import Image
from plyfile import PlyData, PlyElement
from scipy.spatial.transform import Rotation

from gs_addons.datasets import images as image_loading
from gs_addons.datasets.loading import load_scene

SIDE, VIEW_COUNT = 48, 12
Y, X = np.mgrid[:SIDE, :SIDE]
FLOOR_HEIGHT = -1


def trace_view(index, has_floor):
    """Return the pose, the surface points and the depths of a unit sphere on an infinite floor."""
    pose = np.eye(4)
    pose[:3, :3] = Rotation.from_euler("xy", [-0.2 - 0.1 * (index % 3), 0.52 * index]).as_matrix()
    pose[:3, 3] = center = pose[:3, 2] * (3 + index % 2)
    rays = np.dstack([X + 0.5 - SIDE / 2, SIDE / 2 - Y - 0.5, np.full(X.shape, -SIDE)]) @ pose[:3, :3].T
    rays /= np.linalg.norm(rays, axis=2, keepdims=True)
    discriminant = (rays @ center) ** 2 - center @ center + 1
    floor_depths = np.where((rays[..., 1] < 0) & has_floor, (FLOOR_HEIGHT - center[1]) / rays[..., 1], np.inf)
    depths = np.where(discriminant > 0, -rays @ center - np.sqrt(np.abs(discriminant)), floor_depths)
    return pose, center + rays * np.minimum(depths, 30)[..., None], depths


def compute_colors(points):
    return (128 + 100 * np.sin(1.5 * points)).astype(np.uint8)


def find_moving_object(index, _):
    return (abs(X - 8 - 3 * index) < 5) & (Y > 15)


def find_rare_object(index, _):
    return (abs(X - 20) < 5) & (abs(Y - 30) < 5) & (index == 5)


def find_vehicle_hood(*_):
    return Y > 38


def find_lens_outline(*_):
    return np.hypot(X - 23.5, Y - 23.5) > 22


def find_empty_space(_, depths):
    return np.isinf(depths)


def find_all_but_sphere(index, _):
    return np.isinf(trace_view(index, has_floor=False)[2])


def write_scene(directory, find_transparent_pixels, has_floor, cloud):
    frames, surface_points, generator = [], [], np.random.default_rng(0)
    for index in range(VIEW_COUNT):
        pose, points, depths = trace_view(index, has_floor)
        alpha = np.uint8(255) * ~find_transparent_pixels(index, depths)
        Image.fromarray(np.dstack([compute_colors(points), alpha])).save(directory / f"{index:02}.png")
        frames.append({"file_path": f"{index:02}", "transform_matrix": pose.tolist()})
        surface_points.append(points[depths < 30][::13])
    (directory / "transforms.json").write_text(json.dumps({"fl_x": SIDE, "frames": frames}))
    points = np.concatenate(surface_points)
    colors = compute_colors(points)
    if cloud == "random":
        points, colors = generator.uniform(-2, 2, points.shape), generator.permutation(colors)
    if cloud:
        vertices = np.rec.fromarrays([*points.T, *colors.T], names="x,y,z,red,green,blue")
        PlyData([PlyElement.describe(vertices, "vertex")]).write(directory / "points3d.ply")


@pytest.mark.parametrize(
    ("find_transparent_pixels", "cloud"),
    [
        *((find, cloud) for find in (find_moving_object, find_rare_object) for cloud in ("surface", "random", None)),
        (find_vehicle_hood, "surface"),
        (find_lens_outline, "surface"),
    ],
)
def test_alpha_that_hides_scene_is_mask(tmp_path, find_transparent_pixels, cloud):
    write_scene(tmp_path, find_transparent_pixels, True, cloud)
    views = load_scene(tmp_path, SIDE).views
    is_visible = torch.from_numpy(~find_transparent_pixels(5, None))
    expected_colors = torch.from_numpy(compute_colors(trace_view(5, True)[1]))
    assert not any(view.has_transparency for view in views) and torch.equal(views[5].alpha_mask, is_visible.float())
    assert torch.equal(views[5].pixels[:3].permute(1, 2, 0)[is_visible], expected_colors[is_visible])


@pytest.mark.parametrize("cloud", ["surface", "random", None])
@pytest.mark.parametrize(
    ("find_transparent_pixels", "has_floor"),
    [(find_empty_space, False), (find_empty_space, True), (find_all_but_sphere, True)],
    ids=["blender", "sky", "removed background"],
)
def test_alpha_of_background_is_transparency(tmp_path, find_transparent_pixels, has_floor, cloud):
    write_scene(tmp_path, find_transparent_pixels, has_floor, cloud)
    assert all(view.has_transparency for view in load_scene(tmp_path, SIDE).views)


def test_uncached_images_get_same_mask(tmp_path, monkeypatch):
    write_scene(tmp_path, find_moving_object, True, "surface")
    cached_views = load_scene(tmp_path, 32).views
    monkeypatch.setattr(image_loading, "MAX_CACHED_BYTES", 0)
    for view, cached_view in zip(load_scene(tmp_path, 32).views, cached_views):
        assert len(view.pixels) == 4 and torch.equal(view.pixels, cached_view.pixels)
