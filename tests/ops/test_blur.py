import pytest
import torch
from oracles import compute_reference_blur, compute_relative_error

from gs_addons import AddonsError
from gs_addons.ops import blur_fallback, variable_blur


def compare_with_oracle(image, sigma, mask=None):
    """Return the maximum error per pixel, and the relative errors of the image and σ gradients."""
    grad_output = torch.randn_like(image)
    results = []
    for blur, dtype in ((variable_blur, torch.float32), (compute_reference_blur, torch.float64)):
        inputs = [tensor.to(dtype).clone().requires_grad_() for tensor in (image, sigma)]
        blurred = blur(*inputs, mask)
        results.append((blurred, *torch.autograd.grad(blurred, inputs, grad_output.to(dtype))))
    (value, grad_image, grad_sigma), (expected, expected_grad_image, expected_grad_sigma) = results
    errors = (value - expected).detach().abs().amax(0)
    return (
        errors,
        compute_relative_error(grad_image, expected_grad_image),
        compute_relative_error(grad_sigma, expected_grad_sigma),
    )


@pytest.mark.parametrize("shape", [(3, 13, 35), (1, 1, 41), (3, 27, 1), (4, 8, 16), (2, 3, 5)])
@pytest.mark.parametrize("masked", [False, True])
def test_narrow_blur_matches_brute_force(backend, device, shape, masked):
    sigma = 4 * torch.rand(shape[1:], device=device)
    mask = torch.rand_like(sigma) > 0.3 if masked else None
    errors, image_grad_error, sigma_grad_error = compare_with_oracle(torch.rand(shape, device=device), sigma, mask)
    assert errors.max() < 1e-5
    assert image_grad_error < 1e-4
    assert sigma_grad_error < 1e-3


@pytest.mark.parametrize("shape", [(3, 3, 131), (1, 67, 2), (3, 17, 19), (3, 70, 45)])
@pytest.mark.parametrize("pattern", ["noise", "edge"])
def test_mixed_radii_match_brute_force(backend, device, shape, pattern):
    image = torch.rand(shape, device=device)
    if pattern == "edge":
        image = 0.03 + 0.94 * (image.cumsum(1).cumsum(2) > image[0].sum() / 4)
    sigma = 20 * torch.rand(shape[1:], device=device)
    errors, image_grad_error, sigma_grad_error = compare_with_oracle(image, sigma)
    assert errors.max() < 1e-5
    assert image_grad_error < 1e-4
    assert sigma_grad_error < 1e-3


def test_large_sigma_with_soft_mask_matches_brute_force(backend, device):
    image, mask = torch.rand(3, 2, 130, device=device), torch.rand(2, 130, device=device).sub(0.2).clamp(min=0)
    errors, image_grad_error, sigma_grad_error = compare_with_oracle(image, torch.full_like(mask, 20.0), mask)
    assert errors.max() < 1e-5
    assert max(image_grad_error, sigma_grad_error) < 1e-3


def test_radius_is_exact_when_three_sigma_rounds_to_integer(backend, device):
    sigma = (torch.arange(1, 13, device=device) / 3).repeat(5, 2)
    assert compare_with_oracle(torch.rand(1, 5, 24, device=device), sigma)[0].max() < 1e-5


@pytest.mark.parametrize("value", [0.0, 0.049, -1.0, float("nan")])
def test_pixel_below_min_sigma_is_unchanged_and_has_zero_gradient(backend, device, value):
    image, sigma = torch.rand(3, 9, 9, device=device), torch.ones(9, 9, device=device)
    sigma[2:5] = value
    blurred = variable_blur(image, sigma.requires_grad_())
    blurred.square().sum().backward()
    assert torch.equal(blurred[:, 2:5], image[:, 2:5])
    assert not sigma.grad[2:5].any()
    assert sigma.grad[6].abs().min() > 0


