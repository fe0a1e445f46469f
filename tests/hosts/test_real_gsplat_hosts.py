"""gsplat's example trainer under CPU emulation. Its dependencies must be installed.

GS_ADDONS_SCENE is a COLMAP scene. GS_ADDONS_HOSTS contains a checkout of the installed release, e.g. gsplat-1.5.3.
"""

import os
import shutil
from pathlib import Path

import pytest
import torch
from processes import CPU_LAUNCHER, parse_counter, start_module, wait_for_output

gsplat = pytest.importorskip("gsplat")
pytestmark = pytest.mark.skipif(not os.environ.get("GS_ADDONS_SCENE"), reason="GS_ADDONS_SCENE is not set")

BUDGET = 6000
SCHEDULE = "--strategy.refine-start-iter", 10, "--strategy.refine-every", 12, "--max-steps", 72


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    from PIL import Image

    source, directory = Path(os.environ["GS_ADDONS_SCENE"]), tmp_path_factory.mktemp("scene")
    shutil.copytree(source / "sparse", directory / "sparse", copy_function=shutil.copyfile)
    for name in ("images", "images_8"):
        (directory / name).mkdir()
        for path in (source / "images").iterdir():
            image, factor = Image.open(path), 8 if name == "images_8" else 1
            image.resize((image.width // factor, image.height // factor)).save(directory / name / path.name)
    return directory


def start_example(scene, directory, strategy, *flags, schedule=SCHEDULE, **environment_overrides):
    script = Path(os.environ.get("GS_ADDONS_HOSTS", "")) / f"gsplat-{gsplat.__version__}/examples/simple_trainer.py"
    if not script.is_file():
        pytest.skip(f"{script} does not exist")
    common_flags = "--data-dir", scene, "--data-factor", 8, "--result-dir", directory, "--disable-viewer"
    return start_module(
        directory, *CPU_LAUNCHER, script, strategy, *common_flags, *schedule, *flags, **environment_overrides
    )


def load_saved_means(directory, rank=0, step=71):
    return torch.load(directory / "ckpts" / f"ckpt_{step}_rank{rank}.pt")["splats"]["means"]


@pytest.mark.parametrize(
    "flags",
    [["default"], ["mcmc", "--packed", "--batch-size", 2], ["default", "--app-opt", "--random-bkgd", "--antialiased"]],
)
def test_example_trainer_runs_sharp_and_denoise(scene, tmp_path, flags):
    hooks = "--addons", "sharp+denoise", "--addons_set", "attenuation.every=20", "--max_gaussians", BUDGET
    summary = wait_for_output(start_example(scene, tmp_path, *flags, *hooks))
    assert parse_counter(summary, "BlurDensifier", "prioritized" if "mcmc" in flags else "selected")
    assert parse_counter(summary, "SoftOpacityAttenuator", "attenuations") == 1  # densification ends at step 36
    assert parse_counter(summary, "FisherPruner", "pruned") > 300
    assert parse_counter(summary, "MomentumSGLD", "steps") > 50
    assert len(load_saved_means(tmp_path)) <= BUDGET


def test_fast_sets_max_steps_and_saves_final_count(scene, tmp_path):
    hooks = "--addons", "fast", "--addons_set", "schedule.length=0.01", "--final_gaussians", "2k"
    wait_for_output(start_example(scene, tmp_path, "default", "--eval-steps", 1000, *hooks, schedule=SCHEDULE[:-2]))
    assert len(load_saved_means(tmp_path, step=499)) == 2000


def test_example_trainer_runs_compact_on_two_ranks(scene, tmp_path):
    distributed_environment = {
        "WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "29613",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    flags = "default", "--addons", "compact", "--max_gaussians", BUDGET
    for process in [
        start_example(scene, tmp_path, *flags, RANK=str(rank), **distributed_environment) for rank in range(2)
    ]:
        wait_for_output(process)
    assert 0.3 * BUDGET < sum(len(load_saved_means(tmp_path, rank)) for rank in range(2)) <= 0.37 * BUDGET
