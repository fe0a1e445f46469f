"""`compare --trainer`, on a small trainer with 3DGS's command line and directory layout."""

import json
import random
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
import torch

pytest.importorskip("pycolmap")

from filelock import FileLock
from harness import TRAINERS_DIRECTORY
from host_runs import write_host_run

from gs_addons.cli import main
from gs_addons.commands import compare
from gs_addons.common import seeding
from gs_addons.patching.script_flags import select_render_flags
from gs_addons.report.external_jobs import ExternalTrainer, _build_environment

ARGUMENT_CLASSES = """
class ModelParams:
    def __init__(self):
        self._source_path, self.eval, self.sh_degree = "", False, 3

class PipelineParams:
    def __init__(self):
        self.antialiasing = False
"""
TOY_OVERRIDES = """
import arguments
make_toy_parser = make_parser

def make_parser():
    parser = make_toy_parser()
    parser.add_argument("--source_path", required=True)
    parser.add_argument("--eval", action="store_true", required=True)
    parser.add_argument("--antialiasing", action="store_true")
    return parser

def save_model(model, options):
    directory = os.path.join(options.model_path, "point_cloud", f"iteration_{options.iterations}")
    os.makedirs(directory)
    with open(os.path.join(directory, "point_cloud.ply"), "w") as file:
        file.write(f"ply\\nelement vertex {len(model._xyz)}\\ncomment {random.random()}")
"""
RENDER_SCRIPT = """
import argparse, pathlib, gaussian_renderer
from PIL import Image

parser = argparse.ArgumentParser()
parser.add_argument("--model_path", type=pathlib.Path)
for flag in ("--skip_train", "--antialiasing"):
    parser.add_argument(flag, action="store_true", required=True)
(model,) = parser.parse_args().model_path.glob("point_cloud/*/point_cloud.ply")
for name, level in (("renders", 100), ("gt", 110)):
    directory = model.parents[2] / "test" / model.parent.name.replace("iteration", "ours") / name
    directory.mkdir(parents=True)
    gaussian_renderer.render()
    Image.new("RGB", (12, 12), (level,) * 3).save(directory / "00000.png")
"""
FAILING_HOOK = """
import os, gs_addons

class Crash(gs_addons.Hook):
    def after_step(self, run):
        print("CUDA out of memory", flush=True)
        os._exit(1)
"""


