"""`sharpgs` and `denoising-gs`, and the settings that the papers ablate."""

import pytest
import torch
from harness import FAMILIES, TrainerHarness, has_equal_parameters, has_every_hook_fired, run_trainer

import gs_addons as ga
from gs_addons.hooks.blur_objective import compute_detail_weight

SCHEDULE = "--iterations", 45, "--densify_until_iter", 35


def test_presets_contain_only_the_papers_hooks():
    blur, attenuator = ga.preset("sharpgs")
    assert blur.update_every == 1 and blur.reference_pixels > 8000**2 and attenuator.raise_opacity
    sgld, pruner, splitter = ga.preset("denoising-gs")
    assert not sgld.rescale_noise and pruner == ga.FisherPruner(0.1, "trace") and not splitter.skip_background


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("flags", [("sharpgs", "--addons_set", "attenuation.every=10"), ("denoising-gs",)])
def test_every_hook_fires_on_every_trainer(monkeypatch, family, flags):
    model, runner = run_trainer(monkeypatch, family, *SCHEDULE, "--addons", *flags)
    assert has_every_hook_fired(runner) and all(values.isfinite().all() for values in model.get_rows())


@pytest.mark.parametrize("radius", [6, 30, 60, 90])
def test_detail_weight_matches_a_blur_at_a_third_of_the_radius(radius):
    target = (torch.arange(400) >= 200).float().expand(3, 20, 400).contiguous()
    kernel = torch.exp(-0.5 * (torch.arange(-radius, radius + 1) / (radius / 3)) ** 2)
    row = torch.nn.functional.pad(target[:1, :1], (radius, radius), mode="replicate")
    blurred = torch.conv1d(row, (kernel / kernel.sum())[None, None]).expand_as(target).contiguous()
    expected = ga.ops.photometric_error(target, blurred)
    assert (compute_detail_weight(target, None, radius) - expected / expected.max()).abs().max() < 0.08


def test_detail_radius_reaches_the_objective(monkeypatch):
    def fit_logits(radius):
        harness = TrainerHarness(monkeypatch)
        run = harness.attach_hooks(ga.preset("sharpgs", [f"blur.detail_radius={radius}"])).run
        harness.train_iterations(range(1, 20))
        return run.rows["blur.logit"]

    assert torch.equal(fit_logits(60), fit_logits(60)) and not torch.equal(fit_logits(60), fit_logits(6))


def test_momentum_decay_equal_to_adams_reproduces_the_default(monkeypatch):
    def train_positions(momentum_decay):
        harness = TrainerHarness(monkeypatch)
        harness.attach_hooks([ga.MomentumSGLD(drift=1.0, denoise=0, momentum_decay=momentum_decay)])
        return harness.train_iterations(range(1, 9)).model._xyz.detach()

    expected = train_positions(None)
    assert (train_positions(0.9) - expected).abs().max() < 0.01 * (train_positions(0.2) - expected).abs().max()


def test_own_momentum_survives_a_checkpoint(monkeypatch, tmp_path):
    flags = *SCHEDULE, "--addons", "denoising-gs", "--addons_set", "sgld.momentum_decay=0.5", "-m", tmp_path
    expected, _ = run_trainer(monkeypatch, "vanilla_2023", *flags, "--checkpoint_iterations", 25)
    actual, _ = run_trainer(monkeypatch, "vanilla_2023", *flags, "--start_checkpoint", tmp_path / "chkpnt25.pth")
    assert has_equal_parameters(expected, actual)


@pytest.mark.parametrize(("rescale_noise", "expected"), [(False, 1), (True, 4)])
def test_noise_depends_on_the_extent_only_if_rescaled(monkeypatch, rescale_noise, expected):
    def measure_shift(extent):
        harness = TrainerHarness(monkeypatch)
        harness.model._opacity.data.fill_(-9)
        harness.model.spatial_lr_scale = extent
        hook = ga.MomentumSGLD(drift=0, denoise=0, noise=1, noise_limit=1e9, rescale_noise=rescale_noise)
        return hook.after_update(harness.attach_hooks([hook]).run).norm()

    assert measure_shift(5) / measure_shift(10) == pytest.approx(expected)
