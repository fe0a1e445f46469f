"""Depth maps, per-Gaussian error sums and the absolute screen gradient, through each interface."""

import pytest
import torch
import toy
from harness import FAMILIES, ScriptedEditHook, TrainerHarness, has_equal_parameters, run_trainer
from signal_probes import GradientProbe, SignalProbe

import gs_addons as ga

SHORT_SCHEDULE = "--iterations=6", "--densify_from_iter=1", "--densify_until_iter=5", "--densification_interval=2"


@pytest.mark.parametrize("family", FAMILIES)
def test_signals_leave_patched_trainer_unchanged(monkeypatch, family):
    flags, probe = (*SHORT_SCHEDULE, "--random_background"), SignalProbe()
    baseline, actual = (run_trainer(monkeypatch, family, *flags, extra_hooks=hooks)[0] for hooks in ([], [probe]))
    assert has_equal_parameters(baseline, actual)
    probe.check_wall()


def test_signals_work_under_with_hooks(monkeypatch):
    harness, probe = TrainerHarness(monkeypatch), SignalProbe()
    ga.with_hooks(probe, iterations=9, views=harness.views, render=harness.render)(harness.model.optimizer)
    harness.train_iterations([1])
    probe.check_wall()


def test_signals_leave_built_in_trainer_unchanged():
    pytest.importorskip("pycolmap")  # the `train` extra
    from gs_addons.datasets.demo import demo_scene
    from gs_addons.trainer.loop import Trainer
    from gs_addons.trainer.settings import TrainerConfig

    scene, probe = demo_scene(24), SignalProbe()
    trainers = [Trainer(scene, TrainerConfig(iterations=9), torch.device("cpu"), hooks=h) for h in ([], [probe])]
    for trainer in trainers * 3:
        trainer.step()
    assert all(map(torch.equal, *(trainer.model.parameters.values() for trainer in trainers)))
    assert torch.equal(*(trainer.model.xyz_gradient_accum for trainer in trainers))
    assert trainers[1].addons.run.absolute_gradient is None
    probe.check_conservation()


@pytest.mark.parametrize("background", [0.0, 1.0])
def test_depth_and_error_sums_match_each_gaussians_weights(monkeypatch, background):
    harness = TrainerHarness(monkeypatch, background=background, columns=4)
    means, view = harness.model._xyz.data, harness.views[1]
    means[:, 2], means[-1] = torch.rand(len(means)) - 0.5, torch.nan
    run = harness.attach_hooks([SignalProbe()]).run
    weights = []
    for one_hot in torch.eye(len(means)):
        with run.renderer.paint(view, one_hot) as (weight_map, _):
            weights.append(weight_map)
    weights, frame, depth_map = torch.stack(weights), run.frame(view), run.renderer.render_depth(view)
    expected_depth = (weights * (means[:, 2, None, None].nan_to_num() + toy.DEPTH)).sum(0) / weights.sum(0)
    assert expected_depth.std() > 0.05
    torch.testing.assert_close(depth_map.depth, expected_depth, atol=1e-3, rtol=0)
    expected_sums = (weights * (frame.image - frame.target).abs().mean(0)).sum((1, 2))
    torch.testing.assert_close(run.renderer.compute_error_sums(frame), expected_sums, atol=1e-3, rtol=1e-4)
    clip = torch.nn.functional.pad(depth_map.compute_points()[5, 7], (0, 1), value=1.0) @ view.full_proj_transform
    assert (clip[:2] / clip[3]).tolist() == pytest.approx([15 / toy.WIDTH - 1, 11 / toy.HEIGHT - 1], abs=1e-5)


@pytest.mark.parametrize("dssim_weight", [0.0, 1.0])
def test_masked_pixels_have_no_depth_and_no_error(monkeypatch, dssim_weight):
    harness = TrainerHarness(monkeypatch)
    view, run = harness.views[0], harness.attach_hooks([SignalProbe()]).run
    view.alpha_mask = (torch.arange(toy.WIDTH) >= 32).float().expand(1, toy.HEIGHT, -1)
    expected = run.renderer.compute_error_sums(run.frame(view), dssim_weight)
    view.original_image[..., :32] = torch.nan
    assert torch.equal(run.renderer.compute_error_sums(run.frame(view), dssim_weight), expected)
    x = run.primitives.means[:, 0]
    assert not expected[x < -0.3].any() and expected[(x > 0.1) & (x < 0.9)].any()
    depth, alpha, _ = run.renderer.render_depth(view)
    assert not depth[:, :32].any() and not alpha[:, :32].any() and depth[:, 32:].all()


def test_depth_names_missing_projection(monkeypatch):
    run = TrainerHarness(monkeypatch).attach_hooks([SignalProbe()]).run
    with pytest.raises(ga.AddonsError, match="full_proj_transform"):
        run.renderer.render_depth(object())


@pytest.mark.parametrize("has_custom_policy", [False, True])
def test_absolute_gradient_is_trainers_mean_before_densification(monkeypatch, has_custom_policy):
    harness, probe = TrainerHarness(monkeypatch, "mip_splatting"), GradientProbe()
    model = harness.model
    harness.attach_hooks([probe])
    harness.train_iterations(range(1, 20)).run_backward(20)
    model.xyz_gradient_accum_abs += torch.rand(320, 1) * model.denom
    expected = model.compute_mean(model.xyz_gradient_accum_abs)[:, 0]
    with torch.no_grad():
        if has_custom_policy:  # like FastGS, whose statistics are already reset when the hooks select
            model.remove_rows(torch.arange(320) < 20, model.STATISTICS)
            model.clone_rows(torch.arange(300) < 5, 1e9)
            expected = torch.cat([expected[20:], torch.zeros(5)])
        else:
            model.densify_and_prune(1e-3, 0.005, 4.0, None)
    harness.step_optimizer(20)
    assert probe.is_available and expected.any() and torch.equal(probe.values[0], expected)
    assert len(harness.addons.run.absolute_gradient) == len(model._xyz)


def test_edit_sets_rgb_color_and_clears_view_dependent_color(monkeypatch):
    harness, color = TrainerHarness(monkeypatch), torch.tensor([0.9, 0.5, 0.1])
    edit = ga.Edit(ga.Change(torch.arange(320), {"colors": color.repeat(320, 1)}))
    run = harness.attach_hooks([ScriptedEditHook([3], lambda _: edit)]).run
    harness.train_iterations([1, 2, 3])
    image, alpha = run.frame(harness.views[0]).image, run.renderer.render_depth(harness.views[0]).alpha
    torch.testing.assert_close(image, color[:, None, None] * alpha, atol=1e-5, rtol=0)