@pytest.fixture
def arguments(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for directory in ("my trainer/arguments", "garden/images", "room/images"):
        (tmp_path / directory).mkdir(parents=True)
    shutil.copy(TRAINERS_DIRECTORY / "vanilla_2023.py", "my trainer/train.py")
    (tmp_path / "my trainer/toy.py").write_text((TRAINERS_DIRECTORY / "toy.py").read_text() + TOY_OVERRIDES)
    (tmp_path / "my trainer/render.py").write_text(RENDER_SCRIPT)
    (tmp_path / "my trainer/gaussian_renderer.py").write_text("import time\ndef render(): time.sleep(0.02)")
    (tmp_path / "my trainer/arguments/__init__.py").write_text(ARGUMENT_CLASSES)
    return "compare", "garden", "--trainer=my trainer", "--device=cpu", "--iterations=12", "--flags=--antialiasing"


@pytest.fixture
def plan_jobs(monkeypatch):
    """Returns a function that returns the jobs of a command without running them."""

    def stop_command(jobs, devices):
        raise StopIteration(jobs, devices)

    def plan(*arguments):
        with pytest.raises(StopIteration) as stop:
            main(arguments)
        return stop.value.args

    monkeypatch.setattr(compare, "run_jobs", stop_command)
    monkeypatch.setattr(compare, "load_lpips", lambda device: None)
    return plan


def test_compare_passes_seed_evaluates_renders_and_continues_after_failed_run(arguments, tmp_path, capsys):
    (tmp_path / "crashing_hook.py").write_text(FAILING_HOOK)
    arguments += "--seeds=1", "--seed=5"
    assert main([*arguments, "--addons=crashing_hook:Crash", "--workers=2"]) == 1
    assert "failed: garden, crashing_hook:Crash, seed 5: CUDA out of memory" in capsys.readouterr().out
    results = json.loads((tmp_path / "out/results.json").read_text())
    (run,), (model_path,) = results["runs"], tmp_path.glob("out/scenes/garden/none*/*/point_cloud/*/*.ply")
    assert (run["name"], run["seed"], run["gaussians"], run["peak_gaussians"]) == ("none", 5, 320, 320)
    assert run["psnr"] == pytest.approx(20 * np.log10(25.5), abs=1e-3) and run["seconds"] > 0
    assert model_path.read_text().endswith(str(random.Random(5).random()))  # the script sets seed 0
    assert results["summary"][1]["psnr"] is None and 0 < run["fps"] <= 50
    assert run["model_bytes"] == model_path.stat().st_size and run["peak_memory_bytes"] is not None

    modification_time = model_path.stat().st_mtime_ns
    assert main([*arguments, "--addons=none"]) == 0
    assert model_path.stat().st_mtime_ns == modification_time


def test_changed_inputs_select_new_run_directories(arguments, plan_jobs, tmp_path):
    def count_new_directories(*flags):
        jobs, _ = plan_jobs(*arguments, "--addons=fast", "--seeds=1", "--flags=--config config.json", *flags)
        new_directories = {job.directory for job in jobs} - known_directories
        known_directories.update(new_directories)
        return len(new_directories)

    known_directories = set()
    assert count_new_directories() == 2
    for name in ("my trainer/plot.py", "garden/images/points3D.ply"):
        (tmp_path / name).write_text("# not an input")
    assert count_new_directories() == 0
    assert count_new_directories("--addons-set=grid.recycle=0") == 1
    assert count_new_directories("--flags=garden: -r 2") == count_new_directories("--max-gaussians=1k") == 2
    for name in (
        "my trainer/arguments/__init__.py",
        "my trainer/render.py",
        "garden/images/a.jpg",
        "my trainer/config.json",
        "config.json",
    ):
        with open(tmp_path / name, "a") as file:
            file.write("# changed")
        assert count_new_directories() == 2, name


def test_flags_apply_per_scene_and_runs_spread_over_visible_gpus(arguments, plan_jobs, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,6")
    flags = "--flags=--config 'my configs/{scene}.json'", "--flags=room: -i images_2"
    jobs, devices = plan_jobs("compare", "garden", "room/", "--trainer=my trainer", "--addons=fast", *flags)
    assert [(job.name, job.seed) for job in jobs[:3]] == [("none", 0), ("fast", 0), ("none", 1)] and len(jobs) == 12
    assert jobs[0].train.args[2] == ["--config", "my configs/garden.json"]
    assert jobs[-1].train.args[2] == ["--config", "my configs/room.json", "-i", "images_2"]
    assert [_build_environment(device)["CUDA_VISIBLE_DEVICES"] for device in devices] == ["3", "6"]


def test_scenes_with_same_directory_name_are_named_by_path(arguments, plan_jobs):
    jobs, _ = plan_jobs("compare", "garden/images", "room/images", "./room/images/", *arguments[2:], "--seeds=1")
    assert [job.scene for job in jobs] == ["garden-images"] * 2 + ["room-images"] * 2


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--flags=-m elsewhere", "cannot contain -m"),
        ("--flags=kitchen: -r 2", "starts with 'kitchen'"),
        ("--flags=--name 'unclosed", "cannot parse --flags"),
        ("--max-side=100", "do not apply to --trainer"),
        ("--python=missing/python", "not an executable"),
        ("--variant=fast grid.recyle=0", "no setting 'recyle'"),
        ("--variant=fast grid.recycle=0,2", "grid.recycle must be"),
        ("--variant=fast blur.threshold=1", "matches no hook"),
        ("--trainer=garden", "train.py does not exist"),
    ],
)
def test_invalid_arguments_are_rejected_before_any_run(arguments, tmp_path, capsys, flag, message):
    assert main([*arguments, flag]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_render_script_gets_only_its_own_flags(arguments, tmp_path):
    script = tmp_path / "my trainer/render.py"
    script.write_text('parser.add_argument("--iteration"); parser.add_argument("--mult")')
    flags = ["-r", "4", "--iterations", "9", "--mult", "-0.5", "--sh_degree=1", "--antialias", "--eval"]
    assert select_render_flags(script, flags) == ["--mult", "-0.5", "--antialias"]


def test_seed_offset_applies_to_each_global_generator(monkeypatch):
    def draw_values(seed):
        random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
        return random.random(), np.random.rand(), torch.rand(1).item()

    expected = draw_values(45)
    for module, name in (random, "seed"), (np.random, "seed"), (torch, "manual_seed"):
        monkeypatch.setattr(module, name, getattr(module, name))
    monkeypatch.setattr(seeding, "_CUDA_SEED_FUNCTIONS", ())
    seeding.offset_seeds(3)
    assert random.random() == random.Random(3).random()
    assert draw_values(42) == expected


EXPERIMENT = """
trainer = "my trainer"
seeds = 2
flags = ["-r 2", "room: -i images_2"]

[scenes]
"Outdoor & more" = ["garden"]
Indoor = ["room", "./hall/"]

[[variants]]
name = "3DGS"

[[variants]]
name = "Ours"
addons = "fast grid.recycle=0,0.1 LONG"
flags = "--antialiasing"
trainer = "fork"
"""


def test_experiment_file_gives_named_rows_flags_trainers_and_group_means(arguments, monkeypatch, tmp_path):
    def write_metrics(trainer, scene, seed, flags, addon_flags, directory, device):
        calls.append((trainer.script.parent.name, *flags))
        write_host_run(directory, {"garden": 0.5, "room": 1, "hall": 2}[scene.name])

    calls, settings = (
        [],
        " ".join(f"schedule.{name}=1.{'0' * 60}1" for name in ("size", "color", "opacity", "rotation")),
    )
    shutil.copytree("my trainer", "fork"), shutil.copytree("room", "hall")
    (tmp_path / "paper.toml").write_text(EXPERIMENT.replace("LONG", settings).replace("\n", "\r\n"), "utf-8-sig")
    monkeypatch.setattr(ExternalTrainer, "_run", write_metrics)
    assert main(["compare", "--experiment=paper.toml", "--seeds=1", "--device=cpu"]) == 0
    assert len(calls) == 9 and calls[0] == ("my trainer", "-r", "2")
    assert calls[4] == ("fork", "-r", "2", "-i", "images_2", "--antialiasing")
    results = json.loads((tmp_path / "out/results.json").read_text())
    assert [entry["name"].split(" schedule")[0] for entry in results["summary"]] == [
        "3DGS", "Ours grid.recycle=0", "Ours grid.recycle=0.1",
    ]  # fmt: skip
    psnrs = {name: summary[0]["psnr"]["mean"] for name, summary in {**results["scenes"], **results["groups"]}.items()}
    assert psnrs["Indoor"] == pytest.approx((psnrs["room"] + psnrs["hall"]) / 2) != psnrs["room"]
    assert r"{Mean: Outdoor \& more} & {3DGS}" in (tmp_path / "out/results.tex").read_text()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seeds = ", "cannot read paper.toml"),
        ("sedes = 2", "unrecognized arguments: --sedes=2"),
        ("seeds = 'two'", "invalid int value"),
        ("variants = ['fast']", "must use [[variants]]"),
        ("[[variants]]\npreset = 'fast'", "has the key 'preset'"),
        ("[[variants]]\n[[variants]]\nflags = '-r 2'", "the same name"),
    ],
)
def test_invalid_experiment_file_is_a_one_line_error(arguments, tmp_path, capsys, text, message):
    (tmp_path / "paper.toml").write_text(text)
    assert main([*arguments, "--experiment=paper.toml"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_trainer_runs_in_its_directory_and_ends_when_compare_is_killed(arguments, tmp_path):
    script, lock_path = tmp_path / "my trainer/train.py", tmp_path / "my trainer/trainer.lock"
    prelude = "import filelock, time\nwith filelock.FileLock('trainer.lock'): open('started', 'w'); time.sleep(120)\n"
    script.write_text(prelude + script.read_text())
    with subprocess.Popen([sys.executable, "-m", "gs_addons", *arguments], stderr=subprocess.DEVNULL) as process:
        while not script.with_name("started").exists() and process.poll() is None:
            time.sleep(0.05)
        process.kill()
    with FileLock(lock_path, timeout=30):
        assert script.with_name("started").exists()
