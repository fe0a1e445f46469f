"""Loading COLMAP and transforms.json scenes, including variants and invalid input."""

import json
import math
import shutil
import unicodedata

import pytest
import torch

pycolmap = pytest.importorskip("pycolmap")

import numpy as np
from PIL import Image
from plyfile import PlyData, PlyElement
from scenes import colmap_original, run_cli, scene  # noqa: F401

from gs_addons import AddonsError
from gs_addons.datasets import images as image_loading
from gs_addons.datasets.loading import load_scene
from gs_addons.trainer.model import Gaussians, create_initial_values
from gs_addons.trainer.rendering import render_model

NERFSTUDIO_CAMERA = {
    "camera_model": "OPENCV",
    "fl_x": 121.6,
    "fl_y": 121.6,
    "cx": 64,
    "cy": 48,
    "w": 128.0,
    "h": 96,
    "k1": 0,
}


def test_every_eighth_view_by_name_is_held_out(colmap_original):
    loaded = load_scene(colmap_original, 32)
    assert [view.image_name for view in loaded.test_views] == ["view_00.png", "view_24.png"]
    assert len(loaded.train_views) == 14 and not set(loaded.train_views) & set(loaded.test_views)
    assert loaded.views[0].intrinsics[:2].flatten().tolist() == pytest.approx([30.4, 0, 16, 0, 30.4, 12])


def edit_text(path, old, new):
    path.write_text(path.read_text().replace(old, new), newline="")


def convert_to_binary(scene):
    pycolmap.Reconstruction(str(scene / "sparse" / "0")).write_binary(str(scene / "sparse"))
    shutil.rmtree(scene / "sparse" / "0")


def create_camera_setter(line):
    return lambda scene: (scene / "sparse" / "0" / "cameras.txt").write_text(f"1 {line}\n")


def convert_to_crlf(scene):
    for path in (scene / "sparse" / "0").iterdir():
        edit_text(path, "\n", "\r\n")


def move_to_unicode_subdirectory(scene):
    (scene / "images" / "été").mkdir()
    for path in list((scene / "images").glob("*.png")):
        path.rename(scene / "images" / "été" / f"{path.stem}.PNG")
    edit_text(scene / "sparse" / "0" / "images.txt", "view_", "été\\view_")
    edit_text(scene / "sparse" / "0" / "images.txt", ".png", ".PNG")


def add_opaque_alpha(scene):
    for path in (scene / "images").iterdir():
        Image.open(path).convert("RGBA").save(path)


def add_spaces_to_names(scene):
    for path in list((scene / "images").iterdir()):
        path.rename(path.with_name(path.name.replace("view_", "my view (1) ")))
    edit_text(scene / "sparse/0/images.txt", "view_", "my view (1) ")


def rename_to_uppercase_nfd(scene):
    for path in list((scene / "images").iterdir()):
        path.rename(path.with_name(unicodedata.normalize("NFD", f"É{path.name.upper()}")))
    edit_text(scene / "sparse/0/images.txt", "view_", "éview_")


def add_bom_and_strip_blank_lines(scene):
    for path in (scene / "sparse" / "0").iterdir():
        path.write_text("# a comment\n" + path.read_text().replace("\n\n", " \n").strip(), encoding="utf-8-sig")


def add_tracks(scene):
    edit_text(scene / "sparse/0/images.txt", "\n\n", "\n1.5 2.5 -1 3.5 4.5 7 1.0 1.0 -1 2.0 2.0 -1\n")
    edit_text(scene / "sparse/0/points3D.txt", " 0\n", " 0.3 1 1 2 1\n")


def convert_to_transforms(scene, shared=None, per_frame=None, name="transforms.json", points=True, suffix=".png"):
    loaded, flip = load_scene(scene, 64), torch.tensor([1, -1, -1, 1])
    shutil.rmtree(scene / "sparse")
    frames = [
        {
            "file_path": f"./images/{view.image_name[:-4]}{suffix}",
            "transform_matrix": (view.world_to_camera.double().inverse() * flip).tolist(),
            **(per_frame or {}),
        }
        for view in reversed(loaded.views)
    ]
    contents = {**(NERFSTUDIO_CAMERA if shared is None else shared), "frames": frames}
    if points:
        columns = [*loaded.points.T.numpy(), *(255 * loaded.colors.T).round().byte().numpy()]
        cloud = np.rec.fromarrays(columns, names="x,y,z,red,green,blue")
        PlyData([PlyElement.describe(cloud, "vertex")]).write(scene / "sparse pc.ply")
        contents["ply_file_path"] = "sparse pc.ply"
    (scene / name).write_text(json.dumps(contents), encoding="utf-8-sig")


