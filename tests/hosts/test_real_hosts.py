"""The real trainers, run through their own scripts in the test environment.

GS_ADDONS_HOSTS is a directory with a checkout for each key of `HOSTS`, and GS_ADDONS_SCENE is a COLMAP scene. The
trainers run under CPU emulation, or on their CUDA extensions if GS_ADDONS_HOSTS_ON_GPU is set.
"""

import importlib.util
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from harness import PAPER_SHARP_HOOKS, TRAINERS_DIRECTORY
from processes import parse_counter

from gs_addons.cli import main

HOSTS = {
    "vanilla-2023": "vanilla_2023",
    "vanilla-2024": "vanilla_2024",
    "mip-splatting": "mip_splatting",
    "pixel-gs": "pixel_gs",
    "3dgs-mcmc": "mcmc",
    "steepgs": None,  # these two small trainers reproduce the pitfalls but not the signatures
    "compact-3dgs": None,
}
TRAINER_FLAGS = {
    "3dgs-mcmc": ["--cap_max", 20_000, "--init_type", "sfm"],
    "steepgs": ["--no_gui", "--densify_strategy", "steepest", "--S_estimator", "inv_cov"],
    "compact-3dgs": ["--port", 0, "--rvq_iter", 68, "--mask_prune_iter", 20],
}
ON_GPU = bool(os.environ.get("GS_ADDONS_HOSTS_ON_GPU"))
TRACER = TRAINERS_DIRECTORY.parent / "support" / "trace_calls.py"
SCHEDULE = "--iterations=72", "--densify_from_iter=10", "--densify_until_iter=50", "--densification_interval=12"
EXAMPLES = TRAINERS_DIRECTORY.parents[1] / "examples"
BUDGET = 7000

pytestmark = pytest.mark.skipif(
    not (os.environ.get("GS_ADDONS_HOSTS") and os.environ.get("GS_ADDONS_SCENE")),
    reason="GS_ADDONS_HOSTS and GS_ADDONS_SCENE are not set",
)


