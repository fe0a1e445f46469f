"""Regression tests for failures that users of the supported trainers have reported."""

import pytest
import torch
from error_densifier import ErrorDensifier
from harness import (
    ERROR_BASED_HOOKS,
    PAPER_SHARP_HOOKS,
    ScriptedEditHook,
    TrainerHarness,
    TrainingRecorder,
    get_row_state_tensors,
    has_equal_parameters,
    run_trainer,
)

import gs_addons as ga
from gs_addons.ops import neighbors
from gs_addons.ops.ranking import build_prune_mask

ALL_HOOKS = f"{PAPER_SHARP_HOOKS}+denoise+{ERROR_BASED_HOOKS}"


def test_budget_caps_unbounded_densification(monkeypatch):
    def split_all_rows(run):
        return ga.Edit(split=ga.Split(torch.arange(len(run.primitives.means)), {}, {}))

    recorder, flags = (
        TrainingRecorder(),
        [
            "--addons",
            ALL_HOOKS,
            "--max_gaussians",
            500,
            "--densify_grad_threshold",
            1e-9,
        ],
    )
    run_trainer(
        monkeypatch, "mip_splatting", *flags, extra_hooks=[ScriptedEditHook([25, 70], split_all_rows), recorder]
    )
    assert max(recorder.counts.values()) == 500


def test_large_initial_point_cloud_is_capped_and_searched_in_chunks(monkeypatch):
    harness = TrainerHarness(monkeypatch, columns=200)
    harness.attach_hooks(ALL_HOOKS, max_gaussians=1000)
    assert len(harness.model._xyz) == len(harness.model.denom) == 1000

    sizes, topk = [], torch.Tensor.topk
    monkeypatch.setattr(neighbors, "_PAIR_CHUNK", 50_000)
    monkeypatch.setattr(torch.Tensor, "topk", lambda self, *a, **k: sizes.append(self.numel()) or topk(self, *a, **k))
    neighbors.find_squared_distances(torch.randn(2000, 3))
    assert 0 < max(sizes) < 50_000


def test_ranking_avoids_quantile_and_multinomial_size_limit(monkeypatch):
    scores = torch.arange(2**24 + 2, dtype=torch.int32).flip(0).float()
    assert (~build_prune_mask(scores, 3)).nonzero()[:, 0].tolist() == [0, 1, 2]
    for owner in (torch, torch.Tensor):
        for name in ("quantile", "nanquantile", "multinomial"):
            monkeypatch.setattr(owner, name, None)
    assert (
        len(
            run_trainer(
                monkeypatch,
                "vanilla_2023",
                "--addons",
                ALL_HOOKS,
                "--max_gaussians",
                300,
            )[0]._xyz
        )
        < 110
    )


def test_pruning_keeps_one_row_and_empty_model_raises_clear_error(monkeypatch):
    harness = TrainerHarness(monkeypatch, iterations=30, densify_until_iter=5)
    harness.attach_hooks([ga.FisherPruner(0.999), ga.StagedPruner(keep=0.001)])
    assert len(harness.train_iterations(range(1, 30)).model._xyz) == 1
    harness.model.remove_rows(torch.ones(1, dtype=torch.bool), [])
    with pytest.raises(ga.AddonsError, match="no Gaussians left"):
        harness.addons.after_backward(30, None, None, None)


def test_nan_gradients_do_not_reach_hook_state(monkeypatch):
    harness = TrainerHarness(monkeypatch, iterations=40, densify_from_iter=0, densify_until_iter=25)
    run = harness.attach_hooks([*ga.preset(ALL_HOOKS, ["sgld.noise=1e3"])]).run
    harness.train_iterations(range(1, 9))
    view = harness.views[0]
    harness.model._opacity.grad = torch.full_like(harness.model._opacity, float("nan"))
    harness.addons.after_backward(9, view, view.original_image * float("nan"), view.original_image)
    assert all(tensor.isfinite().all() for tensor in get_row_state_tensors(run.rows))