def write_raw_transforms(scene, text):
    convert_to_transforms(scene)
    (scene / "transforms.json").write_text(text)


def convert_to_blender(scene):
    convert_to_transforms(scene, {"camera_angle_x": 2 * math.atan(32 / 60.8)}, name="transforms_train.json", suffix="")


@pytest.mark.parametrize(
    "modify_scene",
    [
        convert_to_binary, convert_to_crlf, move_to_unicode_subdirectory, add_opaque_alpha, add_spaces_to_names,
        rename_to_uppercase_nfd, add_bom_and_strip_blank_lines, add_tracks, convert_to_transforms, convert_to_blender,
        lambda scene: convert_to_transforms(scene, {}, NERFSTUDIO_CAMERA),
        create_camera_setter("SIMPLE_PINHOLE 256 192 243.2 128 96"),
        create_camera_setter("OPENCV 64 48 60.8 60.8 32 24 0 0 0 0"),
    ],
)  # fmt: skip
def test_equivalent_scene_variants_load_identically(scene, modify_scene):
    expected = load_scene(scene, 64)
    modify_scene(scene)
    actual = load_scene(scene, 64)
    assert (
        torch.equal(actual.points, expected.points)
        and torch.equal(actual.colors, expected.colors)
        and len(actual.views) == 16
    )
    for view, expected_view in zip(actual.views, expected.views):
        assert torch.equal(view.pixels, expected_view.pixels)
        assert torch.allclose(view.full_proj_transform, expected_view.full_proj_transform, atol=1e-5)


def test_grayscale_16bit_and_alpha_images_load_as_uint8(scene):
    gray = np.arange(48 * 64).reshape(48, 64) % 256
    first, second, third = sorted((scene / "images").iterdir())[:3]
    Image.fromarray(gray.astype(np.uint8)).save(first)
    Image.fromarray((257 * gray).astype(np.uint16)).save(second)
    Image.fromarray(np.stack([gray] * 4, 2).astype(np.uint8)).save(third)
    for view in load_scene(scene, 64).views[:3]:
        assert torch.equal(
            view.pixels.long(), torch.from_numpy(gray).expand(4 if view.image_name == third.name else 3, -1, -1)
        )


