import itertools
import json
import sys

import pytest
import torch
from bare_optimizer import get_group_parameters, make_groups, run_optimizer_steps
from harness import (
    COMBINED_PRESETS,
    FAMILIES,
    ScriptedEditHook,
    TrainerHarness,
    TrainingRecorder,
    has_equal_parameters,
    run_trainer,
)

import gs_addons as ga
from gs_addons.cli import main
from gs_addons.hooks.presets import PRESETS

SHORT_RUN_FLAGS = "--iterations", 60, "--densify_until_iter", 35
# The test trainers start with 320 Gaussians and reach 400 to 700 without hooks.
parametrize_final_count = pytest.mark.parametrize("final_count", [90, 990])


def read_saved_count(output_directory):
    return len(torch.load(output_directory / "model.pt")["_xyz"])


@parametrize_final_count
@pytest.mark.parametrize(
    ("family", "addons"),
    [*(("vanilla_2024", name) for name in PRESETS), *itertools.product(FAMILIES, COMBINED_PRESETS)],
)
def test_saved_model_has_exact_final_count(monkeypatch, tmp_path, caplog, family, addons, final_count):
    recorder, flags = (
        TrainingRecorder(),
        ["--addons", addons, "--final_gaussians", final_count, "--max_gaussians", 1000],
    )
    run_trainer(monkeypatch, family, *SHORT_RUN_FLAGS, *flags, "-m", tmp_path, extra_hooks=[recorder])
    assert read_saved_count(tmp_path) == final_count and max(recorder.counts.values()) <= 1000
    last_stage_end = {"fast+compact+denoise": 49, "compact": 43}.get(addons, 46)
    assert abs(recorder.counts[last_stage_end] - final_count) <= 5  # early enough to recover
    assert "ended with" not in caplog.text


def test_final_count_is_reached_by_densification_or_staged_pruning(monkeypatch):
    recorder = TrainingRecorder()
    run_trainer(monkeypatch, "vanilla_2023", "--final-gaussians", 2000, extra_hooks=[recorder])
    assert 1950 < recorder.counts[50] <= 2000
    recorder = TrainingRecorder()
    run_trainer(monkeypatch, "vanilla_2023", "--final-gaussians", 50, extra_hooks=[recorder])
    assert recorder.get_event_iterations("FinalCount", "pruned") == [60, 65, 70, 76]


@pytest.mark.parametrize("final_count", [1, 150, 400, 3000])
def test_decorated_optimizer_reaches_final_count_without_views(final_count):
    optimizer = ga.with_hooks(iterations=30, final_gaussians=final_count)(torch.optim.Adam(make_groups()))
    assert {len(parameter) for parameter in get_group_parameters(run_optimizer_steps(optimizer, 30))} == {final_count}


@parametrize_final_count
@pytest.mark.parametrize("mcmc", [False, True])
def test_gsplat_reaches_final_count(monkeypatch, mcmc, final_count):
    pytest.importorskip("gsplat")
    from gsplat_example import Config, Runner

    from gs_addons.cuda_emulation.gsplat import list_replacements
    from gs_addons.gsplat.example import build_strategy

    for replacement in list_replacements():
        monkeypatch.setattr(*replacement)
    trainer = Runner(Config(mcmc=mcmc))
    trainer.cfg.strategy.cap_max = 1000
    trainer.cfg.strategy = build_strategy(trainer, ga.preset("sharp+denoise"), None, final_count)
    assert trainer.train().counts[-2:] == [final_count] * 2  # the example saves before its last step


@pytest.mark.skipif(sys.version_info < (3, 9), reason="the built-in trainer needs Python 3.9")
@pytest.mark.parametrize("densify", ["classic", "mcmc"])
def test_built_in_trainer_reaches_final_count(tmp_path, densify):
    flags = "--iterations=40", "--max-side=24", "--device=cpu", f"--densify={densify}", f"--output={tmp_path}"
    assert main(["train", *flags, "--final-gaussians=777"]) == 0
    assert json.loads((tmp_path / "metrics.json").read_text())["gaussians"] == 777


def test_resume_is_exact_and_late_checkpoint_is_pruned_before_last_iteration(monkeypatch, tmp_path):
    flags, recorder = ("--final_gaussians", 200, "-m", tmp_path), TrainingRecorder()
    uninterrupted, _ = run_trainer(monkeypatch, "vanilla_2023", *flags, "--checkpoint_iterations", 67)
    resumed, _ = run_trainer(monkeypatch, "vanilla_2023", *flags, "--start_checkpoint", tmp_path / "chkpnt67.pth")
    assert has_equal_parameters(uninterrupted, resumed)
    run_trainer(monkeypatch, "vanilla_2023", "-m", tmp_path, "--checkpoint_iterations", 78)
    run_trainer(
        monkeypatch, "vanilla_2023", *flags, "--start_checkpoint", tmp_path / "chkpnt78.pth", extra_hooks=[recorder]
    )
    assert recorder.counts[88] == read_saved_count(tmp_path) == 200


def test_last_iteration_prune_is_compensated_without_changing_render(monkeypatch):
    def train_model(final_count):
        harness = TrainerHarness(monkeypatch, iterations=30, densify_until_iter=0)
        harness.attach_hooks(
            [ScriptedEditHook([29], lambda run: ga.Edit(prune=torch.arange(320) < 20))], final_gaussians=final_count
        )
        return harness.train_iterations(range(1, 30))

    pruned, compensated = train_model(None), train_model(320)
    assert (len(pruned.model._xyz), len(compensated.model._xyz)) == (300, 320)
    assert compensated.compute_error() == pytest.approx(pruned.compute_error(), rel=0.02)


def test_invalid_final_count_is_rejected(monkeypatch):
    with pytest.raises(SystemExit, match="--final_gaussians 900 exceeds --max_gaussians 500"):
        run_trainer(monkeypatch, "vanilla_2023", "--final_gaussians", 900, "--max_gaussians", 500)
    with pytest.raises(SystemExit, match="--final_gaussians must be a whole number of at least 1"):
        run_trainer(monkeypatch, "vanilla_2023", "--final_gaussians", 0)
    with pytest.raises(ga.AddonsError, match="cap_max is 500"):
        run_trainer(monkeypatch, "mcmc", "--final_gaussians", 900, "--cap_max", 500)


@pytest.mark.parametrize(("steps", "cause"), [(5, "the run stopped before"), (29, "the trainer changed the count")])
def test_missed_final_count_logs_cause(monkeypatch, caplog, steps, cause):
    harness = TrainerHarness(monkeypatch, iterations=30, densify_until_iter=20)
    addons = harness.attach_hooks("none", final_gaussians=100)
    model = harness.train_iterations(range(1, steps + 1)).model
    model.prune_points(torch.arange(len(model._xyz)) < 3)
    addons.finish()
    assert f"instead of 100, because {cause}" in caplog.text
