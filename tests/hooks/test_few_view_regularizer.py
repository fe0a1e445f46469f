"""The opacity penalty and the position jitter, and their dependence on the number of views."""

import sys

import pytest
import torch
from harness import TrainerHarness, has_equal_parameters

import gs_addons as ga


def create_frozen_harness(monkeypatch, **schedule):
    harness = TrainerHarness(monkeypatch, **schedule)
    for group in harness.model.optimizer.param_groups:
        group["lr"] = 0.0
    return harness


def test_penalty_is_l1_on_opacity_per_training_pixel(monkeypatch):
    harness = TrainerHarness(monkeypatch)
    hook = ga.FewViewRegularizer(opacity_penalty=2.0, view_limit=4 * len(harness.views))
    run = harness.attach_hooks([hook]).run
    harness.train_iterations([1, 2])
    weight = 0.75 * 2.0 / (len(harness.views) * 64 * 48)
    expected = run.gradients_of(lambda primitives: weight * primitives.opacities.sum())
    torch.testing.assert_close(hook.extra_gradients(run), expected, atol=0, rtol=1e-4)


def test_penalty_fades_only_gaussians_that_no_view_needs(monkeypatch):
    harness = TrainerHarness(monkeypatch)
    harness.model._xyz.data[:10, 2] = -50  # behind the cameras
    run = harness.attach_hooks([ga.FewViewRegularizer(jitter=0)]).run
    initial = run.primitives.opacities
    harness.train_iterations(range(1, 41))
    ratios = run.primitives.opacities / initial
    assert ratios[:10].max() < 0.6 and ratios[10:].median() > 1


def test_jitter_is_in_the_training_render_only(monkeypatch):
    harness = create_frozen_harness(monkeypatch, iterations=40)
    means, view, rendered_means = harness.model._xyz, harness.views[0], []
    initial, expected = means.detach().clone(), harness.render(view)["render"]
    run = harness.attach_hooks([ga.FewViewRegularizer(jitter=0.4, view_limit=2 * len(harness.views))]).run
    rasterizer_class = sys.modules["diff_gaussian_rasterization"].GaussianRasterizer
    forward = rasterizer_class.forward
    monkeypatch.setattr(
        rasterizer_class, "forward", lambda *a, **k: rendered_means.append(k["means3D"]) or forward(*a, **k)
    )
    for iteration in range(1, 6):
        harness.run_backward(iteration)
        assert torch.equal(means, initial)
        harness.step_optimizer(iteration)
        with torch.no_grad():
            assert torch.equal(means, initial) and torch.equal(harness.render(view)["render"], expected)
    for jittered in (rendered_means[-2], rendered_means[-4]):
        distances = (jittered.detach() - initial).norm(dim=1) / run.primitives.scales.norm(dim=1)
        assert float(distances.square().mean().sqrt()) == pytest.approx(0.2, rel=0.1)
    assert not torch.equal(rendered_means[-2], rendered_means[-4])
    harness.addons.finish()
    assert torch.equal(harness.render(view)["render"], expected)


@pytest.mark.parametrize("options", [{"views": None}, {}])
def test_run_is_unchanged_without_views_or_with_enough_views(monkeypatch, caplog, options):
    baseline, harness = (TrainerHarness(monkeypatch, iterations=5) for _ in range(2))
    harness.attach_hooks([ga.FewViewRegularizer(view_limit=len(harness.views))], **options)
    assert has_equal_parameters(*(each.train_iterations(range(1, 6)).model for each in (baseline, harness)))
    assert "never fired" not in caplog.text
