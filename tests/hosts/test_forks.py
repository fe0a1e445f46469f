"""Forks of 3DGS either work or fail early with the reason."""

import itertools
import shutil

import pytest
import torch
import toy
from fork_variants import RESTRICTED_FORKS, SUPPORTED_FORKS, write_fork
from harness import (
    PAPER_SHARP_HOOKS,
    SELECTING_HOOKS,
    TRAINERS_DIRECTORY,
    ScriptedEditHook,
    TrainerHarness,
    TrainingRecorder,
    has_equal_parameters,
    has_every_hook_fired,
    run_trainer,
)
from hypothesis import given
from hypothesis import strategies as st

import gs_addons as ga
from gs_addons.cli import main
from gs_addons.core.renderer import UnrenderableViews
from gs_addons.cuda_emulation import generic_rasterizer
from gs_addons.cuda_emulation.install import build_extension_modules
from gs_addons.hosts import large_inputs
from gs_addons.hosts.densification_diff import find_source_indices

SHORT_SCHEDULE = "--iterations", 60, "--densify_until_iter", 42, "--densification_interval", 5, "--densify_from_iter", 4
SHORT_SCHEDULE += "--opacity_reset_interval", 1000


@pytest.fixture
def train(monkeypatch, tmp_path):
    return lambda variant, *flags, **options: run_trainer(
        monkeypatch, write_fork(tmp_path, variant), *SHORT_SCHEDULE, *flags, **options
    )


@pytest.mark.parametrize("variant", [*SUPPORTED_FORKS, *RESTRICTED_FORKS])
def test_patched_fork_matches_original_without_flags(train, variant):
    (baseline, _), (actual, runner) = (train(variant, "--iterations", 12, patch=patch) for patch in (False, True))
    assert has_equal_parameters(baseline, actual) and runner is None


@pytest.mark.parametrize("variant", SUPPORTED_FORKS)
def test_presets_and_count_limits_work_on_fork(train, monkeypatch, caplog, variant):
    counts, settings = [], "attenuation.every=10,blur.threshold=0.5"
    monkeypatch.setattr(toy, "save_checkpoint", lambda model, *_: counts.append(len(model._xyz)))
    flags = "--addons_set", settings, "--max_gaussians", 400, "--final_gaussians", 150
    model, runner = train(variant, "--addons", f"{SELECTING_HOOKS}+denoise", *flags)
    assert 350 < max(counts) <= 400 and len(model._xyz) == 150
    assert has_every_hook_fired(runner), runner.summary()
    assert "pruning" not in caplog.text and "disabled" not in caplog.text and "skipped pruning" not in caplog.text
    assert all(values.isfinite().all() for values in model.get_rows())


@pytest.mark.parametrize("variant", SUPPORTED_FORKS)
def test_compact_reaches_final_count_within_budget_on_fork(train, variant):
    recorder, limits = TrainingRecorder(), ("--max_gaussians", 400, "--final_gaussians", 150)
    model, runner = train(variant, "--addons", "compact", *limits, extra_hooks=[recorder])
    assert max(recorder.counts.values()) <= 400 and len(model._xyz) == 150
    assert runner.status == "finished" and runner.run.counts["StagedPruner"]["pruned"], runner.summary()


@pytest.mark.parametrize("variant", [*SUPPORTED_FORKS, "per-view offsets", "offset scales"])
def test_fast_replaces_fork_densification(train, monkeypatch, caplog, variant):
    counts = []
    monkeypatch.setattr(toy, "save_checkpoint", lambda model, *_: counts.append(len(model._xyz)))
    model, runner = train(variant, "--addons", "fast", "--max_gaussians", 400, "--densify_grad_threshold", 5e-4)
    assert 345 < max(counts) <= 400 and any(runner.run.counts["GridDensifier"].values()), runner.summary()
    assert "pruning" not in caplog.text and "disabled" not in caplog.text
    assert all(values.isfinite().all() for values in model.get_rows())


@pytest.mark.parametrize("preset", ["fast", "sharp", "compact"])
def test_planned_densification_stays_under_a_forks_target_count(train, preset):
    """The plan starts one interval before the fork's first densification."""
    flags = "--densify_from_iter", 5, "--densify_grad_threshold", 1e-5
    runner = train("own target count", "--addons", preset, *flags)[1]
    assert runner.run.schedule.densifications[0] == 5 and runner.run.counts["GridDensifier"]["split"]


def test_blur_selection_is_split_after_custom_policy(train):
    runner = train("custom policy", "--addons", PAPER_SHARP_HOOKS, "--addons_set", "blur.threshold=0.5")[1]
    assert runner.run.counts["LongAxisSplitter"]["split"]


