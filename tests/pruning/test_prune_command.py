import json
import os
import re
import shutil
import signal

import pytest
import torch

pytest.importorskip("pycolmap")

import numpy as np
from numpy.lib import recfunctions
from PIL import Image
from plyfile import PlyData, PlyElement
from scenes import colmap_original, run_cli  # noqa: F401
from scipy.spatial.transform import Rotation

from gs_addons.datasets.loading import load_scene
from gs_addons.engine.iteration_controller import IterationController
from gs_addons.model_io.ply import read_ply, write_ply
from gs_addons.pruning import job
from gs_addons.pruning.metadata import read_training_metadata
from gs_addons.trainer import loop

SIZE_FLAGS = "--max-side", 48


@pytest.fixture(scope="module")
def trained_directory(colmap_original, tmp_path_factory):
    output = tmp_path_factory.mktemp("out")
    flags = *SIZE_FLAGS, "--max-gaussians", 1200, "--iterations", 300, "--sh-degree", 1, "--addons", "none"
    assert run_cli("train", colmap_original, *flags, "--output", output) == 0
    return output


@pytest.fixture
def model(trained_directory, tmp_path):
    return shutil.copy(trained_directory / "point_cloud.ply", tmp_path / "model.ply")


@pytest.fixture
def prune(capsys):
    """A function that runs `prune` and returns the PSNR before, the PSNR after, and stdout."""

    def run_prune(*arguments):
        capsys.readouterr()
        assert run_cli("prune", *arguments) == 0, capsys.readouterr().err
        text = capsys.readouterr().out
        return [*map(float, re.findall(r"PSNR ([\d.]+)", text)), text]

    return run_prune


def test_prune_finds_scene_from_run_directory_and_fine_tuning_recovers_psnr(trained_directory, tmp_path, prune):
    metrics = json.loads((trained_directory / "metrics.json").read_text())
    before, untuned, text = prune(trained_directory, "--keep", "25%", "--fine-tune", 0, "--output", tmp_path)
    _, tuned, _ = prune(trained_directory, "--keep", "0.3k", "--fine-tune", 150, "--output", tmp_path, "--sh-degree", 0)
    assert (
        before == pytest.approx(metrics["psnr"], abs=0.01)
        and tuned > max(untuned + 1, before - 1)
        and "held out" in text
    )
    first, second = (read_ply(tmp_path / f"point_cloud_pruned{suffix}.ply") for suffix in ("", "_2"))
    assert (len(first["xyz"]), second["f_rest"].shape) == (round(metrics["gaussians"] / 4), (300, 0, 3))


def test_edits_are_preserved_unless_metrics_describe_model(trained_directory, tmp_path, prune, monkeypatch):
    directory, counts = shutil.copytree(trained_directory, tmp_path / "run"), []
    monkeypatch.setattr(job, "preserve_edits", lambda model, views: counts.append(len(model)) or list(views))
    values = read_ply(directory / "point_cloud.ply")
    write_ply(directory / "point_cloud_cropped.ply", {name: tensor[1:] for name, tensor in values.items()})
    write_ply(directory / "point_cloud_recolored.ply", {**values, "f_dc": values["f_dc"] + 0.01})
    for suffix in ("", "_cropped", "_recolored"):
        prune(directory / f"point_cloud{suffix}.ply", "--keep", "100%", "--fine-tune", 0, "--keep-floaters")
    assert counts == [1199, 1200]


def test_prune_preserves_extra_fields_and_removes_non_finite_rows(model, colmap_original, prune, caplog):
    rows = PlyData.read(model, mmap=False)["vertex"].data
    rows = recfunctions.append_fields(rows, "label", np.arange(len(rows), dtype="i4"), usemask=False)
    rows["f_rest_2"][3], rows["x"][4] = np.nan, np.inf
    extra_element = PlyElement.describe(np.zeros(2, [("gain", "f4")]), "camera")
    PlyData([PlyElement.describe(rows, "vertex"), extra_element], comments=["up: z"]).write(model)
    prune(model, colmap_original, *SIZE_FLAGS, "--fine-tune", 10)
    pruned = PlyData.read(model.with_name("model_pruned.ply"))
    assert np.abs(rows["x"][pruned["vertex"]["label"]] - pruned["vertex"]["x"]).max() < 0.05
    assert (pruned.comments, pruned["camera"].count) == (["up: z"], 2) and "removed 2 Gaussians" in caplog.text