@pytest.mark.parametrize(
    ("modify_scene", "flags", "message"),
    [
        (shutil.rmtree, [], "does not exist"),
        (lambda scene: shutil.rmtree(scene / "sparse"), [], "has no camera poses"),
        (lambda scene: (scene / "sparse/0/images.txt").unlink(), [], "cannot read the COLMAP model"),
        (lambda scene: (scene / "sparse/0/points3D.txt").write_text(""), [], "has no 3D points"),
        (lambda scene: shutil.rmtree(scene / "images"), [], "16 of the 16 posed images are missing"),
        (lambda scene: (scene / "images/view_03.png").write_text("x"), [], "cannot read the image"),
        (create_camera_setter("PINHOLE 48 64 60 60 24 32"), [], "is 64×48 but its camera is 48×64"),
        (create_camera_setter("PINHOLE 64 48 0 60 32 24"), [], "focal length of 0 or less"),
        (create_camera_setter("PINHOLE 64 48 60,8 60,8 32 24"), [], "cameras.txt, line 1: could not convert"),
        (create_camera_setter("PINHOLE 64 48 60"), [], "PINHOLE does not have 1 parameters"),
        (lambda scene: edit_text(scene / "sparse/0/images.txt", " 1 view_03", " 9 view_03"), [], "a known camera"),
        (lambda scene: convert_to_transforms(scene, {**NERFSTUDIO_CAMERA, "k4": 0.1}), [], "OPENCV has no k4"),
        (
            lambda scene: convert_to_transforms(scene, {**NERFSTUDIO_CAMERA, "camera_model": "ORTHOPHOTO"}),
            [],
            "no single center",
        ),
        (lambda scene: convert_to_transforms(scene, {}), [], "neither fl_x nor camera_angle_x"),
        (lambda scene: convert_to_transforms(scene, per_frame={"transform_matrix": [[1]]}), [], "not 4×4"),
        (lambda scene: write_raw_transforms(scene, "{}"), [], "missing key 'frames'"),
        (lambda scene: write_raw_transforms(scene, "{\n,"), [], "line 2"),
        (
            lambda scene: (convert_to_transforms(scene), (scene / "sparse pc.ply").unlink()),
            [],
            "cannot read the point cloud",
        ),
        (lambda scene: (scene / "images/view_03.png").write_bytes(b"P5 90000 67500 255 "), [], "over the limit"),
        (None, ["--addons", "shrap"], "unknown preset 'shrap'"),
        (None, ["--iterations", 0], "--iterations must be"),
        (None, ["--iterations", "many"], "--iterations must be a whole number"),
        (None, ["--sh-degree", 4], "--sh-degree must be a whole number from 0 to 3"),
        (None, ["--max-gaussians", -5], "--max-gaussians must be"),
        (None, ["--densify", "mcmc"], "add --max-gaussians"),
        (None, ["--device", "tpu"], "--device 'tpu' is unavailable"),
        (None, ["--output", __file__], "is a file"),
    ],
)
def test_invalid_input_prints_one_error_line_before_training(scene, tmp_path, capfd, modify_scene, flags, message):
    if modify_scene:
        modify_scene(scene)
    assert run_cli("train", scene, "--output", tmp_path / "out", *flags) == 2
    (line,) = capfd.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "out").exists()


def compute_sky_color(rays):
    return 0.5 + 0.45 * (4 * torch.nn.functional.normalize(rays, dim=-1)).sin()


