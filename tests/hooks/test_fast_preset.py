"""GridDensifier and ShortSchedule in end-to-end runs."""

import pytest
import torch
import toy
from harness import FAMILIES, TrainerHarness, TrainingRecorder, has_equal_parameters, run_trainer

import gs_addons as ga
from gs_addons.core.planning import get_step_count

FAST = "--addons", "fast", "--iterations", 100


def train_fast(monkeypatch, *flags, family="vanilla_2023"):
    """Return the model, the hooks' counters and the peak count."""
    recorder = TrainingRecorder()
    model, runner = run_trainer(monkeypatch, family, *FAST, *flags, extra_hooks=[recorder])
    return model, runner.run.counts, max(recorder.counts.values())


@pytest.mark.parametrize("family", FAMILIES)
def test_fast_splits_on_the_grid_in_every_trainer(monkeypatch, caplog, family):
    model, counts, peak_count = train_fast(monkeypatch, family=family)
    assert 0 < counts["GridDensifier"]["grid splits"] < counts["GridDensifier"]["split"] and peak_count > 320
    assert all(values.isfinite().all() for values in model.get_rows()) and "disabled" not in caplog.text


def test_count_depends_on_gradient_threshold_and_count_scale(monkeypatch):
    def get_peak_count(threshold, count_scale=1):
        flags = "--densify_grad_threshold", threshold, "--addons_set", f"grid.count_scale={count_scale}"
        return train_fast(monkeypatch, *flags)[2]

    assert 320 == get_peak_count(1) < get_peak_count(2e-3, 0.5) < get_peak_count(2e-3) < get_peak_count(1e-3)


def test_count_peaks_at_the_estimate_and_ends_after_the_final_prune(monkeypatch):
    monkeypatch.setattr("gs_addons.hooks.grid_densifier.update_count_estimate", lambda *_: 500)
    model, _, peak_count = train_fast(monkeypatch)
    assert (peak_count, len(model._xyz)) == pytest.approx((500, 375), abs=6)


@pytest.mark.parametrize(
    ("flags", "peak_count", "final_count"),
    [
        (("--max_gaussians", 400), 400, 400),
        (("--max_gaussians", 400, "--final_gaussians", 90), 400, 90),
        (("--densify_grad_threshold", 1, "--final_gaussians", 500), 500, 500),
        (("--densify_grad_threshold", 1), 320, 240),
        (("--densify_grad_threshold", 1, "--addons", "fast+compact"), 320, 118),
    ],
)
def test_explicit_limits_determine_count(monkeypatch, flags, peak_count, final_count):
    model, _, actual_peak_count = train_fast(monkeypatch, *flags)
    assert peak_count - 7 < actual_peak_count <= peak_count  # a grid split adds up to seven Gaussians at once
    assert len(model._xyz) == pytest.approx(final_count, abs=0 if "--final_gaussians" in flags else 6)


def test_resumed_run_equals_the_uninterrupted_run(monkeypatch, tmp_path):
    flags = *FAST, "-m", tmp_path
    expected, _ = run_trainer(monkeypatch, "vanilla_2023", *flags, "--checkpoint_iterations", 25)
    actual, _ = run_trainer(
        monkeypatch, "vanilla_2023", "--iterations", 100, "--start_checkpoint", tmp_path / "chkpnt25.pth"
    )
    assert has_equal_parameters(actual, expected)


def test_fast_splits_along_long_axis_without_views(monkeypatch):
    harness = TrainerHarness(monkeypatch, iterations=50, densify_until_iter=35)
    counts = harness.attach_hooks("fast", views=None, render=None).run.counts
    assert len(harness.train_iterations(range(1, 51), densify=True).model._xyz) > 320
    assert counts["GridDensifier"]["split"] and "grid splits" not in counts["GridDensifier"]


@pytest.mark.parametrize(("hooks", "expected"), [("denoise", 20), ("fast", None)])
def test_trainer_does_not_prune_large_gaussians_under_fast(monkeypatch, hooks, expected):
    harness, received = TrainerHarness(monkeypatch), []
    harness.model.densify_and_prune = lambda max_grad, max_screen_size: received.append(max_screen_size)
    harness.attach_hooks(hooks)
    harness.run_backward(20)
    harness.model.densify_and_prune(2e-4, 20)
    assert received == [expected]


@pytest.mark.parametrize(
    ("image_count", "expected"), [(None, 6000), (185, 6000), (75, 4000), (24, 3000), (740, 12_000), (10**5, 30_000)]
)
def test_iteration_count_scales_with_image_count(image_count, expected):
    assert get_step_count(ga.preset("fast"), view_count=image_count) == expected


