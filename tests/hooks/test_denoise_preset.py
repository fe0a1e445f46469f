import math

import pytest
import torch
from bare_optimizer import get_group_parameters, make_groups, run_optimizer_steps
from harness import TrainerHarness, TrainingRecorder

import gs_addons as ga
from gs_addons.core.scores import compute_fisher_trace, compute_removal_scores
from gs_addons.ops.geometry import divide_opacity


def test_sgld_drift_adds_five_percent_to_adam_step():
    start = get_group_parameters(torch.optim.Adam(make_groups()))[0]
    steps = []
    for wrap in (lambda adam: adam, ga.with_hooks(ga.MomentumSGLD(denoise=0), iterations=1000)):
        optimizer = wrap(torch.optim.Adam(make_groups(), eps=1e-15))
        run_optimizer_steps(optimizer, 1)
        steps.append(get_group_parameters(optimizer)[0] - start)
    assert torch.allclose(steps[1], 1.05 * steps[0], atol=1e-6)


@pytest.mark.parametrize("hook", [ga.MomentumSGLD(0.05, 0, 0), ga.MomentumSGLD(0, 0.5, 0), ga.MomentumSGLD(0, 0, 5e5)])
def test_sgld_terms_scale_with_scene_units(hook):
    def compute_hook_offset(unit):
        means = []
        for hooks in ([], [hook]):
            groups = make_groups()
            xyz, log_scales, _, logits = (group["params"][0] for group in groups)
            xyz.data *= unit
            log_scales.data += math.log(unit) - 5
            logits.data -= 6
            groups[0]["lr"] *= unit / 10
            optimizer = ga.with_hooks(*hooks, iterations=100)(torch.optim.Adam(groups, eps=1e-15))
            ((xyz / unit).square().sum() + (log_scales.exp() / unit).sum()).backward()
            optimizer.step()
            means.append(xyz.detach().double())
        return means[1] - means[0]

    assert (compute_hook_offset(1000) / 1000 - compute_hook_offset(1)).norm() < 5e-3 * compute_hook_offset(1).norm()


def test_sgld_adds_no_noise_by_default_without_trainer_noise():
    optimizer = ga.with_hooks(ga.MomentumSGLD(drift=0, denoise=0), iterations=9)(torch.optim.Adam(make_groups()))
    assert run_optimizer_steps(optimizer, 2).addons.run.counts == {"MomentumSGLD": {}}


def test_fisher_trace_equals_sum_of_singular_values(monkeypatch):
    harness = TrainerHarness(monkeypatch).train_iterations(range(1, 10))
    run, model = harness.attach_hooks([ga.FisherPruner()]).run, harness.model
    fisher = torch.zeros(320, 6, 6, dtype=torch.float64)
    for view in harness.views:
        loss = (harness.render(view)["render"] - view.original_image).square().sum()
        mean_gradient, scale_gradient = torch.autograd.grad(loss, [model._xyz, model._scaling])
        gradient = torch.cat([mean_gradient * run.extent, scale_gradient], 1).double()
        fisher += gradient[:, :, None] * gradient[:, None]
    assert torch.allclose(compute_fisher_trace(run).double(), torch.linalg.svdvals(fisher).sum(1), rtol=1e-4)


def test_removal_score_approximates_change_from_removing_gaussian(monkeypatch):
    harness = TrainerHarness(monkeypatch, columns=8).train_iterations(range(1, 20))
    logits = harness.model._opacity.data
    logits[:] = torch.linspace(-3, 3, len(logits))[torch.randperm(len(logits)), None]
    logits[20] = 30  # saturates the sigmoid, so its gradient is zero
    score = compute_removal_scores(harness.attach_hooks([ga.FisherPruner()]).run, harness.views * 40) / 40

    def render_views():
        return torch.stack([harness.render(view)["render"].detach() for view in harness.views])

    reference = render_views()
    for row in range(0, len(logits), 4):
        original_logit, logits[row] = float(logits[row]), -30
        assert float(score[row]) == pytest.approx(float((render_views() - reference).square().sum()), rel=0.35)
        logits[row] = original_logit