class Checkout:
    def __init__(self, name, temp_directory):
        self.name, self.temp_directory, self.directory = name, temp_directory, temp_directory / name
        ignored = shutil.ignore_patterns(".git", "submodules", "SIBR_viewers", "assets", "docs", "media", "output")
        shutil.copytree(Path(os.environ["GS_ADDONS_HOSTS"]) / name, self.directory, ignore=ignored)
        # The trainers write into the scene directory.
        shutil.copytree(os.environ["GS_ADDONS_SCENE"], temp_directory / "scene", copy_function=shutil.copyfile)
        for directory in (temp_directory / "scene").glob("**"):
            directory.chmod(0o755)
        (self.directory / "open3d.py").touch()  # Mip-Splatting imports open3d but does not use it
        if not ON_GPU:
            shutil.copy(TRAINERS_DIRECTORY / "tinycudann.py", self.directory)

    def run_python(self, *command, **environment_overrides):
        command, environment = [sys.executable, *map(str, command)], {**os.environ, **environment_overrides}
        result = subprocess.run(command, cwd=self.directory, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr[-3000:]
        return result.stderr

    def build_flags(self, output):
        trainer_flags = TRAINER_FLAGS.get(self.name, ["--port", 0])
        return [
            "-s",
            self.temp_directory / "scene",
            "-m",
            self.temp_directory / output,
            "-r",
            8,
            "--eval",
            *trainer_flags,
            *SCHEDULE,
        ]

    def run_script(self, script, *arguments):
        return self.run_python("-m", "gs_addons", "run", *["--cpu"] * (not ON_GPU), script, *arguments)

    def train_patched(self, output, *arguments):
        return self.run_script("train.py", *self.build_flags(output), *arguments)

    def train_example(self, output, hook, *arguments):
        """Train with a hook from examples/, given as module:Class."""
        shutil.copy(EXAMPLES / f"{hook.split(':')[0]}.py", self.directory)
        return self.train_patched(output, "--addons", hook, *arguments)

    def train_unpatched(self, output, *arguments, trace="unused"):
        launcher = [] if ON_GPU else [TRACER, self.temp_directory / trace]
        # torch >= 2.6 defaults to weights_only=True, which rejects the stock trainer's checkpoints.
        return self.run_python(
            *launcher, "train.py", *self.build_flags(output), *arguments, TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1"
        )

    def read_ply(self, output):
        return (self.temp_directory / output / "point_cloud" / "iteration_72" / "point_cloud.ply").read_bytes()

    def read_gaussian_count(self, output):
        return int(re.search(rb"element vertex (\d+)", self.read_ply(output))[1])

    def get_checkpoint_path(self, output, iteration):
        return self.temp_directory / output / f"chkpnt{iteration}.pth"


@pytest.fixture(params=HOSTS)
def host(request, tmp_path):
    if not (Path(os.environ["GS_ADDONS_HOSTS"]) / request.param).is_dir():
        pytest.skip(f"GS_ADDONS_HOSTS has no checkout {request.param}")
    return Checkout(request.param, tmp_path)


def read_call_sequences(trace):
    """Return the distinct call sequences between backward passes, and all calls. `_sample_alives` is data-dependent."""
    calls = [tuple(call) for call in json.loads(trace.read_text())]
    sequences = itertools.groupby(calls, lambda call: call == ("backward",))
    return {tuple(call for call in run if call[0] != "_sample_alives") for _, run in sequences}, set(calls)


@pytest.mark.skipif(ON_GPU, reason="CUDA atomics make runs nondeterministic")
def test_preset_none_matches_stock_run_and_small_trainer_call_trace(host):
    common_flags = "--opacity_reset_interval", 36, "--checkpoint_iterations", 30
    host.train_unpatched("stock", *common_flags, trace="real.json")
    if HOSTS[host.name]:
        small_trainer = TRAINERS_DIRECTORY / f"{HOSTS[host.name]}.py"
        host.run_python(
            TRACER, host.temp_directory / "toy.json", small_trainer, *SCHEDULE, *common_flags, "-m", host.temp_directory
        )
        assert read_call_sequences(host.temp_directory / "toy.json") == read_call_sequences(
            host.temp_directory / "real.json"
        )

    original = (host.directory / "train.py").read_bytes()
    assert main(["patch", str(host.directory)]) == 0
    assert 6 <= len((host.directory / "train.py").read_bytes().splitlines()) - len(original.splitlines()) <= 7
    host.train_patched("patched", *common_flags, "--addons", "none")
    assert host.read_ply("patched") == host.read_ply("stock")
    assert main(["patch", str(host.directory), "--revert"]) == 0
    assert (host.directory / "train.py").read_bytes() == original


def test_sharp_trains_resumes_renders_and_shares_checkpoints_with_stock_trainer(host):
    sharp = (
        "--addons",
        PAPER_SHARP_HOOKS,
        "--addons_set",
        "attenuation.every=20",
        "--max_gaussians",
        BUDGET,
    )
    uninterrupted = host.train_patched("uninterrupted", *sharp, "--checkpoint_iterations", 30)
    can_resume = host.name != "compact-3dgs"  # its checkpoints omit the masks and the color network
    resumed = (
        host.train_patched("resumed", *sharp, "--start_checkpoint", host.get_checkpoint_path("uninterrupted", 30))
        if can_resume
        else uninterrupted
    )
    last_run = "resumed" if can_resume else "uninterrupted"
    for summary in (uninterrupted, resumed):
        assert parse_counter(summary, "SoftOpacityAttenuator", "attenuations") == 2
        assert parse_counter(summary, "BlurDensifier", "blur updates") == 48
        assert parse_counter(summary, "BlurDensifier", "prioritized" if host.name == "3dgs-mcmc" else "selected")
    assert "reinitialized" not in resumed
    assert max(host.read_gaussian_count("uninterrupted"), host.read_gaussian_count(last_run)) <= BUDGET
    assert list((host.temp_directory / "uninterrupted").glob("events.*")) or not importlib.util.find_spec("tensorboard")

    host.run_script("render.py", "-m", host.temp_directory / last_run, "--skip_train")
    assert list((host.temp_directory / last_run / "test").glob("**/*.png"))

    if not can_resume:
        return
    host.train_unpatched(
        "stock", "--start_checkpoint", host.get_checkpoint_path("uninterrupted", 30), "--checkpoint_iterations", 40
    )
    assert "no hook state" in host.train_patched(
        "again", *sharp, "--start_checkpoint", host.get_checkpoint_path("stock", 40)
    )
    assert host.read_gaussian_count("again") <= BUDGET


@pytest.mark.parametrize("addons", ["denoise", "sharp+denoise"])
def test_denoise_hooks_fire_on_real_trainer(host, addons):
    summary = host.train_patched("run", "--addons", addons, "--densify_until_iter", 15_000)
    assert parse_counter(summary, "FisherPruner", "pruned") > 400
    assert parse_counter(summary, "CoherenceSplitter", "split") >= 5
    assert parse_counter(summary, "MomentumSGLD", "steps") > 60
    assert f"{host.read_gaussian_count('run'):,} Gaussians" in summary


def test_compact_keeps_fraction_of_binding_budget(host):
    summary = host.train_patched("run", "--addons", "compact", "--max_gaussians", BUDGET)
    assert parse_counter(summary, "StagedPruner", "pruned") > 2000
    assert 0.2 * BUDGET < host.read_gaussian_count("run") <= 0.37 * BUDGET


def test_fast_applies_grid_splits(host):
    summary = host.train_patched("run", "--addons", "fast", "--max_gaussians", BUDGET)
    assert (
        parse_counter(summary, "GridDensifier", "grid splits") and parse_counter(summary, "ShortSchedule", "steps") > 60
    )
    assert 0 < host.read_gaussian_count("run") <= BUDGET


@pytest.mark.parametrize("host", ["vanilla-2023", "vanilla-2024"], indirect=True)
def test_fast_skips_iterations_and_render_script_finds_model(host):
    flags = [flag for flag in host.build_flags("run") if flag not in SCHEDULE]
    summary = host.run_script("train.py", *flags, "--addons=fast", "--addons_set=schedule.length=0.01")
    assert "after iteration 30,000" in summary and parse_counter(summary, "GridDensifier", "grid splits")
    assert 450 < parse_counter(summary, "ShortSchedule", "steps") < 800
    assert host.name == "vanilla-2024" or parse_counter(summary, "KernelFusion", "SSIM calls")  # 2024 has fused-ssim
    host.run_script("render.py", "-m", host.temp_directory / "run", "--skip_train")
    assert list((host.temp_directory / "run" / "test" / "ours_30000").glob("**/*.png"))


@pytest.mark.parametrize("host", list(HOSTS)[:5], indirect=True)
def test_patched_scripts_train_and_render_without_extensions(host):
    """On a GPU, or else with the CUDA kernels on the emulated driver."""
    if importlib.util.find_spec("diff_gaussian_rasterization"):
        pytest.skip("the trainer's rasterizer is installed")
    assert main(["patch", str(host.directory)]) == 0
    launcher = [] if ON_GPU else ["-m", "pretend_gpu", "--no-extensions"]
    path = os.pathsep.join([str(TRACER.parent), os.environ.get("PYTHONPATH", "")])
    flags = *host.build_flags("run"), "--addons", "fast", "--max_gaussians", BUDGET, "-r", 48
    summary = host.run_python(*launcher, "train.py", *flags, PYTHONPATH=path)
    assert summary.count("gs_addons supplies") == 1 and parse_counter(summary, "KernelFusion", "packed images")
    assert parse_counter(summary, "GridDensifier", "grid splits")
    host.run_python(*launcher, "render.py", "-m", host.temp_directory / "run", "--skip_train", PYTHONPATH=path)
    assert list((host.temp_directory / "run" / "test").glob("**/*.png"))


def test_budget_below_initial_count_is_enforced(host):
    host.train_patched("run", "--max_gaussians", 1000)
    assert 900 < host.read_gaussian_count("run") <= 1000


@pytest.mark.parametrize("host", ["vanilla-2024"], indirect=True)
def test_presets_work_with_sparse_adam_exposure_masks_and_antialiasing(host):
    from PIL import Image

    for path in (host.temp_directory / "scene" / "images").iterdir():
        image = Image.open(path).convert("RGBA")
        image.paste((255, 0, 255, 0), (0, 0, image.width // 3, image.height))
        image.save(path, "PNG", compress_level=0)
    has_sparse_adam = not ON_GPU or hasattr(
        importlib.import_module("diff_gaussian_rasterization"), "SparseGaussianAdam"
    )
    sparse = ["--optimizer_type", "sparse_adam"] * has_sparse_adam
    summary = host.train_patched(
        "run", "--addons", "sharp+denoise", *sparse, "--train_test_exp", "--a", "--random_background"
    )
    assert parse_counter(summary, "BlurDensifier", "selected")
    assert parse_counter(summary, "FisherPruner", "pruned")


def read_count_history(host, output):
    return dict(json.loads((host.temp_directory / output / "gs_addons_run.json").read_text())["count_history"])


@pytest.mark.parametrize("host", ["vanilla-2023", "vanilla-2024", "mip-splatting"], indirect=True)
def test_error_selector_example_adds_five_percent_per_densification(host):
    host.train_example("run", "revising_densification:ErrorSelector")
    counts = read_count_history(host, "run")
    assert counts[12] == pytest.approx(1.05 * counts[0], rel=0.003)
    assert counts[48] == pytest.approx(1.05**4 * counts[0], rel=0.03)


@pytest.mark.parametrize("host", ["mip-splatting"], indirect=True)
def test_absolute_gradient_example_selects_more_than_signed_gradient(host):
    for output, min_scale in (("absolute", 0), ("signed", 1e9)):  # both use the trainer's threshold
        settings = f"AbsoluteGradientSelector.threshold=0.0002,AbsoluteGradientSelector.min_scale={min_scale}"
        host.train_example(output, "abs_gs:AbsoluteGradientSelector", "--addons_set", settings)
    absolute, signed = (read_count_history(host, output) for output in ("absolute", "signed"))
    assert absolute[12] > signed[12] > signed[0]


@pytest.mark.parametrize("host", ["vanilla-2023", "vanilla-2024", "mip-splatting"], indirect=True)
def test_depth_reinitialization_example_moves_gaussians_onto_scene(host):
    import numpy as np
    from plyfile import PlyData
    from scipy.spatial import cKDTree

    summary = host.train_example("run", "mini_splatting:DepthReinitializer", "--addons_set=DepthReinitializer.every=48")
    assert parse_counter(summary, "DepthReinitializer", "changed") == host.read_gaussian_count("run")
    initial, final = (
        np.stack([PlyData.read(host.temp_directory / "run" / name)["vertex"][axis] for axis in "xyz"], axis=1)
        for name in ("input.ply", "point_cloud/iteration_72/point_cloud.ply")
    )
    camera_center = json.loads((host.temp_directory / "run" / "cameras.json").read_text())[0]["position"]
    camera_distance = np.median(np.linalg.norm(initial - camera_center, axis=1))
    assert np.median(cKDTree(initial).query(final)[0]) < 0.05 * camera_distance
