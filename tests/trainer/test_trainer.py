"""The `train` command."""

import json
import os
import shutil
import signal

import pytest
import torch

pytest.importorskip("pycolmap")

from harness import PAPER_SHARP_HOOKS
from PIL import Image
from plyfile import PlyData
from scenes import colmap_original, run_cli, scene  # noqa: F401

from gs_addons.trainer import loop

FAST_FLAGS = "--addons", PAPER_SHARP_HOOKS, "--iterations", 120, "--max-side", 48, "--max-gaussians", 1200
FAST_FLAGS += "--device", "cpu"


def read_metrics(directory):
    return json.loads((directory / "metrics.json").read_text())


@pytest.fixture(scope="module")
def trained_directory(colmap_original, tmp_path_factory):
    output = tmp_path_factory.mktemp("out")
    flags = *FAST_FLAGS, "--iterations", 300
    assert run_cli("train", colmap_original, *flags, "--output", output) == 0
    return output


def test_train_writes_metrics_previews_and_standard_ply(trained_directory):
    metrics = read_metrics(trained_directory)
    assert metrics["psnr"] > 20 and metrics["ssim"] > 0.6 and metrics["lpips"] is None and metrics["seconds"] > 0
    assert 1100 < metrics["gaussians"] <= metrics["peak_gaussians"] <= 1200
    assert metrics["hooks"]["BlurDensifier"]["picked"]
    ply = PlyData.read(trained_directory / "point_cloud.ply")
    numbered = [f"{name}_{i}" for name, count in (("f_dc", 3), ("f_rest", 45)) for i in range(count)]
    trailing_fields = ["opacity", "scale_0", "scale_1", "scale_2", "rot_0", "rot_1", "rot_2", "rot_3"]
    assert ply["vertex"].data.dtype == [
        (name, "<f4") for name in ["x", "y", "z", "nx", "ny", "nz", *numbered, *trailing_fields]
    ]
    assert (ply.text, ply.byte_order, ply["vertex"].count) == (False, "<", metrics["gaussians"])
    assert Image.open(trained_directory / "view_0.png").size == (3 * 48, 36 + 16)
    assert sorted(path.name for path in trained_directory.iterdir()) == [
        "gs_addons_run.json",
        "metrics.json",
        "point_cloud.ply",
        "view_0.png",
        "view_1.png",
    ]


@pytest.mark.parametrize(
    "flags",
    [
        ["--addons", "sharp+denoise"],
        ["--addons", "denoise", "--densify", "mcmc"],
        ["--addons", "none", "--densify", "mcmc"],
    ],
)
def test_train_resumes_bit_exactly_after_sigint(monkeypatch, tmp_path, capsys, flags):
    assert run_cli("train", *FAST_FLAGS, *flags, "--output", tmp_path / "uninterrupted") == 0
    select_view = loop.select_view

    def select_or_interrupt(views, iteration, seed):
        if iteration == 37:
            os.kill(os.getpid(), signal.SIGINT)
        return select_view(views, iteration, seed)

    monkeypatch.setattr(loop, "select_view", select_or_interrupt)
    resumed_directory = tmp_path / "resumed"
    assert run_cli("train", *FAST_FLAGS, *flags, "--output", resumed_directory) == 130
    assert run_cli("train", *FAST_FLAGS, *flags, "--seed", 1, "--output", resumed_directory) == 2
    assert "is from a run with seed 0" in capsys.readouterr().err
    assert run_cli("train", *FAST_FLAGS, *flags, "--output", resumed_directory) == 0
    assert (resumed_directory / "point_cloud.ply").read_bytes() == (
        tmp_path / "uninterrupted" / "point_cloud.ply"
    ).read_bytes()
    assert not (resumed_directory / "checkpoint.pt").exists()


def test_train_succeeds_with_one_iteration_and_one_gaussian(tmp_path):
    flags = "--iterations", 1, "--max-side", 5, "--max-gaussians", 1, "--addons", "sharp+denoise"
    assert run_cli("train", *flags, "--output", tmp_path) == 0
    assert read_metrics(tmp_path)["gaussians"] == 1


def test_train_replaces_existing_files_only_with_overwrite(trained_directory, colmap_original, tmp_path, capsys):
    output, flags = (
        shutil.copytree(trained_directory, tmp_path / "out"),
        ("train", colmap_original, *FAST_FLAGS, "--iterations"),
    )
    model = (output / "point_cloud.ply").read_bytes()
    assert [run_cli(*flags, count, "--output", output) for count in (300, 2)] == [0, 2]
    assert "finished run with iterations 300" in capsys.readouterr().err
    (output / "metrics.json").unlink()
    assert run_cli(*flags, 300, "--output", output) == 2 and (output / "point_cloud.ply").read_bytes() == model
    assert (
        run_cli(*flags, 2, "--output", output, "--overwrite") == 0
        and read_metrics(output)["settings"]["iterations"] == 2
    )


def test_train_writes_model_when_checkpoint_write_fails(monkeypatch, tmp_path, caplog):
    monkeypatch.setattr("gs_addons.trainer.session._CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(torch, "save", lambda *_: (_ for _ in ()).throw(OSError(28, "No space left on device")))
    assert run_cli("train", *FAST_FLAGS, "--iterations", 3, "--output", tmp_path) == 0
    assert "No space left" in caplog.text and (tmp_path / "point_cloud.ply").exists()


def test_images_without_poses_and_model_file_outputs_are_rejected_before_training(scene, tmp_path, capsys):
    assert run_cli("train", scene / "images", "--output", tmp_path / "out") == 2
    assert "colmap automatic_reconstructor" in capsys.readouterr().err
    for name in ("model.sog", "model.PLY", "model.splat"):
        assert run_cli("train", scene, "--output", tmp_path / name) == 2
        assert "must be a directory" in capsys.readouterr().err and not (tmp_path / name).exists()


def test_all_views_trains_on_every_image_and_reports_no_held_out_figure(scene, tmp_path, capsys, monkeypatch):
    names, render_model = set(), loop.render_model
    monkeypatch.setattr(
        loop, "render_model", lambda model, view: names.add(view.image_name) or render_model(model, view)
    )
    flags = "train", scene, "--addons=none", "--iterations=16", "--max-side=16", "--output", tmp_path / "out"
    assert run_cli(*flags, "--all-views") == 0 and len(names) == len(list((scene / "images").iterdir()))
    assert run_cli("prune", tmp_path / "out", "--fine-tune=0") == 0
    output = capsys.readouterr().out
    assert "Training views: PSNR" in output and "seen in training" in output and "eld out" not in output
    assert run_cli(*flags) == run_cli("compare", "--run", "a", tmp_path / "out", "--output", tmp_path / "report") == 2