@pytest.mark.parametrize(("options", "suffix", "last_iteration"), [((), ".ply", 9), (("--max-size=9kB",), ".spz", 24)])
def test_prune_resumes_bit_exactly_after_sigint(
    model, colmap_original, tmp_path, monkeypatch, options, suffix, last_iteration
):
    flags = "prune", model, colmap_original, *SIZE_FLAGS, *options, "--fine-tune", 40, "--output"
    uninterrupted, resumed, select_view = tmp_path / f"a{suffix}", tmp_path / f"b{suffix}", loop.select_view
    assert run_cli(*flags, uninterrupted) == 0

    def select_or_interrupt(views, iteration, seed):
        if iteration == last_iteration:
            os.kill(os.getpid(), signal.SIGINT)
        return select_view(views, iteration, seed)

    monkeypatch.setattr(loop, "select_view", select_or_interrupt)
    assert [run_cli(*flags, resumed) for _ in range(2)] == [130, 0]
    assert resumed.read_bytes() == uninterrupted.read_bytes() and not list(tmp_path.glob(".*"))


@pytest.mark.parametrize(("suffix", "iterations"), [(".ply", 0), (".compressed.ply", 10), (".sog", 20), (".spz", 0)])
def test_max_size_is_met_within_three_percent(model, colmap_original, tmp_path, prune, suffix, iterations):
    output, flags = tmp_path / f"small{suffix}", ("--max-size", "16 kB", "--fine-tune", iterations)
    prune(model, colmap_original, *SIZE_FLAGS, *flags, "--output", output)
    assert 0.97 * 16_000 <= output.stat().st_size <= 16_000


@pytest.mark.parametrize(
    ("flags", "count", "sh_count"),
    [(("--max-size", "1GB"), 1200, 3), (("--max-size", "90kB", "--keep", "1k"), 1000, 0)],
)
def test_max_size_reduces_no_more_than_necessary(model, colmap_original, prune, flags, count, sh_count):
    prune(model, colmap_original, *SIZE_FLAGS, "--fine-tune", 0, "--keep-floaters", *flags)
    assert read_ply(model.with_name("model_pruned.ply"))["f_rest"].shape == (count, sh_count, 3)


@pytest.mark.parametrize("flags", [("--keep", "100%"), ("--max-size", "1MB")])
def test_conversion_needs_no_scene(model, prune, flags):
    (text,) = prune(model, *flags)
    assert "Nothing was cleaned" in text
    assert model.with_name("model_pruned.ply").read_bytes() == model.read_bytes()


def test_missed_final_count_gives_exit_status_3(model, colmap_original, monkeypatch):
    monkeypatch.setattr(IterationController, "_run_edit_stage", lambda *_: None)
    assert run_cli("prune", model, colmap_original, *SIZE_FLAGS, "--fine-tune", 3) == 3
    assert model.with_name("model_pruned.ply").exists() and model.with_name("model_pruned.ply.comparison.png").exists()


@pytest.mark.parametrize("has_images", [True, False])
def test_prune_accepts_3dgs_directory_with_and_without_images(model, colmap_original, tmp_path, prune, has_images):
    for iteration in (7, 30):
        (tmp_path / f"point_cloud/iteration_{iteration}").mkdir(parents=True)
    (tmp_path / "point_cloud/iteration_7/point_cloud.ply").touch()
    model.rename(tmp_path / "point_cloud/iteration_30/point_cloud.ply")
    source = str(colmap_original) if has_images else "C:\\gone"
    (tmp_path / "cfg_args").write_text(f"Namespace(source_path={source!r}, resolution=48, eval=True, f=print(1))")
    cameras = [
        {
            "rotation": view.world_to_camera[:3, :3].T.tolist(),
            "position": view.camera_center.tolist(),
            "img_name": view.image_name,
        }
        for view in load_scene(colmap_original, 64).views
    ]
    intrinsics = {"width": 64, "height": 48, "fx": 60.8, "fy": 60.8}
    (tmp_path / "cameras.json").write_text(json.dumps([{**camera, **intrinsics} for camera in cameras]))
    before, after, text = prune(tmp_path, "--keep", "1/2", "--fine-tune", 40)
    assert ("full model's renders" in text, before > 50) == (not has_images, not has_images) and after > 19
    assert (tmp_path / "point_cloud/iteration_30/point_cloud_pruned.ply").exists()


def test_prune_preserves_nerfstudio_coordinate_frame(model, colmap_original, prune, caplog):
    views, values = load_scene(colmap_original, 48).views, read_ply(model)
    centers = torch.stack([view.camera_center for view in views])
    up = -sum(view.world_to_camera[1, :3] for view in views)
    rotation = Rotation.align_vectors([[0, 0, 1]], up[None])[0]
    assert rotation.magnitude() < 0.02  # so the Gaussians need no rotation
    half_extent = (centers - centers.mean(0)).abs().max()
    values.update(xyz=(values["xyz"] - centers.mean(0)) / half_extent, scaling=values["scaling"] - half_extent.log())
    write_ply(model, values)
    before, after, _ = prune(model, colmap_original, *SIZE_FLAGS, "--fine-tune", 30)
    assert min(before, after) > 19 and "nerfstudio" in caplog.text
    assert read_ply(model.with_name("model_pruned.ply"))["xyz"].abs().max() < 1.1 * values["xyz"].abs().max()


