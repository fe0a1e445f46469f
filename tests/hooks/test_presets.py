"""Gaussian counts, iteration counts and learning rates of the presets."""

import sys

import pytest
import torch
from harness import PAPER_SHARP_HOOKS, WARMUP_HOOKS, TrainerHarness, TrainingRecorder, run_trainer

import gs_addons as ga
from gs_addons.common.counts import parse_count
from gs_addons.core.floaters import find_floaters
from gs_addons.core.scores import compute_removal_scores
from gs_addons.gsplat.example import build_step_arguments
from gs_addons.hooks.length import get_iteration_count, plan_settings, scale_iteration_settings

LATE_RESET = "--opacity_reset_interval", 1000
FAST_LENGTH = ga.ShortSchedule.length


@pytest.mark.parametrize("family", ["vanilla_2023", "mip_splatting"])
@pytest.mark.parametrize(("addons", "max_fraction"), [(PAPER_SHARP_HOOKS, 1), (WARMUP_HOOKS, 1 / 3)])
def test_warmup_matches_baseline_and_its_peak_is_never_exceeded(monkeypatch, family, addons, max_fraction):
    baseline, actual = TrainingRecorder(), TrainingRecorder()
    baseline_model, _ = run_trainer(monkeypatch, family, *LATE_RESET, extra_hooks=[baseline])
    flags = "--addons", addons, "--addons_set", "blur.threshold=0.4"
    model, runner = run_trainer(monkeypatch, family, *LATE_RESET, *flags, extra_hooks=[actual])
    assert [actual.counts[i] for i in range(1, 41)] == [baseline.counts[i] for i in range(1, 41)]
    assert max(actual.counts.values()) == baseline.counts[40] and runner.run.counts["BlurDensifier"]["picked"]
    assert len(model._xyz) <= max_fraction * len(baseline_model._xyz)


@pytest.mark.parametrize(("start", "warmup_end"), [(38, 50), (41, 50), (25, 40)])
def test_warmup_is_extended_when_densification_starts_late(monkeypatch, start, warmup_end):
    baseline, actual, late_flags = TrainingRecorder(), TrainingRecorder(), (*LATE_RESET, "--densify_from_iter", start)
    run_trainer(monkeypatch, "vanilla_2023", *late_flags, extra_hooks=[baseline])
    run_trainer(monkeypatch, "vanilla_2023", *late_flags, "--addons", WARMUP_HOOKS, extra_hooks=[actual])
    assert max(actual.counts.values()) == baseline.counts[warmup_end] > baseline.counts[1]


def test_binding_budget_ends_warmup_and_loose_budget_has_no_effect(monkeypatch):
    def get_final_count(*flags):
        return len(run_trainer(monkeypatch, "vanilla_2023", "--addons", WARMUP_HOOKS, *flags)[0]._xyz)

    assert (
        get_final_count("--max_gaussians", 360) == 120 and get_final_count("--max_gaussians", "1M") == get_final_count()
    )


@pytest.mark.parametrize(
    ("flags", "expected_count"), [([], round(100 * FAST_LENGTH)), (["--iter", 100], 100), (["--iterations=7"], 7)]
)
def test_fast_sets_iteration_count_unless_given(monkeypatch, tmp_path, flags, expected_count):
    runner = run_trainer(monkeypatch, "vanilla_2023", "--addons", "fast", "-m", tmp_path, *flags)[1]
    assert runner.run.iteration == expected_count and (tmp_path / "model.pt").exists()


def test_short_run_scales_iteration_settings_proportionally():
    unscaled = {"densify_from_iter": 500, "opacity_reset_interval": 3000, "port": 6009, "checkpoint_iterations": []}
    scaled = {"densify_until_iter": 15_000, "position_lr_max_steps": 30_000, "save_iterations": [7000, 30_000]}
    assert list(scale_iteration_settings({**unscaled, **scaled}, 30_000, 9000).values()) == [4500, 9000, [9000]]
    assert build_step_arguments(ga.preset("fast"), ["default"]) == ["--max-steps", str(round(30_000 * FAST_LENGTH))]
    assert not build_step_arguments(ga.preset("fast"), ["--max_steps=5"]) and not build_step_arguments(
        ga.preset("sharp"), []
    )