def test_split_over_budget_is_rolled_back_completely(monkeypatch):
    harness = TrainerHarness(monkeypatch, densify_from_iter=0, densify_until_iter=11)
    harness.attach_hooks("none", max_gaussians=320)
    before = harness.train_iterations(range(1, 10)).compute_error()
    harness.run_backward(10)
    with torch.no_grad():
        harness.model.split_rows(torch.arange(320) % 2 == 0, 1e-3)
    assert len(harness.model._xyz) == 480
    harness.step_optimizer(10)
    assert len(harness.model._xyz) == 320 and harness.compute_error() == pytest.approx(before, rel=1e-3)


def test_densification_between_iterations_is_tracked_before_optimizer_step(train):
    model, runner = train("densification between iterations", "--max_gaussians", 520)
    budget_counters = runner.run.counts["Budget"]
    assert len(model._xyz) == 520 and budget_counters == {"picks held back": 8 * 40 - 200}
    initial_means = train("densification between iterations", "--iterations", 1, patch=False)[0]._xyz
    assert torch.cdist(initial_means, model._xyz).amin(1).max() < 0.1


@pytest.mark.parametrize("variant", ["custom scale activation", "flat first axis"])
def test_split_reduces_scales_with_custom_activation(monkeypatch, tmp_path, variant):
    harness, rows = TrainerHarness(monkeypatch, write_fork(tmp_path, variant)), torch.arange(320)
    splitter = ga.LongAxisSplitter(long_scale=0.5, short_scale=0.5)
    harness.attach_hooks([ScriptedEditHook([2], lambda run: ga.Edit(split=splitter.split(run, rows)))])
    harness.model.optimizer.param_groups[4]["lr"] = 0
    before = harness.train_iterations([1]).model.get_scaling.detach()
    after = harness.train_iterations([2]).model.get_scaling.detach()
    torch.testing.assert_close(after, before.repeat(2, 1) / 2, rtol=1e-3, atol=1e-6)


@given(st.lists(st.integers(0, 11), max_size=30))
def test_source_indices_match_each_original_row_once(rows):
    means = torch.arange(36.0).view(12, 3)
    source_indices = find_source_indices(means[:8], means[rows]).tolist()
    assert source_indices == [
        row if row < 8 and row not in rows[:position] else -1 for position, row in enumerate(rows)
    ]


@pytest.mark.parametrize(
    ("variant", "addons", "message", "supported_addons"),
    [
        ("frozen geometry", "sharp", "not anchors with a network or frozen geometry", None),
        ("postprocessed image", "sharp", "differs from the training loop's", "none"),
        ("gamma", "sharp", "does not blend colors linearly", "denoise"),
        ("offset scales", "denoise", "scales do not increase", "compact"),
        ("external per-row tensor", "denoise", "per-Gaussian tensor outside the model", None),
    ],
)
def test_failed_initial_check_aborts_run_and_other_presets_still_work(
    train, variant, addons, message, supported_addons
):
    recorder = TrainingRecorder()
    with pytest.raises(SystemExit, match=message):
        train(variant, "--addons", addons, extra_hooks=[recorder])
    assert not recorder.counts
    if supported_addons:
        assert len(train(variant, "--addons", supported_addons, "--max_gaussians", 330)[0]._xyz) <= 330


def test_single_view_render_never_scores_other_views(train, monkeypatch):
    rendered_uids, rasterize = [], toy.rasterize_model
    monkeypatch.setattr(
        toy, "rasterize_model", lambda camera, *rest: rendered_uids.append(camera.uid) or rasterize(camera, *rest)
    )
    model, runner = train("per-view offsets", "--addons", "compact")
    assert [uid for uid, _ in itertools.groupby(rendered_uids)] == [step * 3 % 5 for step in range(1, 61)]
    assert len(model._xyz) == pytest.approx(0.37 * runner.run.numbers["prune.peak"], abs=1)
    assert runner.run.numbers["anneal.pixels"] == 5 * 64 * 48
    with pytest.raises(SystemExit, match="takes scale_factor, which its loop computes for the current view"):
        train("per-view offsets", "--addons", "denoise", "--addons_set", "fisher.score=trace")


def test_renderer_tracks_replaced_views(train):
    runner = train("replaced views", "--addons", "denoise")[1]
    assert [view.image_width for view in runner.run.renderer.views] == [96] * 5


def test_pruner_removes_zero_gradient_rows_first_without_renderable_views(monkeypatch):
    harness = TrainerHarness(monkeypatch, iterations=20, densify_until_iter=10)
    harness.model._xyz.data[::8, 2] = -50
    harness.attach_hooks([ga.FisherPruner(1 / 8)], views=UnrenderableViews("offsets", harness.views))
    means = harness.train_iterations(range(1, 12)).model._xyz
    assert len(means) == 280 and means[:, 2].min() > -1


