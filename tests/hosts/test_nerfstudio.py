"""nerfstudio's ns-train on a tiny scene; skipped if not installed. .ci/run creates a separate environment for it."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("nerfstudio")

import yaml
from harness import TRAINERS_DIRECTORY
from nerfstudio.models.splatfacto import SplatfactoModelConfig
from processes import CPU_LAUNCHER, parse_counter, start_module, wait_for_output
from scenes import colmap_original  # noqa: F401

import gs_addons as ga
from gs_addons.core.planning import plan_schedule

IS_MAIN_BRANCH = hasattr(SplatfactoModelConfig, "strategy")
requires_main_branch = pytest.mark.skipif(not IS_MAIN_BRANCH, reason="nerfstudio 1.1.5 lacks this option")
BUDGET = 3000
MODEL_PREFIX = "--pipeline.model."
CUSTOM_HOOK_SOURCE = """
import gs_addons as ga

class WidthLogger(ga.Hook):
    label = "width"

    def after_backward(self, run):
        print(self.label, run.frame().target.shape[2], flush=True)

class DensificationLogger(ga.Hook):
    def before_densify(self, run):
        print("densifying at", run.iteration, flush=True)
"""


@pytest.fixture
def ns_train(colmap_original, tmp_path):
    def run_ns_train(name, *flags, method="splatfacto-addons", steps=72, launcher=CPU_LAUNCHER):
        model = {"warmup-length": 10, "refine-every": 12, "resolution-schedule": 24, "num-downscales": 1}
        settings = {
            **{f"pipeline.model.{key}": value for key, value in model.items()},
            **{"output-dir": tmp_path, "experiment-name": name, "timestamp": "run", "max-num-iterations": steps},
            **{"pipeline.datamanager.cache-images": "cpu", "vis": "tensorboard"},
            "machine.device-type": "cpu" if launcher == CPU_LAUNCHER else "cuda",
        }
        if steps is None:  # the trainer's own schedule
            del settings["max-num-iterations"], settings["pipeline.model.warmup-length"]
            del settings["pipeline.model.refine-every"]
        data = "colmap", "--data", colmap_original, "--colmap-path", "sparse/0", "--downscale-factor", 1
        options = [part for key, value in settings.items() for part in (f"--{key}", value)]
        command = *launcher, Path(sys.executable).with_name("ns-train"), method, *options, *flags, *data
        paths = os.pathsep.join(filter(None, [str(TRAINERS_DIRECTORY.parent / "support"), os.getenv("PYTHONPATH")]))
        output = wait_for_output(start_module(tmp_path, *command, PYTHONPATH=paths))
        checkpoint = max((tmp_path / name).glob("*/run/nerfstudio_models/*.ckpt"))
        state = torch.load(checkpoint, map_location="cpu", weights_only=False)
        return output, checkpoint, state["pipeline"]["_model.gauss_params.means"]

    return run_ns_train


def test_preset_none_matches_splatfacto(ns_train):
    assert torch.equal(
        ns_train("stock", method="splatfacto")[2], ns_train("addons", f"{MODEL_PREFIX}addons", "none")[2]
    )


def test_compact_works_with_bilateral_grid_and_sh_degree_zero(ns_train):
    flags = f"{MODEL_PREFIX}sh-degree", 0, f"{MODEL_PREFIX}use-bilateral-grid", True
    summary, _, means = ns_train(
        "run", f"{MODEL_PREFIX}addons", "compact", f"{MODEL_PREFIX}max-gaussians", BUDGET, *flags
    )
    assert parse_counter(summary, "StagedPruner", "pruned") > 100
    assert 0.05 * BUDGET < len(means) <= 0.37 * BUDGET  # splatfacto also prunes many low-opacity Gaussians


def test_presets_and_custom_hook_resume(ns_train, tmp_path):
    (tmp_path / "my_hooks.py").write_text(CUSTOM_HOOK_SOURCE)
    hooks = (
        f"{MODEL_PREFIX}addons",
        "sharp+denoise+my_hooks:WidthLogger",
        f"{MODEL_PREFIX}addons-set",
        "attenuation.every=20,grid.growth_end=0.8",  # both runs must densify
        "WidthLogger.label=w",
    )
    first_output, checkpoint, _ = ns_train("first", *hooks, steps=48)
    steps = 96 if IS_MAIN_BRANCH else 48  # 1.1.5 counts from the resumed step
    second_output, _, means = ns_train("second", *hooks, "--load-checkpoint", checkpoint, steps=steps)
    assert "after iteration 95" in second_output
    assert "reinitialized" not in second_output
    assert (
        re.findall(r"^w (\d+)", first_output, re.M) == ["32"] * 24 + ["64"] * 23
    )  # resolution doubles at iteration 24
    assert (
        parse_counter(second_output, "BlurDensifier", "selections")
        > parse_counter(first_output, "BlurDensifier", "selections")
        > 0
    )
    assert parse_counter(second_output, "MomentumSGLD", "steps") > 80
    assert f"{len(means):,}" == re.search(r"([\d,]+) Gaussians after", second_output)[1]


def test_fast_skips_to_the_last_step_and_follows_the_plan(ns_train, tmp_path):
    (tmp_path / "my_hooks.py").write_text(CUSTOM_HOOK_SOURCE)
    settings = {
        "addons": "fast+my_hooks:DensificationLogger",
        "addons-set": "schedule.length=0.01",
        "max-gaussians": BUDGET,
    }
    flags = (f"{MODEL_PREFIX}{name}={value}" for name, value in settings.items())
    output, checkpoint, _ = ns_train(
        "run", *flags, "--steps-per-eval-image=0", "--steps-per-eval-all-images=0", steps=None
    )
    expected = plan_schedule(ga.preset("fast"), ga.core.Schedule.create_default(30_000)).densifications
    assert list(map(int, re.findall(r"densifying at (\d+)", output))) == list(expected)
    assert checkpoint.name == "step-000029999.ckpt" and parse_counter(output, "ShortSchedule", "steps") < 1000


def test_resumed_run_reaches_final_count_at_nerfstudios_last_step(ns_train, tmp_path):
    _, checkpoint, _ = ns_train("first", f"{MODEL_PREFIX}addons", "none", steps=20)
    flags = f"{MODEL_PREFIX}addons", "none", f"{MODEL_PREFIX}final-gaussians", 333, "--load-checkpoint", checkpoint
    _, checkpoint, means = ns_train("second", *flags, steps=40)
    record = json.loads((checkpoint.parents[1] / "gs_addons_run.json").read_text())
    assert (record["status"], len(means)) == ("finished", 333)
    assert checkpoint.name == f"step-{record['schedule']['iterations']:09}.ckpt"


@requires_main_branch
def test_mcmc_strategy_reads_views_from_disk(ns_train):
    flags = (
        f"{MODEL_PREFIX}strategy",
        "mcmc",
        f"{MODEL_PREFIX}addons",
        "compact+denoise",
        f"{MODEL_PREFIX}final-gaussians",
        333,
    )
    disk = "--pipeline.datamanager.cache-images", "disk", "--pipeline.datamanager.dataloader-num-workers", 0
    summary, _, means = ns_train("run", *flags, *disk)
    assert len(means) == 333 and parse_counter(summary, "MomentumSGLD", "steps") > 60
    assert parse_counter(summary, "BlurDensifier", "blur updates") and parse_counter(summary, "StagedPruner", "pruned")


def test_paper_examples_run_on_splatfacto(ns_train, tmp_path):
    hooks = (
        "abs_gs:AbsoluteGradientSelector",
        "mini_splatting:DepthReinitializer",
        "revising_densification:ErrorSelector",
    )
    for hook in hooks:
        shutil.copy(TRAINERS_DIRECTORY.parents[1] / "examples" / f"{hook.split(':')[0]}.py", tmp_path)
    flags = f"{MODEL_PREFIX}addons", "+".join(hooks), f"{MODEL_PREFIX}addons-set", "DepthReinitializer.every=48"
    summary, _, means = ns_train("run", *flags, f"{MODEL_PREFIX}max-gaussians", BUDGET)
    assert all(parse_counter(summary, name, "selections") for name in ("AbsoluteGradientSelector", "ErrorSelector"))
    assert parse_counter(summary, "DepthReinitializer", "changed") > 100 and means.isfinite().all()


def test_presets_run_on_mock_gpu(ns_train):
    hooks = (
        f"{MODEL_PREFIX}addons",
        "sharp+denoise+compact",
        f"{MODEL_PREFIX}max-gaussians",
        BUDGET,
        f"{MODEL_PREFIX}final-gaussians",
        333,
    )
    output, _, means = ns_train("run", *hooks, launcher=["pretend_gpu"])
    assert len(means) == 333 and int(re.search(r"(\d+) steady-state iterations", output)[1]) > 40


def test_stored_config_loads_without_importing_hooks():
    text = (TRAINERS_DIRECTORY.parent / "fixtures" / "nerfstudio_config.yml").read_text()
    model = yaml.load(text, yaml.Loader).pipeline.model
    assert (model.addons, model.addons_set, model.max_gaussians) == ("sharp+denoise", ("blur.threshold=1.5",), 2000)
    assert model._target.__module__ == type(model).__module__ == "gs_addons.nerfstudio.model"
    assert yaml.load(text.replace("sharp+denoise", "absent:Hook"), yaml.Loader).pipeline.model.addons == "absent:Hook"