def test_masked_values_do_not_affect_other_pixels(backend, device):
    image, mask = torch.rand(3, 12, 12, device=device), torch.rand(12, 12, device=device) > 0.4
    sigma = torch.full((12, 12), 2.0, device=device)
    blurred = variable_blur(image.masked_fill(~mask, float("nan")), sigma, mask)
    assert torch.equal(blurred[:, mask], variable_blur(image, sigma, mask)[:, mask])


def test_strided_half_inputs_under_autocast_match_float32(backend, device):
    image = torch.rand(11, 14, 3, device=device).bfloat16().permute(2, 0, 1)
    sigma = torch.rand(14, 11, device=device).T * 3
    with torch.autocast(device.type):
        blurred = variable_blur(image, sigma)
    assert (blurred - compute_reference_blur(image.double(), sigma.double())).abs().max() < 1e-5


def test_only_required_gradients_are_computed(monkeypatch):
    calls = []
    gather, scatter = blur_fallback.gather_blur, blur_fallback.scatter_blur
    monkeypatch.setattr("gs_addons.ops.blur.gather_blur", lambda *a: calls.append(("derivative", a[3])) or gather(*a))
    monkeypatch.setattr("gs_addons.ops.blur.scatter_blur", lambda *a: calls.append("scatter") or scatter(*a))
    variable_blur(torch.rand(1, 5, 5), torch.rand(5, 5, requires_grad=True)).sum().backward()
    variable_blur(torch.rand(1, 5, 5, requires_grad=True), torch.rand(5, 5)).sum().backward()
    with torch.no_grad():
        variable_blur(torch.rand(1, 5, 5), torch.rand(5, 5, requires_grad=True))
    assert calls == [("derivative", True), ("derivative", False), "scatter", ("derivative", False)]


def test_cost_depends_on_tile_sigma_and_batch_memory_is_bounded(monkeypatch):
    sizes = []
    bmm = torch.bmm
    monkeypatch.setattr(torch, "bmm", lambda a, b: sizes.append(a.numel()) or bmm(a, b))

    def count_pixel_reads(sigma):
        sizes.clear()
        variable_blur(torch.rand(3, 160, 160), sigma)
        return sum(sizes), max(sizes)

    narrow = torch.ones(160, 160)
    one_wide = narrow.clone()
    one_wide[80, 80] = 20
    assert count_pixel_reads(one_wide)[0] < 1.25 * count_pixel_reads(narrow)[0]
    assert count_pixel_reads(20 * narrow)[1] <= 1 << 19


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.rand(4, 4), torch.rand(4, 4)), r"\[C,H,W\]"),
        ((torch.zeros(3, 4, 4, dtype=torch.uint8), torch.rand(4, 4)), "float tensor"),
        ((torch.rand(3, 0, 4), torch.rand(0, 4)), "non-empty"),
        ((torch.rand(3, 4, 5), torch.rand(5, 4)), r"sigma must have shape \[4, 5\]"),
        ((torch.rand(3, 4, 4), torch.rand(4, 4), torch.ones(1, 4, 4)), "mask must have shape"),
    ],
)
def test_error_message_names_invalid_argument(arguments, message):
    with pytest.raises(AddonsError, match=message):
        variable_blur(*arguments)


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_non_finite_value_affects_only_windows_containing_it(backend, device, value):
    image, sigma = torch.rand(3, 40, 40, device=device), 3 * torch.rand(40, 40, device=device) + 0.1
    clean = variable_blur(image, sigma)
    image[1, 14, 30] = value
    blurred, coordinates = variable_blur(image, sigma), torch.arange(40, device=device)
    affected = torch.maximum((coordinates[:, None] - 14).abs(), (coordinates - 30).abs()) <= (3 * sigma).ceil()
    assert torch.equal(blurred.isnan(), torch.stack([affected & False, affected, affected & False]))
    assert torch.equal(blurred[:, ~affected], clean[:, ~affected])


def test_second_derivative_raises_error(backend, device):
    sigma = torch.ones(5, 5, device=device, requires_grad=True)
    blurred = variable_blur(torch.rand(1, 5, 5, device=device), sigma)
    (gradient,) = torch.autograd.grad(blurred.square().sum(), sigma, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        gradient.sum().backward()
