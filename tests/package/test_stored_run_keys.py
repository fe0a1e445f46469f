"""Scene digests and run keys must match those in files that commit 10f5347 wrote for a COLMAP scene.

That commit wrote `fixtures/colmap_run` from `write_colmap_scene`: a finished run of TRAIN_FLAGS (with `scene_folder`
made relative), the same run interrupted in iteration 25, and PRUNE_FLAGS on its model interrupted in iteration 9.
"""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest
import torch

pytest.importorskip("pycolmap")

from gs_addons.cli import main
from gs_addons.datasets import images
from gs_addons.pruning import job as pruning_job
from gs_addons.pruning.fine_tuning import PruneConfig
from gs_addons.trainer.settings import RUN_KEY_FIELDS, TrainerConfig

FIXTURES = Path(__file__).parents[1] / "fixtures" / "colmap_run"
TRAIN_FLAGS = "train scene --iterations 30 --max-gaussians 60 --sh-degree 0 --addons sharp --device cpu --output"
PRUNE_FLAGS = "prune finished --keep 0.5 --fine-tune 12 --device cpu --output"
COMMANDS = {
    "train": [*TRAIN_FLAGS.split(), "interrupted"],
    "finished": [*TRAIN_FLAGS.split(), "finished"],
    "prune": [*PRUNE_FLAGS.split(), "pruned.ply"],
}


def write_colmap_scene(directory):
    """Write the same bytes on every platform. Distorted images are uniform, so resampling cannot round differently."""
    (directory / "images").mkdir(parents=True)
    (directory / "sparse").mkdir()
    for index in range(6):
        pixels = bytes(60 + 20 * index if index % 2 else (offset + 9 * index) % 96 * 2 for offset in range(32 * 24 * 3))
        (directory / "images" / f"{index}.ppm").write_bytes(b"P6 32 24 255\n" + pixels)
    tables = {
        "cameras": ["1 PINHOLE 32 24 30 31 16 12", "2 OPENCV 32 24 30 31 16 12 -0.125 0.03125 0 0"],
        "images": [f"{i + 1} 1 0 0 0 {i / 4 - 0.5} {i % 3 / 4} 4 {i % 2 + 1} {i}.ppm\n" for i in range(6)],
        "points3D": [f"{i + 1} {i % 8 / 2 - 2} {i // 8 / 2 - 1} {i % 3 / 4} {6 * i} 128 64 0" for i in range(40)],
    }
    for name, lines in tables.items():
        (directory / "sparse" / f"{name}.txt").write_bytes("\n".join([*lines, ""]).encode())


@pytest.fixture(autouse=True)
def stored_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_colmap_scene(tmp_path / "scene")
    for name in ("finished", "interrupted"):
        shutil.copytree(FIXTURES / name, name)
    shutil.copy(FIXTURES / "prune_checkpoint.pt", ".pruned.ply.checkpoint.pt")


@pytest.mark.parametrize("name", COMMANDS)
def test_stored_run_is_resumed_or_reused(name, caplog):
    assert main(COMMANDS[name]) == 0
    assert ("already contains this run" if name == "finished" else "resuming from") in caplog.text


@pytest.mark.parametrize("name", COMMANDS)
@pytest.mark.parametrize("field", [b"centre=", b"parameters="])
def test_stored_run_is_rejected_if_camera_serialization_changes(name, field, monkeypatch, capsys):
    serialize = images._serialize_pinhole
    monkeypatch.setattr(images, "_serialize_pinhole", lambda pinhole: serialize(pinhole).replace(field, b"renamed="))
    assert main(COMMANDS[name]) == 2
    error = capsys.readouterr().err
    assert "different images, cameras or points" in error or "does not match the images" in error


def test_train_run_key_equals_stored_key_and_covers_every_config_field():
    assert main(COMMANDS["train"]) == 0
    expected = torch.load(FIXTURES / "interrupted" / "checkpoint.pt", weights_only=True)["run"]
    assert json.loads(Path("interrupted", "metrics.json").read_text())["settings"] == {**expected, "all_views": False}
    assert set(RUN_KEY_FIELDS.values()) == {field.name for field in dataclasses.fields(TrainerConfig)}


def test_prune_run_key_equals_stored_key_and_covers_every_config_field(monkeypatch):
    run_keys = []
    monkeypatch.setattr(pruning_job, "read_checkpoint", lambda _, run_key: run_keys.append(run_key))
    assert main(COMMANDS["prune"]) == 0
    stored = torch.load(FIXTURES / "prune_checkpoint.pt", weights_only=True)["run"]
    assert run_keys == [{**stored, "max_size": None, "keep_floaters": False}]  # keys added after the fixture
    # The SH degree follows from "model" and "max_size".
    assert {field.name for field in dataclasses.fields(PruneConfig)} - run_keys[0].keys() == {"sh_degree"}
