import pytest
import torch
from oracles import compute_reference_photometric_error, compute_relative_error

from gs_addons.ops import photometric, photometric_error, photometric_loss


@pytest.mark.parametrize("shape", [(3, 11, 67), (1, 1, 30), (1, 25, 1), (4, 8, 12), (3, 1, 1)])
def test_error_and_gradients_match_reference_formula(backend, device, shape):
    image = torch.rand(shape, device=device)
    target, grad_output = (image + 0.1 * torch.randn_like(image)), torch.randn(shape[1:], device=device)
    results = []
    for error, dtype in ((photometric_error, torch.float32), (compute_reference_photometric_error, torch.float64)):
        inputs = [tensor.to(dtype).clone().requires_grad_() for tensor in (image, target)]
        values = error(*inputs)
        results.append((values, *torch.autograd.grad(values, inputs, grad_output.to(dtype))))
    for value, reference in zip(*results):
        assert compute_relative_error(value, reference) < 1e-4


@pytest.mark.parametrize("level", [0.0, 0.9])
def test_identical_constant_images_have_zero_error(backend, device, level):
    image = torch.full((1, 12, 12), level, device=device, requires_grad=True)
    loss = photometric_loss(image, image.detach())
    loss.backward()
    assert abs(float(loss.detach())) < 2e-4
    assert image.grad.abs().max() < 1e-5


def test_masked_pixels_have_zero_error_and_do_not_affect_neighbors(backend, device):
    image, target = torch.rand(2, 1, 12, 12, device=device)
    mask = torch.rand(12, 12, device=device) > 0.5
    error = photometric_error(image, target, mask)
    assert not error[~mask].any()
    assert torch.equal(error, photometric_error(image, target.masked_fill(~mask, float("nan")), mask))


def test_partials_are_computed_only_for_required_gradients(monkeypatch):
    with_grad_flags = []
    forward = photometric.compute_error_map
    monkeypatch.setattr(photometric, "compute_error_map", lambda *a: with_grad_flags.append(a[3]) or forward(*a))
    photometric_loss(torch.rand(1, 5, 5), torch.rand(1, 5, 5))
    photometric_loss(torch.rand(1, 5, 5), torch.rand(1, 5, 5, requires_grad=True)).backward()
    assert with_grad_flags == [False, True]
