"""GridDensifier and ShortSchedule in end-to-end runs."""

import pytest
import torch
from harness import FAMILIES, WARMUP_HOOKS, TrainerHarness, TrainingRecorder, has_equal_parameters, run_trainer

import gs_addons as ga
from gs_addons.common.files import count_images
from gs_addons.hooks.count_estimate import compute_density_factor
from gs_addons.hooks.length import get_iteration_count, plan_settings

FAST = "--addons", "fast", "--iterations", 100
VANILLA_DEFAULTS = {"densify_from_iter": 500, "densify_until_iter": 15_000, "densification_interval": 100}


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


def test_density_factor_falls_with_gaussians_per_unmasked_pixel(monkeypatch):
    harness = TrainerHarness(monkeypatch)
    run = harness.attach_hooks("fast").run
    factors = [compute_density_factor(run, density * 64 * 48) for density in (0.001, 0.1, 0.2, 0.6, 3)]
    assert 0.6 == factors[0] < factors[1] < factors[2] < factors[3] == factors[4] == 1
    harness.views[0].alpha_mask = (torch.arange(64) < 32).float().expand(1, 48, 64)
    assert compute_density_factor(run, 0.1 * 64 * 48) == pytest.approx(factors[2])
    harness.views[0].alpha_mask = torch.zeros(1, 48, 64)
    assert compute_density_factor(run, 1) == 1


@pytest.mark.parametrize(("factor", "peak_count", "final_count"), [(1, 500, 375), (0.9, 450, 375), (0.7, 350, 350)])
def test_density_factor_lowers_peak_and_counts_toward_final_prune(monkeypatch, factor, peak_count, final_count):
    monkeypatch.setattr("gs_addons.hooks.grid_densifier.update_count_estimate", lambda *_: 500)
    monkeypatch.setattr("gs_addons.hooks.grid_densifier.compute_density_factor", lambda *_: factor)
    model, _, actual_peak_count = train_fast(monkeypatch)
    assert (actual_peak_count, len(model._xyz)) == pytest.approx((peak_count, final_count), abs=6)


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
    actual, _ = run_trainer(monkeypatch, "vanilla_2023", "--start_checkpoint", tmp_path / "chkpnt25.pth")
    assert has_equal_parameters(actual, expected)


def test_recycled_count_does_not_grow_with_more_densifications_than_steps(monkeypatch):
    def count_pruned(steps):
        harness = TrainerHarness(monkeypatch, iterations=60, densify_until_iter=45, densify_grad_threshold=1)
        counts = harness.attach_hooks([ga.GridDensifier(steps=steps, grid_steps=0, final_prune=0)]).run.counts
        harness.train_iterations(range(1, 46), densify=True)
        return counts["GridDensifier"]["pruned"], len(harness.addons.run.schedule.densifications)

    pruned_count, densification_count = count_pruned(20)
    assert count_pruned(2)[0] == pytest.approx(pruned_count * 2 / densification_count, rel=0.25)


def test_fast_splits_along_long_axis_without_views(monkeypatch):
    harness = TrainerHarness(monkeypatch, iterations=50, densify_until_iter=35)
    counts = harness.attach_hooks("fast", views=None, render=None).run.counts
    assert len(harness.train_iterations(range(1, 51), densify=True).model._xyz) > 320
    assert counts["GridDensifier"]["split"] and "grid splits" not in counts["GridDensifier"]


@pytest.mark.parametrize(("hooks", "expected"), [(WARMUP_HOOKS, 20), ("fast", None)])
def test_trainer_does_not_prune_large_gaussians_under_fast(monkeypatch, hooks, expected):
    harness, received = TrainerHarness(monkeypatch), []
    harness.model.densify_and_prune = lambda max_grad, max_screen_size: received.append(max_screen_size)
    harness.attach_hooks(hooks)
    harness.model.densify_and_prune(2e-4, 20)
    assert received == [expected]


@pytest.mark.parametrize(
    ("image_count", "expected"), [(None, 6000), (185, 6000), (75, 4000), (24, 3000), (740, 12_000), (10**5, 30_000)]
)
def test_iteration_count_scales_with_image_count(image_count, expected):
    assert get_iteration_count(ga.preset("fast"), image_count=image_count) == expected


def test_count_images_is_recursive_ignores_case_and_skips_hidden_files(tmp_path):
    (tmp_path / "images" / "left").mkdir(parents=True)
    for name in ("a.JPG", "left/b.png", "._a.JPG", "Thumbs.db"):
        (tmp_path / "images" / name).touch()
    assert count_images(tmp_path) == 2 and count_images(tmp_path, "images_4") is None


def test_fast_plans_the_densification_schedule():
    planned = plan_settings(ga.preset("fast"), VANILLA_DEFAULTS, 30_000, 6000)
    assert planned == {"densify_from_iter": 75, "densify_until_iter": 3000, "densification_interval": 150}
    assert not plan_settings(ga.preset("denoise"), VANILLA_DEFAULTS, 30_000, 30_000)


def test_sh_degree_rises_within_a_short_run(monkeypatch):
    harness = TrainerHarness(monkeypatch, iterations=80)
    harness.model.active_sh_degree = 0
    harness.attach_hooks([ga.ShortSchedule()])
    assert [harness.train_iterations(span).model.active_sh_degree for span in (range(1, 9), [9], range(10, 30))] == [
        0,
        1,
        1,
    ]


@pytest.mark.parametrize("decay_length", [100, 30_000])
def test_position_lr_decays_within_run_for_any_trainer_decay_length(decay_length):
    shapes = {"xyz": 3, "scaling": 3, "rotation": 4, "opacity": 1}
    groups = [{"name": name, "params": [torch.zeros(2, size, requires_grad=True)]} for name, size in shapes.items()]
    hook = ga.ShortSchedule()
    optimizer = ga.with_hooks(hook, iterations=100)(torch.optim.SGD(groups, lr=1.0))
    for iteration in range(1, 101):
        groups[0]["lr"] = 0.01 ** (iteration / decay_length)
        for group in groups:
            group["params"][0].data.zero_()
            group["params"][0].grad = -torch.ones_like(group["params"][0])
        optimizer.step()
    position_step, size_step = (group["params"][0].max().item() for group in groups[:2])
    assert position_step == pytest.approx(hook.position * hook.position_decay, rel=0.1)
    assert size_step == pytest.approx(hook.size * hook.end, rel=0.1)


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