def test_schedules_skip_step_zero_and_unfired_hooks_are_reported(monkeypatch, caplog):
    recorder, flags = (
        TrainingRecorder(),
        [
            "--densify_from_iter",
            0,
            "--addons",
            ALL_HOOKS,
        ],
    )
    run_trainer(monkeypatch, "vanilla_2023", *flags, "--addons_set", "attenuation.every=20", extra_hooks=[recorder])
    assert recorder.get_event_iterations("SoftOpacityAttenuator", "attenuations") == [20, 40]
    assert recorder.get_event_iterations("LongAxisSplitter", "split") == [10, 20, 30, 40, 50]
    assert recorder.get_event_iterations("StagedPruner", "pruned") == [60, 65, 70, 76]
    run_trainer(monkeypatch, "vanilla_2023", "--addons", "sharp", "--densify_until_iter", 0, "--iterations", 5)
    assert "BlurDensifier: never fired" in caplog.text


@pytest.mark.parametrize("raise_opacity", [False, True])
def test_attenuation_keeps_opacity_above_alpha_threshold(monkeypatch, raise_opacity):
    harness = TrainerHarness(monkeypatch, densify_from_iter=0, densification_interval=1)
    harness.model._opacity.data[:, 0] = torch.linspace(-5.5, 20, 320)
    runner = harness.attach_hooks([ga.SoftOpacityAttenuator(1, 0.01, gamma=0, raise_opacity=raise_opacity)])
    for iteration in range(1, 20):
        runner.after_backward(iteration, None, None, None)
        runner._controller.before_densify()
        runner.after_step(iteration)
    assert 1 / 255 < runner.run.primitives.opacities.min() <= runner.run.primitives.opacities.max() < 0.0101
    with pytest.raises(ga.AddonsError, match="baseline"):
        ga.SoftOpacityAttenuator(baseline=0.003)


def test_noise_is_invariant_to_scene_scale(monkeypatch):
    def compute_relative_noise(scale):
        harness = TrainerHarness(monkeypatch)
        model = harness.model
        model._opacity.data.fill_(-8)
        model._scaling.data += torch.tensor(float(scale)).log()
        model.spatial_lr_scale *= scale
        model.optimizer.param_groups[0]["lr"] *= scale
        run = harness.attach_hooks([ga.MomentumSGLD(noise=5e5)], seed=0).run
        return harness.addons.hooks[0].after_update(run) / run.primitives.scales

    torch.testing.assert_close(compute_relative_noise(1000), compute_relative_noise(1), rtol=1e-3, atol=1e-4)
    assert 0.5 < compute_relative_noise(1000).std() < 1.1


@pytest.mark.parametrize("checkpoint_iteration", [16, 36, 67])
def test_resumed_compact_run_matches_uninterrupted_run(monkeypatch, tmp_path, checkpoint_iteration):
    flags = "--addons", "compact", "--max_gaussians", 450, "-m", tmp_path
    uninterrupted, _ = run_trainer(monkeypatch, "vanilla_2024", *flags, "--checkpoint_iterations", checkpoint_iteration)
    resumed, _ = run_trainer(
        monkeypatch, "vanilla_2024", *flags, "--start_checkpoint", tmp_path / f"chkpnt{checkpoint_iteration}.pth"
    )
    assert has_equal_parameters(uninterrupted, resumed) and 0.37 * 443 < len(resumed._xyz) <= 0.37 * 450


def test_masked_pixels_do_not_contribute_to_scores(monkeypatch):
    def has_left_scores(masked):
        harness = TrainerHarness(monkeypatch, densify_from_iter=0)
        for view in harness.views:
            view.alpha_mask = (torch.arange(64) >= 32 * masked).float().expand(1, 48, 64)
        state = harness.attach_hooks([ga.BlurDensifier(penalty=0), ErrorDensifier()]).run.rows
        left = harness.train_iterations(range(1, 10)).model._xyz[:, 0] < -0.4
        return [bool(state[name][left].any()) for name in ("blur.momentum", "error.sum")]

    assert (has_left_scores(masked=False), has_left_scores(masked=True)) == ([True, True], [False, False])


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="requires two GPUs")
def test_kernel_results_match_on_second_gpu():
    image, sigma = torch.rand(3, 64, 64), 6 * torch.rand(64, 64)
    first, second = (ga.ops.variable_blur(image.to(gpu), sigma.to(gpu)).cpu() for gpu in ("cuda:0", "cuda:1"))
    assert torch.equal(first, second)


def test_package_has_no_compiled_extensions_or_extra_requirements():
    metadata = pytest.importorskip("importlib.metadata").distribution("gs-addons")
    required = [line for line in metadata.requires if "extra ==" not in line]
    assert required == ["torch>=1.12.1", "libcst>=1.0", "tqdm"]
    assert not [file for file in metadata.files if file.suffix in (".so", ".pyd", ".dll")]
