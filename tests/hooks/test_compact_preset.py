import pytest
import torch
from harness import ERROR_BASED_HOOKS, PAPER_SHARP_HOOKS, TrainerHarness, TrainingRecorder, run_trainer

import gs_addons as ga
from gs_addons.core.scores import compute_detail_scores, compute_removal_scores


def test_error_densifier_selects_trainer_count_at_highest_error(monkeypatch):
    harness = TrainerHarness(monkeypatch, densify_from_iter=0)
    for view in harness.views:
        view.original_image = harness.render(view)["render"].detach()
        view.original_image[:, :, 44:] = torch.rand(3, 48, 20)
    hook = ga.ErrorDensifier(views=3, wait=0)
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
        "--addons_set",
        "error.wait=0",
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


@pytest.mark.parametrize(("budget", "expected"), [("1M", 0.24), (400, 1 / 3)])
def test_staged_pruner_without_keep_prunes_less_under_binding_budget(monkeypatch, budget, expected):
    recorder = TrainingRecorder()
    hooks = [ga.StagedPruner(keep=None), recorder]
    model, _ = run_trainer(monkeypatch, "vanilla_2023", "--max_gaussians", budget, extra_hooks=hooks)
    assert len(model._xyz) == pytest.approx(expected * recorder.counts[59], abs=1)


def test_sparsity_penalty_applies_between_stages_until_enough_gaussians_have_faded(monkeypatch):
    harness = TrainerHarness(monkeypatch, iterations=30, densify_until_iter=10)
    hook = ga.StagedPruner(keep=0.25, stages=2, span=0.5, keep_reset=True)  # 320, 160 and 80 Gaussians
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
    hook = ga.StagedPruner(stages=2, span=0.9, keep_reset=True)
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


def test_attenuator_does_not_prune_gaussians_added_to_fill_budget(monkeypatch):
    flags = (
        "--addons",
        f"{PAPER_SHARP_HOOKS}+{ERROR_BASED_HOOKS}",
        "--addons_set",
        "blur.wait=0,error.wait=0",
        "--addons_set",
        "blur.threshold=20",
        "--max_gaussians",
        600,
    )
    _, runner = run_trainer(monkeypatch, "vanilla_2023", *flags)
    assert "pruned" not in runner.run.counts["SoftOpacityAttenuator"]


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


def measure_learning_rates(iterations, get_trainer_lr, steps):
    shapes = {"xyz": 3, "scaling": 3, "rotation": 4, "opacity": 1}
    groups = [{"name": n, "params": [torch.zeros(2, size, requires_grad=True)]} for n, size in shapes.items()]
    optimizer = ga.with_hooks(ga.ShortRunPacer(), iterations=iterations)(torch.optim.SGD(groups, lr=1.0))
    learning_rates = {}
    for step in steps:
        optimizer.addons._controller._state.iteration, groups[0]["lr"] = step, get_trainer_lr(step)
        for group in groups:
            group["params"][0].data.zero_()
            group["params"][0].grad = -torch.ones_like(group["params"][0])
        optimizer.step()
        assert [group["lr"] for group in groups] == [get_trainer_lr(step), 1, 1, 1]
        learning_rates[step] = [group["params"][0].max().item() for group in groups]
    return learning_rates


@pytest.mark.parametrize("decay_length", [10_000, 30_000])
def test_pacer_raises_learning_rates_and_completes_decay_in_short_run(decay_length):
    learning_rates = measure_learning_rates(10_000, lambda step: 0.01 ** (step / decay_length), [0, 5000, 5001, 9999])
    assert learning_rates[0] == pytest.approx([3, 1, 3**1.5, 1], rel=1e-3)
    assert learning_rates[5000] == pytest.approx([0.3, 1, 3**1.5, 1], rel=1e-3)
    assert learning_rates[5001] == pytest.approx([0.75, 3, 3**1.5, 3], rel=1e-3)
    assert learning_rates[9999] == pytest.approx([0.075, 1, 3**0.5, 1], rel=1e-3)


def test_pacer_keeps_full_run_learning_rates_and_clamps_factors_in_tiny_run():
    pacer = ga.ShortRunPacer()
    assert measure_learning_rates(30_000, lambda _: 0.5, [0, 20_000])[20_000] == [0.5, 1, 1, 1]
    assert measure_learning_rates(100, lambda _: 1, [0])[0] == [pacer.position_limit, 1, pacer.rotation_limit, 1]
