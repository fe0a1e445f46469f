import pytest
import torch
from error_densifier import ErrorDensifier
from harness import ERROR_BASED_HOOKS, TrainerHarness, TrainingRecorder, run_trainer

import gs_addons as ga
from gs_addons.core.scores import compute_detail_scores, compute_removal_scores


def test_error_densifier_selects_trainer_count_at_highest_error(monkeypatch):
    harness = TrainerHarness(monkeypatch, densify_from_iter=0)
    for view in harness.views:
        view.original_image = harness.render(view)["render"].detach()
        view.original_image[:, :, 44:] = torch.rand(3, 48, 20)
    hook = ErrorDensifier(views=3)
    run = harness.attach_hooks([hook]).run
    harness.train_iterations(range(1, 10)).run_backward(10)
    trainer_selection = torch.arange(320) < 30
    selected = hook.select(run, ga.Candidates(trainer_selection, trainer_selection.float(), None)).picked
    assert run.counts["ErrorDensifier"] == {"views scored": 3}
    assert selected.sum() == 30 and (run.primitives.means[selected, 0] > 0.3).all()


@pytest.mark.parametrize("family", ["vanilla_2023", "mcmc"])
@pytest.mark.parametrize(("settings", "expected"), [([], 200), (["prune.keep=0.5"], 300), (["prune.stages=1"], 200)])
def test_staged_pruner_keeps_fraction_of_budget(monkeypatch, family, settings, expected):
    recorder, flags = TrainingRecorder(), [part for setting in settings for part in ("--addons_set", setting)]
    flags += (
        "--addons",
        ERROR_BASED_HOOKS,
        "--max_gaussians",
        600,
        "--densify_grad_threshold",
        1,
    )
    model, _ = run_trainer(
        monkeypatch, family, *flags, *["--cap_max", 600] * (family == "mcmc"), extra_hooks=[recorder]
    )
    assert (max(recorder.counts.values()), len(model._xyz)) == (600, expected)


@pytest.mark.parametrize(("settings", "expected"), [((), 0.37), (("--addons_set", "prune.keep=0.1"), 0.1)])
def test_compact_prunes_early_to_fraction_of_peak(monkeypatch, settings, expected):
    recorder, flags = TrainingRecorder(), ("--addons", "compact", "--max_gaussians", 400, *settings)
    model, _ = run_trainer(monkeypatch, "vanilla_2023", *flags, extra_hooks=[recorder])
    assert recorder.get_event_iterations("StagedPruner", "pruned") == [20, 24, 29, 34, 39, 44]
    assert recorder.counts[19] > 320 and len(model._xyz) == pytest.approx(expected * recorder.counts[19], abs=1)


def test_sparsity_penalty_applies_between_stages_until_enough_gaussians_have_faded(monkeypatch):
    harness = TrainerHarness(monkeypatch, iterations=30, densify_until_iter=10)
    hook = ga.StagedPruner(keep=0.25, stages=2, span=0.5)  # 320, 160 and 80 Gaussians
    run = harness.attach_hooks([hook]).run

    def compute_gradient(faded_count):
        logits = harness.model._opacity.data
        logits[:faded_count], logits[faded_count:] = -8, 0
        return hook.extra_gradients(run)["opacity_logits"][-1].item()

    assert not hook.extra_gradients(harness.train_iterations(range(1, 10)).addons.run)
    harness.train_iterations(range(10, 13))
    full_gradient = hook.sparsity / 160 * 0.5
    expected = [full_gradient, full_gradient / 2, 0, 0]
    assert [compute_gradient(count) for count in (0, 40, 80, 120)] == pytest.approx(expected)
    assert not ga.StagedPruner(keep=0.25, stages=2, span=0.5, sparsity=0).extra_gradients(run)
    assert not hook.extra_gradients(harness.train_iterations(range(13, 22)).addons.run)


def test_sparsity_penalty_waits_for_one_pass_over_views(monkeypatch):
    harness = TrainerHarness(monkeypatch, iterations=30, densify_until_iter=2)
    hook = ga.StagedPruner(stages=2, span=0.9)
    run = harness.attach_hooks([hook], views=harness.views * 2).run
    harness.train_iterations(range(1, 14))
    assert run.counts["StagedPruner"]["steps"] == 13 - 2 * len(harness.views)


def test_detail_score_is_lower_for_mostly_masked_gaussian(monkeypatch):
    harness = TrainerHarness(monkeypatch)
    model = harness.model
    model.prune_points(torch.arange(320) >= 2)
    model._xyz.data[:] = torch.tensor([[-0.6, 0, 0], [0.12, 0, 0]])
    model._scaling.data[:] = torch.tensor(0.15).log()
    for view in harness.views:
        view.original_image.fill_(0.5)
        view.alpha_mask = (torch.arange(64) < 32).float().expand(1, 48, 64)
    run = harness.attach_hooks([ga.StagedPruner()], views=harness.views * 16).run
    with torch.no_grad():
        (unmasked, masked), (unmasked_detail, masked_detail) = compute_removal_scores(run), compute_detail_scores(run)
    assert masked_detail / unmasked_detail < 0.05 * masked / unmasked


def test_detail_score_favors_small_gaussian_over_large_smooth_one(monkeypatch):
    harness = TrainerHarness(monkeypatch)
    model = harness.model
    model.prune_points(torch.arange(320) >= 2)
    model._xyz.data[:] = torch.tensor([[-0.6, 0, 0], [0.4, 0, 0]])
    model._scaling.data[:] = torch.tensor([[0.02], [0.2]]).log()
    model._features_dc.data[1] = -1
    for view in harness.views:
        view.original_image.fill_(0.5)
    run = harness.attach_hooks([ga.StagedPruner()], views=harness.views * 8).run
    with torch.no_grad():
        (small, wide), (small_detail, wide_detail) = compute_removal_scores(run), compute_detail_scores(run)
    assert small_detail / wide_detail > 2 * small / wide
