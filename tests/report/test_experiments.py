"""The files in experiments/, and benchmarks/full_size.py. See test_real_hosts.py for the real trainers' settings."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("pycolmap")

from gs_addons.cli import main
from gs_addons.commands import compare
from gs_addons.datasets.demo_files import write_demo
from gs_addons.report.experiment import read_experiment

ROOT = Path(__file__).parents[2]
ROW_COUNTS = {"sharpgs": 9, "sharpgs-ablation": 7, "denoising-gs": 5, "denoising-gs-ablation": 9}
CHECKOUTS = {
    "gaussian-splatting": "vanilla-2024",
    "mip-splatting": "mip-splatting",
    "Pixel-GS": "pixel-gs",
    "3dgs-mcmc": "3dgs-mcmc",
}
SCHEDULE = "--densify_from_iter=10 --densify_until_iter=30 --densification_interval=12"


def plan_flags(monkeypatch, name, *arguments):
    """Return the trainer's arguments by (scene, row name), as `compare` plans them."""
    planned = {}

    class RecordingTrainer:
        def __init__(self, *_):
            pass

        def plan_job(self, scene_name, _, __, variant, ___, flags):
            planned[scene_name, variant.name] = " ".join(flags)
            return compare.Job(scene_name, variant.name, 0, Path(), None)

    monkeypatch.setattr(compare, "ExternalTrainer", RecordingTrainer)
    monkeypatch.setattr(compare, "run_jobs", lambda *_: sys.exit())
    path = ROOT / "experiments" / f"{name}.toml"
    for scene in (scene for scenes in read_experiment(path).groups.values() for scene in scenes):
        scene.mkdir(parents=True, exist_ok=True)
    with pytest.raises(SystemExit):
        main(["compare", "--experiment", str(path), "--device=cpu", *arguments])
    return planned


@pytest.mark.parametrize("name", ROW_COUNTS)
def test_experiment_plans_every_row_on_every_scene(monkeypatch, tmp_path, name):
    monkeypatch.chdir(tmp_path)
    assert len(plan_flags(monkeypatch, name)) == ROW_COUNTS[name] * (13 if "sharpgs" in name else 11)


def test_flags_apply_to_their_scene_or_group_if_only_some_scenes_are_selected(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    flags = plan_flags(monkeypatch, "denoising-gs", "360_v2/room", "tandt/truck")
    assert flags["room", "Denoising-GS"] == "-r 2 --config configs/room.json --init_type sfm --iterations 35000"
    assert flags["truck", "Denoising-GS"] == "--config configs/truck.json --init_type sfm"
    assert (flags["room", "3DGS"], flags["truck", "3DGS"], len(flags)) == ("-r 2", "", 10)


@pytest.fixture
def checkouts(monkeypatch, tmp_path):
    if not os.environ.get("GS_ADDONS_HOSTS"):
        pytest.skip("GS_ADDONS_HOSTS is not set")
    ignored = shutil.ignore_patterns(".git", "submodules", "SIBR_viewers", "assets", "docs", "media", "output")
    for name, source in CHECKOUTS.items():
        shutil.copytree(Path(os.environ["GS_ADDONS_HOSTS"], source), tmp_path / name, ignore=ignored)
    (tmp_path / "mip-splatting" / "open3d.py").touch()  # it is imported but not used
    write_demo(tmp_path / "tandt" / "truck")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", ROW_COUNTS)
def test_experiment_runs_on_real_trainers(checkouts, name):
    settings = ["--addons-set=attenuation.every=12"] * ("sharpgs" in name)
    options = f"--experiment={ROOT}/experiments/{name}.toml", "--iterations=48", f"--flags={SCHEDULE}", "--output=out"
    assert main(["compare", "tandt/truck", *options, *settings]) == 0
    psnrs = [run["psnr"] for run in json.loads(Path("out/results.json").read_text())["runs"]]
    assert len(set(psnrs)) == ROW_COUNTS[name]  # each row's settings change the result


def test_full_size_benchmark_resumes_step_by_step(checkouts):
    command = [sys.executable, ROOT / "benchmarks/full_size.py", "tandt", "--names=truck", "--iterations=30"]
    command += ["--trainer=gaussian-splatting", "--mcmc=3dgs-mcmc", "--device=cpu"]
    assert b"6 runs remain" in subprocess.check_output([*command, "--steps=1"])
    assert b"0 runs remain, and 0 have failed" in subprocess.check_output([*command, "--steps=6"])
