"""Gaussian counts, iteration counts and learning rates of the presets."""

import sys

import pytest
import torch
from harness import TrainerHarness, run_trainer

import gs_addons as ga
from gs_addons.common.counts import parse_count
from gs_addons.core.scores import compute_removal_scores


@pytest.mark.skipif(sys.version_info < (3, 9), reason="the built-in trainer needs Python 3.9")
def test_built_in_trainer_uses_preset_iteration_count():
    from argparse import Namespace

    from gs_addons.commands.training_options import read_settings, shorten_run

    for iterations, view_count, expected in ((None, 185, 6000), (None, 24, 3000), ("30k", 24, 30_000)):
        arguments = Namespace(scene="x", addons="fast", iterations=iterations)
        assert shorten_run(arguments, read_settings(arguments), view_count).iterations == expected


@pytest.mark.parametrize(
    "setting",
    ["blur.wait=0", "attenuation.wait=0", "prune.wait=0", "attenuation.final_prune=0", "attenuation.keep_reset=true",
     "prune.keep_reset=true"],
)  # fmt: skip
def test_removed_setting_is_an_error(setting):
    with pytest.raises(ga.AddonsError, match="has no setting"):
        ga.preset("compact", [setting])


@pytest.mark.parametrize(
    ("setting", "flag"),
    [("schedule.length=0.5", "--iterations"), ("prune.keep=0.5", "--final_gaussians"),
     ("GridDensifier.final_prune=0.1", "--final_gaussians")],
)  # fmt: skip
def test_setting_that_a_flag_overrides_is_an_error(monkeypatch, setting, flag):
    with pytest.raises(SystemExit, match=f"{setting} has no effect with {flag}"):
        run_trainer(monkeypatch, "vanilla_2023", "--addons", "fast+compact", "--addons_set", setting, flag, 50)


def test_fast_sharp_takes_no_hook_or_setting_from_sharp():
    assert set(ga.preset("fast+sharp")) == set(ga.preset("fast", ["grid.final_prune=0.1", "schedule.length=0.3"]))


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


@pytest.mark.parametrize("text", ["2M", "2m", "2e6", "2000k", "2,000,000", "2.000.000", "2 000 000", "2_000_000", 2e6])
def test_count_parser_accepts_suffixes_and_separators(text):
    assert parse_count("n", text) == 2_000_000 and isinstance(parse_count("n", text), int)
    assert ga.preset("sharp", ["blur.reference_pixels=2M"])[0].reference_pixels == 2_000_000


@pytest.mark.parametrize("text", ["1,5M", "1.5", "many", "", "1e999", "2,00"])
def test_count_parser_rejects_invalid_text(text):
    with pytest.raises(ga.AddonsError, match="n must be a whole number"):
        parse_count("n", text)
