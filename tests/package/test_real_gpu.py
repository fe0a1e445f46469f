"""Training on a real GPU."""

import warnings
from pathlib import Path

import pytest
import torch

if not torch.cuda.is_available():
    pytest.skip("requires a GPU", allow_module_level=True)

from pretend_gpu import GSPLAT_RUNS

import gs_addons as ga
from gs_addons.conformance import check_host
from gs_addons.datasets.demo import demo_scene
from gs_addons.hooks.presets import PRESETS, select_settings
from gs_addons.trainer import rendering
from gs_addons.trainer.job import evaluate_model
from gs_addons.trainer.loop import Trainer
from gs_addons.trainer.settings import TrainerConfig

DEVICE = torch.device("cuda", 0)


@pytest.fixture(scope="module")
def scene():
    return demo_scene(96).to(DEVICE)


@pytest.fixture(autouse=True)
def require_kernels(monkeypatch):
    monkeypatch.setenv("GS_ADDONS_BACKEND", "cuda")


def train_scene(scene, hooks=None, iterations=300, **settings):
    trainer = Trainer(scene, TrainerConfig(iterations=iterations, **settings), DEVICE, hooks=hooks)
    for _ in range(iterations):
        trainer.step()
    return trainer


@pytest.mark.parametrize("densify", ["classic", "mcmc"])
@pytest.mark.parametrize("addons", [*PRESETS, "sharp+denoise"])
def test_preset_improves_psnr_within_budget(scene, addons, densify):
    settings = {"addons": addons, "densify": densify, "max_gaussians": 4000, "sh_degree": 3 * (densify == "mcmc")}
    settings["addons_set"] = tuple(select_settings(addons, ["attenuation.every=50"]))  # the default exceeds the run
    before, after = (train_scene(scene, iterations=iterations, **settings) for iterations in (1, 300))
    psnr_gain = (
        evaluate_model(after.model, scene.test_views, None)["psnr"]
        - evaluate_model(before.model, scene.test_views, None)["psnr"]
    )
    assert psnr_gain > 2 and after.peak_count <= 4000 and all(after.addons.run.counts.values())


def test_conformance_check_passes(scene):
    def train_model(hooks, budget):
        trainer = Trainer(scene, TrainerConfig(iterations=40), DEVICE, hooks=[])
        options = {"opt": trainer.settings, "views": trainer.views, "max_gaussians": budget}
        trainer.addons = ga.attach(
            trainer.model, hooks, render=lambda v: rendering.render_model(trainer.model, v).image, **options
        )
        for _ in range(40):
            trainer.step()
        return trainer.addons

    check_host(train_model, repeatable=False)


def test_training_survives_empty_views(scene):
    trainer = Trainer(scene, TrainerConfig("sharp+compact", iterations=40, max_gaussians=400), DEVICE)
    trainer.model.parameters["xyz"].data[:, 1] += 1e4
    assert all(trainer.step().isfinite() for _ in range(40))


def test_steady_state_iterations_do_not_synchronize(scene):
    settings = TrainerConfig(
        "fast+denoise+gs_addons:BlurDensifier+gs_addons:SoftOpacityAttenuator", iterations=4000, max_gaussians=4000
    )
    trainer = Trainer(scene, settings, DEVICE)
    while trainer.iteration < 420:
        trainer.step()
    updates = trainer.addons.run.counts["BlurDensifier"]["blur updates"]
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            while trainer.iteration < 498:
                trainer.step()
            bool(trainer.model.opacities.any())
    finally:
        torch.cuda.set_sync_debug_mode("default")
    sync_locations = {f"{Path(w.filename).name}:{w.lineno}" for w in caught if "synchroniz" in str(w.message)}
    assert [location.split(":")[0] for location in sync_locations] == [
        Path(__file__).name
    ]  # only the deliberate read above
    assert trainer.addons.run.counts["BlurDensifier"]["blur updates"] > updates


@pytest.mark.parametrize(("hooks", "config"), GSPLAT_RUNS)
def test_gsplat_strategies_train_within_budget(hooks, config):
    pytest.importorskip("gsplat")
    from gsplat_example import Config, Runner

    from gs_addons.gsplat.example import build_strategy

    trainer = Runner(Config(**config, device="cuda"))
    trainer.cfg.strategy = build_strategy(trainer, ga.preset(hooks), 260)
    assert 192 < max(trainer.train().counts) <= 260
    assert all(parameter.isfinite().all() for parameter in trainer.splats.values())