def assert_scene_is_undistorted(scene, model):
    """Write images whose color encodes each pixel's ray direction, and check the directions after loading."""
    pixels = torch.cartesian_prod(torch.arange(48.0), torch.arange(64.0)).flip(1).double() + 0.5
    rays = torch.from_numpy(model.cam_ray_from_img(pixels.numpy())).view(48, 64, 3)
    for path in (scene / "images").iterdir():
        Image.fromarray((255 * compute_sky_color(rays)).round().byte().numpy()).save(path)
    views = load_scene(scene, 64).views
    for view in views[: len(views) // 16]:
        x, y = torch.meshgrid(*(torch.arange(side) + 0.5 for side in view.size), indexing="xy")
        rotation = view.world_to_camera[:3, :3] @ views[0].world_to_camera[:3, :3].T
        expected = compute_sky_color(
            torch.stack([x, y, torch.ones_like(x)], 2) @ view.intrinsics.inverse().T @ rotation
        )
        assert (view.original_image.permute(1, 2, 0) - expected).abs().mean() < 0.01


@pytest.mark.parametrize("name", sorted(set(pycolmap.CameraModelId.__members__) - {"INVALID"}))
def test_every_colmap_camera_model_is_undistorted(scene, name):
    camera = pycolmap.Camera.create_from_model_name(1, name, 60.0, 64, 48)
    values = camera.params.copy()
    values[camera.extra_params_idxs()[:1] * (name != "EQUIRECTANGULAR")] = 0.3
    camera.params = values
    create_camera_setter(f"{name} 64 48 {' '.join(map(str, values))}")(scene)
    assert_scene_is_undistorted(scene, camera)


@pytest.mark.parametrize(
    ("keys", "name", "values"),
    [
        ({"k1": -0.2, "p2": 0.02}, "OPENCV", [-0.2, 0, 0, 0.02]),
        ({"distortion_params": [-0.2, 0, 0, 0, 0, 0.02]}, "OPENCV", [-0.2, 0, 0, 0.02]),
        ({"is_fisheye": True, "k1": 0.1, "k4": 0.3}, "OPENCV_FISHEYE", [0.1, 0, 0, 0.3]),
    ],
)
def test_nerfstudio_cameras_are_undistorted_and_missing_images_skipped(scene, caplog, keys, name, values):
    convert_to_transforms(scene, {**NERFSTUDIO_CAMERA, **keys})
    assert_scene_is_undistorted(
        scene, pycolmap.Camera(model=name, width=64, height=48, params=[60.8, 60.8, 32, 24, *values])
    )
    (scene / "images" / "view_03.png").unlink()
    assert len(load_scene(scene, 64).views) == 15 and "1 of the 16 posed images are missing" in caplog.text


def test_georeferenced_scene_uses_local_origin_and_stores_offset(scene, tmp_path):
    near, translation = load_scene(scene, 64), np.array([5e5, 4e6, 100])
    model = pycolmap.Reconstruction(str(scene / "sparse" / "0"))
    model.transform(pycolmap.Sim3d(1.0, pycolmap.Rotation3d(), translation))
    model.write_binary(str(scene / "sparse" / "0"))
    far = load_scene(scene, 64)
    assert np.abs(far.points.numpy() + far.origin - translation - near.points.numpy()).max() < 1e-4
    assert run_cli("train", scene, "--iterations", 100, "--max-side", 32, "--output", tmp_path / "out") == 0
    assert run_cli("prune", tmp_path / "out", "--fine-tune", 5) == 0
    assert "offsety 4000000.0" in PlyData.read(tmp_path / "out" / "point_cloud_pruned.ply").comments


def test_off_center_principal_point_renders_crop_of_centered_image(scene):
    expected = load_scene(scene, 64)
    for path in (scene / "images").iterdir():
        Image.open(path).crop((6, 4, 64, 48)).save(path)
    create_camera_setter("PINHOLE 58 44 60.8 60.8 26 20")(scene)
    model = Gaussians(create_initial_values(expected.points, expected.colors, 0, 0.5, 0.3), 1.0, torch.device("cpu"))
    full_image, cropped = (render_model(model, loaded.views[0]).image for loaded in (expected, load_scene(scene, 64)))
    assert (
        (full_image[:, 4:, 6:] - cropped).abs().mean() < 0.002 < (full_image[:, 2:-2, 3:-3] - cropped).abs().mean() / 10
    )


def test_transforms_alpha_is_transparency_and_mask_path_is_mask(scene):
    for path in (scene / "images").iterdir():
        Image.new("RGBA", (64, 48), (200, 100, 50, 0)).save(path)
    Image.fromarray(np.tile(np.arange(128) >= 64, (96, 1)).astype(np.uint8)).save(scene / "mask.png")
    convert_to_transforms(scene, per_frame={"mask_path": "mask.png"})
    view = load_scene(scene, 64).views[0]
    assert not view.original_image.any()
    assert view.alpha_mask[0].tolist() == [0] * 32 + [1] * 32


def test_scene_without_points_trains_from_random_initialization(scene, tmp_path):
    convert_to_transforms(scene, points=False)
    flags, psnrs = ("--max-side", 48, "--max-gaussians", 4000, "--sh-degree", 0), []
    for iteration_count in (1, 200):
        output = tmp_path / str(iteration_count)
        assert run_cli("train", scene, *flags, "--iterations", iteration_count, "--output", output) == 0
        psnrs.append(json.loads((output / "metrics.json").read_text())["psnr"])
    assert psnrs[1] > psnrs[0] + 1  # the gain is about 2.2 dB, and varies by 0.2 dB between processors


def test_images_load_lazily_above_cache_limit_and_view_count_is_limited(scene, monkeypatch):
    cached = load_scene(scene, 64)
    monkeypatch.setattr(image_loading, "MAX_CACHED_BYTES", 1000)
    views = load_scene(scene, 64).to(torch.device("cpu")).views
    assert all(torch.equal(view.pixels, other.pixels) for view, other in zip(views, cached.views))
    Image.new("RGB", (64, 48)).save(scene / "images" / "view_00.png")
    assert not views[0].pixels.any()
    monkeypatch.setattr(image_loading, "MAX_VIEWS", 15)
    with pytest.raises(AddonsError, match="16 posed images, over the limit of 15"):
        load_scene(scene, 64)


def test_threaded_loading_ignores_and_restores_pillow_pixel_limit(scene, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    assert len(load_scene(scene, 64).views) == 16 and Image.MAX_IMAGE_PIXELS == 10