def test_prune_reports_metrics_of_written_file(model, colmap_original, tmp_path, prune):
    pytest.importorskip("gsply")
    _, after, text = prune(model, colmap_original, *SIZE_FLAGS, "--fine-tune", 0, "--output", tmp_path / "a.spz")
    assert f"{(tmp_path / 'a.spz').stat().st_size / 1e6:.2f} MB" in text.splitlines()[1]
    assert prune(tmp_path / "a.spz", colmap_original, *SIZE_FLAGS, "--fine-tune", 0)[0] == after
    assert (tmp_path / "a_pruned.spz").exists()


def test_prune_preserves_transparency_on_any_background(tmp_path, prune):
    from gs_addons.datasets.demo import demo_scene
    from gs_addons.trainer.model import create_initial_values, create_trained_model
    from gs_addons.trainer.rendering import render_model

    points, views, frames = torch.randn(300, 3) / 3 + torch.tensor([0, 0, 0.55]), demo_scene(32).views[::3], []
    reference_model = create_trained_model(
        create_initial_values(points, 0.5 + 0.5 * (4 * points).sin(), 0, 0.9), 1, torch.device("cpu")
    )
    for view in views:
        black, white = (
            render_model(reference_model, view.replace_background(torch.full((3,), gray))).image.detach()
            for gray in (0.0, 1.0)
        )
        alpha = 1 - (white - black)[:1]
        pixels = torch.cat([black / alpha.clamp(min=1e-3), alpha]).clamp(0, 1).mul(255).byte().permute(1, 2, 0)
        Image.fromarray(pixels.numpy()).save(tmp_path / f"{view.image_name}.png")
        pose = view.world_to_camera.inverse() * torch.tensor([1, -1, -1, 1])
        frames.append({"file_path": view.image_name, "transform_matrix": pose.tolist()})
    (tmp_path / "transforms.json").write_text(json.dumps({"fl_x": 30.4, "frames": frames}))
    flags = "--iterations", 250, "--max-gaussians", 1000, "--sh-degree", 0, "--output", tmp_path / "out"
    assert run_cli("train", tmp_path, *flags) == 0
    before, after, _ = prune(tmp_path / "out", "--background", "white", "--fine-tune", 60)
    assert before > json.loads((tmp_path / "out" / "metrics.json").read_text())["psnr"] - 3 > 15
    assert after > before - 3


def test_prune_reports_invalid_input_without_modifying_files(model, colmap_original, tmp_path, capsys):
    values, contents = read_ply(model), model.read_bytes()
    write_ply(tmp_path / "swapped_axes.ply", {**values, "xyz": values["xyz"][:, [1, 0, 2]]})
    (tmp_path / "truncated.ply").write_bytes(contents[:5000])
    (tmp_path / "link.ply").symlink_to(model)
    for arguments, message in (
        ([tmp_path / "swapped_axes.ply", colmap_original], "in another coordinate frame"),
        ([tmp_path / "truncated.ply", colmap_original], "cannot read the model"),
        ([model], "pass the scene directory after the model"),
        ([model, "--output", tmp_path / "link.ply", "--overwrite"], "is the input"),
        ([model, "--output", tmp_path / "truncated.ply"], "exists"),
        ([model, "--output", tmp_path / "a.splat"], "nor a supported format"),
        ([model, "--max-size", "50kB"], "pruning needs its scene"),
        ([model, colmap_original, *SIZE_FLAGS, "--max-size", "100B"], "count of 1 and SH degree 0 needs"),
        ([model, colmap_original, *SIZE_FLAGS, "--max-size", "50kB", "--keep", "90%"], "or omit --keep"),
        ([model, "--keep", "150%"], "--keep must be"),
        ([model, "--keep", 1.5], "must be a whole number"),
    ):
        assert run_cli("prune", *arguments) == 2
        assert message in capsys.readouterr().err
    assert model.read_bytes() == contents and len(list(tmp_path.iterdir())) == 4


def test_cfg_args_with_bom_whitespace_and_invalid_utf8_is_parsed(tmp_path):
    (tmp_path / "cfg_args").write_bytes(b"\xef\xbb\xbf Namespace(model_path='caf\xe9', resolution=-2, eval=True)\r\n")
    metadata = read_training_metadata(tmp_path / "model.ply")
    assert (metadata.resolution, metadata.has_test_split) == (-2, True)