def test_failed_late_check_disables_hooks_and_training_continues(train, caplog):
    model, runner = train("opacity activation changes", "--addons", "denoise")
    assert "at iteration 40, the model's opacity is neither" in caplog.text
    assert "pruned" not in runner.run.counts["FisherPruner"] and len(model._xyz) > 320


def test_pruners_do_not_prune_when_all_scores_are_zero(monkeypatch, caplog):
    harness = TrainerHarness(monkeypatch, iterations=20, densify_until_iter=5)
    empty_views = [toy.Camera(0)]
    empty_views[0].world_view_transform[3, 2] = -50
    harness.attach_hooks([ga.StagedPruner(), ga.FisherPruner()], views=empty_views)
    assert len(harness.train_iterations(range(1, 21)).model._xyz) == 320 and "skipped pruning" in caplog.text


def test_opacity_reset_is_kept_when_trainer_never_densifies(monkeypatch, caplog):
    harness = TrainerHarness(monkeypatch)
    harness.attach_hooks([ga.BlurDensifier(), ga.SoftOpacityAttenuator()])
    harness.train_iterations(range(1, 32)).model.reset_opacity()
    assert harness.model._opacity.max() <= -2 and "has not densified" in caplog.text


@pytest.mark.parametrize(("family", "name"), [("mip_splatting", "quantile"), ("mcmc", "multinomial")])
def test_trainer_calls_work_above_torch_size_limit(monkeypatch, family, name):
    monkeypatch.setattr(large_inputs, "LIMIT", 100)
    values = torch.rand(300)
    with large_inputs.patch_size_limits(300):
        actual = torch.quantile(values, 0.37)
    assert actual == pytest.approx(float(torch.quantile(values, 0.37)))
    monkeypatch.setattr(torch, name, None)
    assert len(run_trainer(monkeypatch, family, "--iterations", 25, "--max_gaussians", 999)[0]._xyz) > 320


def test_emulation_supports_custom_rasterizer_and_logs_placeholders(train, caplog):
    generic_rasterizer._warn_once.cache_clear()
    assert train("custom rasterizer", "--addons", "sharp")[1].run.counts["BlurDensifier"]["blur updates"]
    assert "only placeholders: weights, allmap" in caplog.text


def test_unknown_extension_imports_and_fails_only_when_called(tmp_path):
    package = tmp_path / "submodules" / "custom" / "diff_gaussian_rasterization"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("from . import _C\n\nclass Order:\n    NEAREST = 1\n")
    script = tmp_path / "train.py"
    script.write_text("from diff_gaussian_rasterization import Order\nfrom simple_knn._C import nearest_rows\n")
    modules = build_extension_modules("GaussianRasterizer", script)
    assert modules["diff_gaussian_rasterization"].Order.NEAREST == 1
    with pytest.raises(ga.AddonsError, match=r"simple_knn\._C\.nearest_rows, a custom CUDA function"):
        modules["simple_knn._C"].nearest_rows()


def test_doctor_reports_works_only_after_smoke_test(tmp_path, capsys, monkeypatch):
    pytest.importorskip("PIL")
    monkeypatch.setattr("gs_addons.commands.doctor.PRESETS", ["none", "sharp", "denoise"])
    shutil.copy(TRAINERS_DIRECTORY / "toy.py", tmp_path)
    write_fork(tmp_path, "offset scales")
    assert main(["doctor", str(tmp_path)]) == 0
    assert "patchable, not tested" in capsys.readouterr().out
    assert main(["doctor", str(tmp_path), "--demo", "--flags=--densify_from_iter 5 --densification_interval 6"]) == 1
    none, sharp, denoise = capsys.readouterr().out.splitlines()[-3:]
    assert "  works" in none and "  works" in sharp and "does not work: the model's scales" in denoise
    assert sorted(path.name for path in tmp_path.iterdir()) == ["toy.py", "train.py"]


def test_helper_that_a_late_phase_creates_follows_the_hooks_edits(monkeypatch, tmp_path):
    source = (TRAINERS_DIRECTORY / "vanilla_2023.py").read_text()
    late_phase = (
        "        if step == 53:\n"
        "            helper = toy.argparse.Namespace(model=model, anchors=model._opacity.detach().clone())\n"
        "        if step > 53:\n"
        "            loss = loss + (model._opacity - helper.anchors).square().mean()\n"
    )
    (tmp_path / "train.py").write_text(
        source.replace("        loss.backward()", f"{late_phase}        loss.backward()")
    )
    model, runner = run_trainer(monkeypatch, tmp_path / "train.py", "--addons", "fast", "--final_gaussians", 100)
    assert runner.status == "finished" and len(model._xyz) == 100