def test_sh_degree_rises_within_a_short_run(monkeypatch):
    harness = TrainerHarness(monkeypatch, iterations=80)
    harness.model.active_sh_degree = 0
    harness.attach_hooks([ga.ShortSchedule()])
    assert [harness.train_iterations(span).model.active_sh_degree for span in (range(1, 9), [9], range(10, 30))] == [
        0,
        1,
        1,
    ]


def measure_last_step(iterations, decay_length, state_dict=None, **options):
    """Return the optimizer, and the distance that it moves the positions and the scales in the last of `iterations`."""
    shapes = {"xyz": 3, "scaling": 3, "rotation": 4, "opacity": 1}
    groups = [{"name": name, "params": [torch.zeros(2, size, requires_grad=True)]} for name, size in shapes.items()]
    optimizer = torch.optim.Adam(groups, lr=1.0)
    if options:
        ga.with_hooks(ga.ShortSchedule(), iterations=100, **options)(optimizer)
    if state_dict:
        optimizer.load_state_dict(state_dict)
    for iteration in iterations:
        optimizer.param_groups[0]["lr"] = 0.01 ** (iteration / decay_length)
        for group in groups:
            group["params"][0].data.zero_()
            group["params"][0].grad = -torch.ones_like(group["params"][0])
        optimizer.step()
    return optimizer, [group["params"][0].max().item() for group in groups[:2]]


@pytest.mark.parametrize("has_setting", [False, True])
@pytest.mark.parametrize("is_resumed", [False, True])
@pytest.mark.parametrize("decay_length", [100, 30_000])
def test_position_lr_decays_within_run_for_any_trainer_decay_length(decay_length, is_resumed, has_setting):
    hook, opt = ga.ShortSchedule(), {"position_lr_max_steps": decay_length if has_setting else None}
    state_dict = measure_last_step(range(1, 76), decay_length)[0].state_dict() if is_resumed else None
    _, steps = measure_last_step(range(76 if is_resumed else 1, 101), decay_length, state_dict, opt=opt)
    assert steps == pytest.approx([hook.position * hook.position_decay, hook.size * hook.end], rel=0.1)


def test_kernel_fusion_steps_adam_with_fused_kernel(monkeypatch, kernels):
    if torch.cuda.is_available():
        pytest.skip("the small trainers run on the CPU")
    models = []
    for hooks in ([], [ga.KernelFusion(rasterizer=False)]):
        harness = TrainerHarness(monkeypatch, columns=6)
        counts = harness.attach_hooks(hooks).run.counts
        models.append(harness.train_iterations(range(1, 6)).model)
    assert counts["KernelFusion"] == {"Adam steps": 4}
    torch.testing.assert_close(models[1]._features_dc, models[0]._features_dc, atol=1e-4, rtol=0)


@pytest.mark.parametrize("scheduler_first", [None, True, False])
def test_fused_adam_is_skipped_only_under_a_foreign_step_wrapper(monkeypatch, kernels, scheduler_first):
    harness = TrainerHarness(monkeypatch, columns=6)
    optimizer, initial = harness.model.optimizer, harness.model._xyz.detach().clone()
    original_step = optimizer.step

    def step_without_positions():
        harness.model._xyz.grad.zero_()
        return original_step()

    if scheduler_first is None:
        optimizer.step = step_without_positions
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)] if scheduler_first else []
    counts = harness.attach_hooks([ga.KernelFusion(rasterizer=False, statistics=False)]).run.counts
    schedulers += [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)] if scheduler_first is False else []
    is_frozen = torch.equal(harness.train_iterations(range(1, 4)).model._xyz, initial)
    assert is_frozen == (not schedulers) and counts["KernelFusion"]["Adam steps"] == (2 if schedulers else 0)


@pytest.mark.parametrize("log_scale", [-1e10, -200, -torch.inf])
@pytest.mark.parametrize("addons", ["fast", "compact+denoise"])
def test_flat_gaussians_are_densified(monkeypatch, addons, log_scale):
    monkeypatch.setattr(toy.Model, "get_scaling", property(lambda model: model._scaling.exp()), raising=False)
    harness = TrainerHarness(monkeypatch, iterations=70, densification_interval=5)
    harness.model._scaling.data[:, 2] = log_scale
    runner = harness.attach_hooks(addons, final_gaussians=350)
    harness.train_iterations(range(1, 71), densify=True)
    assert runner.status == "finished" and runner.run.counts["GridDensifier"]["split"] >= 30
    assert runner.run.primitives.finite.all() and runner.run.primitives.scales[:, 2].max() < 1e-20