@pytest.mark.skipif(sys.version_info < (3, 9), reason="the built-in trainer needs Python 3.9")
def test_built_in_trainer_uses_preset_iteration_count():
    from argparse import Namespace

    from gs_addons.commands.training_options import read_settings

    assert read_settings(Namespace(scene="x", addons="fast")).iterations == round(30_000 * FAST_LENGTH)
    assert read_settings(Namespace(scene="x", addons="fast", iterations="30k")).iterations == 30_000


def test_fast_sharp_takes_no_hook_or_setting_from_sharp():
    assert set(ga.preset("fast+sharp")) == set(ga.preset("fast", ["grid.final_prune=0.1", "schedule.length=0.3"]))


def test_sharp_plans_fewer_densifications_and_keeps_iteration_count():
    defaults = {"densify_from_iter": 500, "densify_until_iter": 15_000, "densification_interval": 100}
    assert get_iteration_count(ga.preset("sharp"), image_count=24) == 30_000
    planned = plan_settings(ga.preset("sharp"), defaults, 30_000, 30_000)
    assert planned == {"densify_from_iter": 187, "densification_interval": 375}


def test_preset_order_does_not_affect_settings():
    assert ga.preset("compact+fast+sharp") == ga.preset("sharp+fast+compact")


@pytest.mark.parametrize(("copies", "expected_factor"), [(1, 1), (7, ga.Annealer.size)])
def test_annealer_raises_lr_only_with_enough_pixels_and_always_decays(monkeypatch, copies, expected_factor):
    harness, hook = TrainerHarness(monkeypatch, iterations=30, densify_until_iter=10), ga.Annealer()
    run = harness.attach_hooks([hook], views=harness.views[: 1 if copies == 1 else 5] * copies).run
    assert not hook.learning_rates(harness.train_iterations(range(1, 11)).addons.run)
    assert hook.learning_rates(harness.train_iterations([11]) and run)["log_scales"] == pytest.approx(expected_factor)
    assert hook.learning_rates(harness.train_iterations(range(12, 31)) and run)["log_scales"] == pytest.approx(
        expected_factor * hook.end
    )


def test_scoring_samples_views_and_estimates_unsampled_gaussians(monkeypatch):
    harness, rendered = TrainerHarness(monkeypatch, columns=8), []
    masked_view = type(
        "MaskedView", (), {**vars(harness.views[0]), "alpha_mask": (torch.arange(64) < 20).float().expand(48, 64)}
    )

    def render_view(view):
        rendered.append(view)
        return harness.render(view)

    run = harness.attach_hooks([ga.FisherPruner()], views=[masked_view] * 3000, render=render_view).run
    is_masked = harness.train_iterations(range(1, 4)).model._xyz[:, 0] > 0.5
    rendered.clear()
    with torch.no_grad():
        assert (compute_removal_scores(run)[is_masked] > 0).any() and len(rendered) == 300
        assert not compute_removal_scores(run, [masked_view])[is_masked].any()


def test_find_floaters_marks_isolated_rarely_visible_gaussian_near_camera():
    means = torch.cat([torch.rand(1000, 3) + torch.tensor([0, 0, 5]), torch.tensor([[0, 0, 0.3], [0, 0.1, 0.3]])])
    visibility_counts = torch.cat([torch.ones(1001), torch.tensor([20.0])])
    assert find_floaters(means, visibility_counts, [torch.zeros(3)]).nonzero().tolist() == [[1000]]


@pytest.mark.parametrize("text", ["2M", "2m", "2e6", "2000k", "2,000,000", "2.000.000", "2 000 000", "2_000_000", 2e6])
def test_count_parser_accepts_suffixes_and_separators(text):
    assert parse_count("n", text) == 2_000_000 and isinstance(parse_count("n", text), int)
    assert ga.preset("sharp", ["blur.reference_pixels=2M"])[0].reference_pixels == 2_000_000


@pytest.mark.parametrize("text", ["1,5M", "1.5", "many", "", "1e999", "2,00"])
def test_count_parser_rejects_invalid_text(text):
    with pytest.raises(ga.AddonsError, match="n must be a whole number"):
        parse_count("n", text)
