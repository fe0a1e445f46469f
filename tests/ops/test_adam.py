"""Compares the fused Adam step with torch.optim.Adam."""

import copy

import pytest
import torch
from oracles import compute_relative_error

from gs_addons.hosts.fused_adam import fuse_adam_step

STEP_COUNT = 4


def create_optimizer(values, optimizer_class=torch.optim.Adam, **options):
    parameter = torch.nn.Parameter(values.clone())
    return parameter, optimizer_class([parameter], **{"lr": 0.01, "eps": 1e-15, **options})


def run_steps(values, optimizer_class=torch.optim.Adam, **options):
    """Returns the fused and the reference (parameter, optimizer), and which steps ran on the kernel."""
    actual, expected = (create_optimizer(values, optimizer_class, **options) for _ in range(2))
    fused_flags = []
    for _ in range(STEP_COUNT):
        gradient = 1e-7 * torch.randn_like(values) * (torch.rand_like(values) > 0.3)
        actual[0].grad, expected[0].grad = gradient.clone(), gradient.clone()
        expected[1].step()
        with fuse_adam_step(actual[1]) as is_fused:
            actual[1].step()
        fused_flags.append(is_fused)
        assert torch.equal(actual[0].grad, gradient)
    return actual, expected, fused_flags


@pytest.mark.parametrize("shape", [(1,), (1025, 1), (300, 15, 3)])
@pytest.mark.parametrize("options", [{}, {"betas": (0.6, 0.9), "eps": 1e-7}])
def test_fused_step_matches_torch(kernels, device, shape, options):
    values = torch.randn(shape, device=device)
    (actual, optimizer), (expected, reference), fused_flags = run_steps(values, **options)
    assert fused_flags == [False] + [True] * (STEP_COUNT - 1)  # torch's first step creates the state
    assert compute_relative_error(actual - values, expected - values) < 1e-3
    assert optimizer.state[actual]["step"] == STEP_COUNT
    for name in ("exp_avg", "exp_avg_sq"):
        assert compute_relative_error(optimizer.state[actual][name], reference.state[expected][name]) < 1e-5
    reference.load_state_dict(copy.deepcopy(optimizer.state_dict()))


class DoubleStepAdam(torch.optim.Adam):
    def step(self):
        super().step()
        super().step()


@pytest.mark.parametrize(
    "options",
    [{"amsgrad": True}, {"weight_decay": 0.1}, {"maximize": True}, {"optimizer_class": DoubleStepAdam}],
)
def test_unsupported_optimizer_is_not_fused(kernels, device, options):
    (actual, _), (expected, _), fused_flags = run_steps(torch.randn(40, 3, device=device), **options)
    assert not any(fused_flags) and torch.equal(actual, expected)


@pytest.mark.parametrize("convert", [torch.Tensor.t, torch.Tensor.double])
def test_unsupported_parameter_is_not_fused(kernels, device, convert):
    (actual, _), (expected, _), fused_flags = run_steps(convert(torch.randn(40, 3, device=device)))
    assert not any(fused_flags) and torch.equal(actual, expected)


def test_row_mask_steps_only_its_rows(kernels, device):
    values, row_mask = torch.randn(300, 15, 3, device=device), torch.rand(300, device=device) < 0.4
    (actual, optimizer), (expected, reference), _ = run_steps(values)
    previous = [tensor.clone() for tensor in (actual, optimizer.state[actual]["exp_avg"])]
    reference.step()
    with fuse_adam_step(optimizer, row_mask):
        optimizer.step()
    for old, new in zip(previous, (actual, optimizer.state[actual]["exp_avg"])):
        assert torch.equal(new[~row_mask], old[~row_mask]) and not torch.equal(new[row_mask], old[row_mask])
    torch.testing.assert_close(actual[row_mask], expected[row_mask], atol=1e-5, rtol=0)


def test_step_stays_finite_after_gradient_whose_square_overflows(kernels, device):
    parameter, optimizer = create_optimizer(torch.ones(4, device=device))
    for value in (1, 1e20, 1e30, 1):
        parameter.grad = torch.full_like(parameter, value)
        with fuse_adam_step(optimizer):
            optimizer.step()
    assert parameter.isfinite().all()