@pytest.mark.parametrize("score", ["removal", "trace"])
def test_scoring_renders_each_view_once_and_preserves_trainer_state(monkeypatch, score):
    harness, rendered = TrainerHarness(monkeypatch), []
    hook = ga.FisherPruner(score=score)
    run = harness.attach_hooks(
        [hook], render=lambda view: rendered.append((view, torch.rand(1))) or harness.render(view)
    ).run
    harness.run_backward(60)

    def get_trainer_state():
        model = harness.model
        return [
            t.clone()
            for t in (model._xyz.grad, model._opacity.grad, model._opacity, model.denom, torch.get_rng_state())
        ]

    before = get_trainer_state()
    rendered.clear()  # discard the renders of the first-iteration checks
    assert hook.after_step(run).prune.sum() == 32
    assert [view for view, _ in rendered] == harness.views
    assert all(torch.equal(*pair) for pair in zip(before, get_trainer_state()))


def test_pruning_by_score_adds_less_error_than_random_pruning(monkeypatch):
    errors = {}
    for name in ("removal", "trace", "random"):
        harness = TrainerHarness(monkeypatch, columns=40).train_iterations(range(1, 60))
        run = harness.attach_hooks([ga.FisherPruner()]).run
        score = {
            "removal": compute_removal_scores,
            "trace": compute_fisher_trace,
            "random": lambda run: torch.rand(1280),
        }[name](run)
        before = harness.compute_error()
        harness.model.prune_points(score < score.quantile(0.25))
        errors[name] = harness.compute_error() - before
    assert max(errors["removal"], errors["trace"]) < errors["random"] / 2


def test_denoise_prunes_once_and_splits_five_times_for_ten_percent_fewer_gaussians(monkeypatch):
    harness, recorder = (
        TrainerHarness(monkeypatch, "mcmc", columns=120, iterations=60, densify_until_iter=40),
        TrainingRecorder(),
    )
    harness.attach_hooks(["denoise", recorder])
    harness.train_iterations(range(1, 61))
    assert recorder.get_event_iterations("FisherPruner", "pruned") == [40]
    assert recorder.get_event_iterations("CoherenceSplitter", "split") == [42, 44, 46, 48, 50]
    assert 0.895 < recorder.counts[59] / recorder.counts[1] <= 0.9


def test_coherence_splitter_splits_most_isolated_visible_gaussian_and_preserves_render(monkeypatch):
    harness = TrainerHarness(monkeypatch, iterations=24, densify_until_iter=20)
    model = harness.model
    model._xyz.data[0], model._xyz.data[1] = torch.tensor([0, 0, -50.0]), torch.tensor([0, 0.2, -0.7])
    model._xyz.data[2], model._scaling.data[2] = (
        torch.tensor([0, 0, 9.0]),
        2,
    )  # a background Gaussian: visible and more isolated
    for group in model.optimizer.param_groups:
        group["lr"] = 0
    harness.attach_hooks([ga.CoherenceSplitter(times=1)])
    before = harness.render(harness.views[0])["render"]
    harness.train_iterations(range(1, 25))
    assert model._xyz[320:].tolist() == [model._xyz[1].tolist()]
    assert (harness.render(harness.views[0])["render"] - before).abs().max() < 0.02


def test_split_opacity_matches_double_sum_and_handles_tiny_opacity():
    for opacity, copies in ((0.3, 1), (0.3, 2), (0.9, 7), (0.999, 30)):
        child_opacity = 1 - (1 - opacity) ** (1 / copies)
        terms = ((i - 1, k) for i in range(1, copies + 1) for k in range(i))
        summands = [
            math.factorial(n)
            / math.factorial(k)
            / math.factorial(n - k)
            * (-1) ** k
            * child_opacity ** (k + 1)
            / (k + 1) ** 0.5
            for n, k in terms
        ]
        result = divide_opacity(torch.tensor([opacity], dtype=torch.float64), torch.tensor([copies]))
        assert [float(value) for value in result] == pytest.approx([child_opacity, opacity / sum(summands)])
    assert [float(value) for value in divide_opacity(torch.tensor([1e-12]), torch.tensor([2]))] == pytest.approx(
        [5e-13, 1], abs=0, rel=1e-5
    )
