"""Replacement of a training script's five-convolution SSIM."""

import pytest
import torch
from harness import TRAINERS_DIRECTORY, run_trainer
from oracles import compute_reference_photometric_error, compute_relative_error

from gs_addons.hosts.fused_ssim import FusedSsim


def compute_ssim(image, target, size_average=True):
    image, target = image.reshape(image.shape[-3:]), target.reshape(target.shape[-3:])
    ssim_map = 1 - (compute_reference_photometric_error(image, target) - 0.8 * (image - target).abs().mean(0)) / 0.2
    return ssim_map.mean() if size_average else ssim_map


def compare_ssim_gradients(original, shape=(3, 20, 24), **options):
    """Returns the second call's gradient, the original's gradient and the number of fused calls."""
    calls, target = [], torch.rand(shape)
    image = (target + 0.1 * torch.rand(shape)).requires_grad_()
    ssim = FusedSsim(original, lambda: calls.append(None))
    ssim(image, target, **options)
    values = ssim(image, target, **options), original(image, target, **options)
    torch.testing.assert_close(*values, atol=1e-5, rtol=0)
    return (*(torch.autograd.grad(value.sum(), image)[0] for value in values), len(calls))


@pytest.mark.parametrize("shape", [(3, 20, 24), (1, 3, 20, 24)])
def test_standard_ssim_is_fused(shape):
    actual, expected, call_count = compare_ssim_gradients(compute_ssim, shape)
    assert call_count == 2 and compute_relative_error(actual, expected) < 1e-3


@pytest.mark.parametrize(
    ("original", "options"),
    [
        (compute_ssim, {"size_average": False}),
        (lambda image, target: compute_ssim(image, target, False), {}),
        (lambda image, target: 1 - compute_ssim(image, target), {}),
        (lambda image, target: compute_ssim(image[:, ::2], target[:, ::2]), {}),
    ],
)
def test_nonstandard_ssim_falls_back_to_original(original, options):
    actual, expected, call_count = compare_ssim_gradients(original, **options)
    assert call_count == 0 and torch.equal(actual, expected)


@pytest.mark.parametrize(("settings", "call_count"), [("fusion.ssim=true", 20), ("fusion.ssim=false", None)])
def test_fast_fuses_ssim_in_patched_script(monkeypatch, tmp_path, settings, call_count):
    source = (TRAINERS_DIRECTORY / "vanilla_2023.py").read_text()
    source = source.replace("import toy\n", "import toy\nfrom test_fused_ssim import compute_ssim as ssim\n")
    script = tmp_path / "train.py"
    script.write_text(source.replace(".abs().mean()", ".abs().mean() + 1 - ssim(rendered, target)"))
    runner = run_trainer(monkeypatch, script, "--addons=fast", "--iterations=20", "--addons_set", settings)[1]
    assert runner.run.counts["KernelFusion"].get("SSIM calls") == call_count
