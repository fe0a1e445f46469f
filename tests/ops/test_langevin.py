import math

import pytest
import torch
import torch.nn.functional as F
from oracles import compute_reference_rotations, compute_relative_error

from gs_addons.ops.langevin import GradientMoments, LangevinParameters, compute_langevin_shift

ZERO_PARAMETERS = LangevinParameters(
    drift=0, denoise=0, noise=0, noise_limit=math.inf, variance_correction=1, eps=1e-15
)
SEED = 1 << 40


def create_random_inputs(count, device):
    signed = [torch.randn(count, 3, device=device) for _ in range(5)]
    moments = GradientMoments(signed[0], signed[1], signed[2].square() + 0.1, signed[3], signed[4].square() + 0.1)
    return torch.randn(count, 3, device=device), torch.randn(count, 4, device=device), signed[0][:, 0].clone(), moments


@pytest.mark.parametrize("count", [1, 255, 700])
def test_drift_and_local_step_match_reference_formula(backend, device, count):
    log_scales, quaternions, logits, moments = create_random_inputs(count, device)
    parameters = ZERO_PARAMETERS._replace(drift=0.3, denoise=2.0, variance_correction=0.5)
    shift = compute_langevin_shift(log_scales, quaternions, logits, moments, None, parameters, SEED)

    gradient, momentum, variance, scale_gradient, scale_variance = (tensor.double().cpu() for tensor in moments)
    expected = -0.3 * momentum / (variance / 0.5).sqrt()
    for row, rotation in enumerate(compute_reference_rotations(F.normalize(quaternions.double().cpu()))):
        local = rotation.T @ gradient[row]
        axis = int(local.abs().argmax())
        if axis == int(scale_gradient[row].abs().argmax()):
            strength = min(1, abs(scale_gradient[row, axis]) / math.sqrt(scale_variance[row, axis] / 0.5))
            expected[row] -= 2.0 * strength * local[axis].sign() * rotation[:, axis]
    assert compute_relative_error(shift, expected) < 1e-5


def test_local_step_never_ascends_gradient(backend, device):
    log_scales, quaternions, logits, moments = create_random_inputs(900, device)
    shift = compute_langevin_shift(
        log_scales, quaternions, logits, moments, None, ZERO_PARAMETERS._replace(denoise=1.0), SEED
    )
    directional_derivative = (shift * moments.mean_gradient).sum(1)
    assert directional_derivative.max() <= 0
    assert 0.25 < (directional_derivative < 0).float().mean() < 0.42  # the axes agree in a third of the rows


def sample_noise(device, opacity, parameters, seed=SEED, count=20_000):
    scales, quaternion = torch.tensor([0.1, 0.2, 0.4], device=device), torch.tensor([1.0, 2, -1, 0.5], device=device)
    logits = torch.full((count,), opacity, device=device).logit()
    shift = compute_langevin_shift(
        scales.log().repeat(count, 1), quaternion.repeat(count, 1), logits, None, None, parameters, seed
    )
    return shift @ compute_reference_rotations(F.normalize(quaternion[None]))[0], scales


@pytest.mark.parametrize("opacity", [0.001, 0.03])
def test_noise_covariance_matches_mcmc(backend, device, opacity):
    local, scales = sample_noise(device, opacity, ZERO_PARAMETERS._replace(noise=3.0))
    standardized = local / (3.0 * scales**2 / (1 + math.exp(-100 * (0.005 - opacity))))
    assert (standardized.T @ standardized / len(standardized) - torch.eye(3, device=device)).abs().max() < 0.04
    assert standardized.mean(0).abs().max() < 0.03


def test_noise_is_bounded_by_scale_and_vanishes_at_high_opacity(backend, device):
    parameters = ZERO_PARAMETERS._replace(noise=1e9, noise_limit=1.0)
    local, scales = sample_noise(device, 0.001, parameters)
    assert (local.std(0) / scales - 1).abs().max() < 0.03
    assert sample_noise(device, 0.9, parameters, count=10)[0].abs().max() < 1e-12


def test_noise_is_determined_by_seed(backend, device):
    first, repeated, other = (
        sample_noise(device, 0.001, ZERO_PARAMETERS._replace(noise=1.0), s, 50)[0] for s in (SEED, SEED, SEED + 1)
    )
    assert torch.equal(first, repeated)
    assert (first != other).all()


def test_non_finite_and_unstepped_rows_have_zero_shift(backend, device):
    log_scales, quaternions, logits, moments = create_random_inputs(8, device)
    quaternions[0, 1], moments.mean_momentum[1, 2] = math.nan, math.inf
    stepped_rows = torch.arange(8, device=device) != 2
    shift = compute_langevin_shift(
        log_scales, quaternions, logits, moments, stepped_rows, ZERO_PARAMETERS._replace(drift=1, denoise=1), SEED
    )
    assert shift.any(1).tolist() == [False] * 3 + [True] * 5
