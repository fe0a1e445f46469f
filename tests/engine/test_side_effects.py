"""A hook changes only what it requests, and the summary reports what it changed."""

import pytest
import torch
from harness import FAMILIES, ScriptedEditHook, TrainerHarness, has_equal_parameters, run_trainer

import gs_addons as ga

# The trainer densifies and resets opacities after 5/6 of the run.
LATE_SCHEDULE = "--iterations", 24, "--densify_until_iter", 1000, "--densification_interval", 11
LATE_SCHEDULE += "--opacity_reset_interval", 21


class IdleHook(ga.Hook):
    def select(self, run, candidates):
        return candidates

    def after_step(self, run):
        return None


@pytest.mark.parametrize("family", FAMILIES)
def test_idle_hook_gives_the_unpatched_model(monkeypatch, family):
    expected, _ = run_trainer(monkeypatch, family, *LATE_SCHEDULE, patch=False)
    actual, runner = run_trainer(monkeypatch, family, *LATE_SCHEDULE, extra_hooks=[IdleHook()])
    assert has_equal_parameters(expected, actual) and "IdleHook: never fired" in runner.summary()


def test_idle_hook_keeps_densification_after_densify_until_iter(monkeypatch):
    counts = []
    for hooks in ([], [IdleHook()]):
        harness = TrainerHarness(monkeypatch, iterations=20, densify_until_iter=2)
        harness.attach_hooks(hooks)
        harness.train_iterations(range(1, 5)).run_backward(5)
        with torch.no_grad():
            harness.model.densify_and_prune(1e-4, 0.005, 4.0, None)
        harness.step_optimizer(5)
        counts.append(len(harness.model._xyz))
    assert counts[0] == counts[1] > 320


def test_prune_at_growth_end_is_not_undone(monkeypatch):
    pruner = ScriptedEditHook([20], lambda run: ga.Edit(prune=torch.arange(len(run.primitives.means)) >= 100))
    model, runner = run_trainer(monkeypatch, "vanilla_2023", *LATE_SCHEDULE, extra_hooks=[pruner])
    assert runner.run.schedule.growth_end == 20 and len(model._xyz) <= 100


@pytest.mark.parametrize(
    ("stage", "function"),
    [
        ("extra_gradients", lambda _, run: run.gradients_of(lambda gaussians: gaussians.opacities.mean())),
        ("learning_rates", lambda _, run: {"means": 2.0}),
        ("after_update", lambda _, run: torch.zeros_like(run.primitives.means)),
    ],
)
def test_summary_counts_steps_of_hook_without_counters(monkeypatch, stage, function):
    harness = TrainerHarness(monkeypatch)
    addons = harness.attach_hooks([type("Custom", (ga.Hook,), {stage: function})()])
    harness.train_iterations(range(1, 4))
    assert "Custom: 3 steps" in addons.summary()


def test_gradients_of_rendered_penalty_match_autograd(monkeypatch):
    harness = TrainerHarness(monkeypatch)
    run, view = harness.attach_hooks([IdleHook()]).run, harness.views[0]
    with torch.no_grad():
        actual = run.gradients_of(lambda gaussians: run.renderer.render(view).sum() + gaussians.opacity_logits.sum())
    (expected,) = torch.autograd.grad(harness.render(view)["render"].sum(), harness.model._opacity)
    torch.testing.assert_close(actual["opacity_logits"], expected.view(-1) + 1)
    assert actual["means"].any() and harness.model._opacity.grad is None
    with pytest.raises(ga.AddonsError, match="penalty has no gradient"):
        run.gradients_of(lambda _: torch.ones(()))
