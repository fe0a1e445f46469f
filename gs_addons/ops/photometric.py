"""The 3DGS photometric error: 0.8 L1 + 0.2 D-SSIM."""

from typing import Any, Iterator, Optional, Tuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels import photometric as kernels
from ..kernels.constants import SSIM_C1, SSIM_C2, WINDOW_RADIUS, WINDOW_SIGMA
from .backend import Implementation, Sampler, cast_to_working_dtype, forbid_double_backward, register_kernel
from .checks import check_image, check_shape_and_device

_TEST_SHAPE = 3, 13, 131  # spans more than one tile along each axis


def photometric_error(
    image: Tensor, target: Tensor, mask: Optional[Tensor] = None, dssim_weight: float = 0.2
) -> Tensor:
    """(1 − w)·|image − target| + w·(1 − SSIM) at each pixel [H,W], averaged over the channels of two [C,H,W] images.

    SSIM matches the 3DGS training loss: an 11×11 Gaussian window with σ = 1.5 and zero padding.
    Pixels where `mask` [H,W] is 0 have no error and no effect on their neighbors. Differentiable in both images.
    """
    check_image("image", image)
    check_shape_and_device("target", target, image.shape, image)
    image, target = cast_to_working_dtype(image, image), cast_to_working_dtype(target, image)
    dssim_weight = float(dssim_weight)  # the launcher would pass a tensor as a pointer
    if not torch.is_grad_enabled():
        image, target = image.detach(), target.detach()
    if mask is None:
        return _PhotometricError.apply(image, target, dssim_weight)
    check_shape_and_device("mask", mask, image.shape[1:], image)
    excluded = mask == 0
    return _PhotometricError.apply(image.masked_fill(excluded, 0), target.masked_fill(excluded, 0), dssim_weight) * mask


def photometric_loss(image: Tensor, target: Tensor, mask: Optional[Tensor] = None, dssim_weight: float = 0.2) -> Tensor:
    """The mean of `photometric_error` over all pixels."""
    return photometric_error(image, target, mask, dssim_weight).mean()


class _PhotometricError(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, image: Tensor, target: Tensor, dssim_weight: float) -> Tensor:
        # The error is symmetric, so swapping the arguments gives the gradient with respect to the target.
        needs_image_grad, needs_target_grad = ctx.needs_input_grad[:2]
        image_partials = target_partials = None
        if needs_target_grad:
            error, target_partials = compute_error_map(target, image, dssim_weight, True)
        if needs_image_grad or not needs_target_grad:
            error, image_partials = compute_error_map(image, target, dssim_weight, needs_image_grad)
        ctx.save_for_backward(image, target, image_partials, target_partials)
        ctx.dssim_weight = dssim_weight
        return error

    @staticmethod
    @forbid_double_backward
    def backward(ctx: Any, grad_output: Tensor) -> Tuple[Optional[Tensor], Optional[Tensor], None]:
        image, target, image_partials, target_partials = ctx.saved_tensors

        def compute_gradient(first: Tensor, second: Tensor, partials: Optional[Tensor]) -> Optional[Tensor]:
            if partials is None:
                return None
            return compute_error_gradient(first, second, partials, grad_output.contiguous(), ctx.dssim_weight)

        return compute_gradient(image, target, image_partials), compute_gradient(target, image, target_partials), None


def _run_forward_test(implementation: Implementation, sample_uniform: Sampler) -> Iterator[Tuple[Tensor, float]]:
    error, partials = implementation(sample_uniform(*_TEST_SHAPE), sample_uniform(*_TEST_SHAPE), 0.4, True)
    return ((result, 1e-3) for result in (error, *partials))


@register_kernel(kernels.compute_error_map, _run_forward_test)
def compute_error_map(a: Tensor, b: Tensor, dssim_weight: float, with_grad: bool) -> Tuple[Tensor, Optional[Tensor]]:
    """Return the error map and, optionally, SSIM's partials [3,C,H,W] w.r.t. the window means of a, a² and ab."""
    mean_a, mean_b, mean_squares, mean_ab = compute_window_means(torch.stack([a, b, (a * a).addcmul_(b, b), a * b]))
    product, squares = mean_a * mean_b, (mean_a * mean_a).addcmul_(mean_b, mean_b)
    structure = mean_ab.sub_(product).mul_(2).add_(SSIM_C2)
    variance_sum = mean_squares.sub_(squares).add_(SSIM_C2)
    luminance, mean_norm = product.mul_(2).add_(SSIM_C1), squares.add_(SSIM_C1)
    inverse = (mean_norm * variance_sum).reciprocal_()
    ssim = (luminance * structure).mul_(inverse)
    error = (a - b).abs_().mul_(1 - dssim_weight).sub_(ssim, alpha=dssim_weight).mean(0).add_(dssim_weight)
    if not with_grad:
        return error, None
    partials = a.new_empty(3, *a.shape)
    torch.div(ssim, variance_sum, out=partials[1]).neg_()
    torch.mul(luminance, inverse, out=partials[2]).mul_(2)
    grad_mean = structure.sub_(luminance).mul_(mean_b)
    grad_mean.addcmul_(variance_sum.sub_(mean_norm).mul_(mean_a), ssim, value=-1)
    torch.mul(grad_mean, inverse, out=partials[0]).mul_(2)
    return error, partials


def _run_backward_test(implementation: Implementation, sample_uniform: Sampler) -> Iterator[Tuple[Tensor, float]]:
    a, b = sample_uniform(2, *_TEST_SHAPE)
    yield implementation(a, b, sample_uniform(3, *a.shape), sample_uniform(*a.shape[1:]), 0.4), 1e-3


@register_kernel(kernels.compute_error_gradient, _run_backward_test)
def compute_error_gradient(a: Tensor, b: Tensor, partials: Tensor, grad_output: Tensor, dssim_weight: float) -> Tensor:
    """Return the gradient with respect to `a`."""
    grad_output = grad_output / len(a)
    grad_mean, grad_square, grad_product = compute_window_means(partials * grad_output)
    grad_ssim = grad_mean.addcmul_(grad_square, a, value=2).addcmul_(grad_product, b)
    return (a - b).sign_().mul_(grad_output * (1 - dssim_weight)).sub_(grad_ssim, alpha=dssim_weight)


def compute_window_means(stack: Tensor, sigma: float = WINDOW_SIGMA, radius: int = WINDOW_RADIUS) -> Tensor:
    """Blur each plane of `stack` [...,H,W] with zero padding. The default is SSIM's window."""
    taps = torch.arange(-radius, radius + 1, dtype=stack.dtype, device=stack.device)
    planes = stack.view(1, -1, *stack.shape[-2:])
    count = planes.shape[1]
    if not planes.is_cuda:  # several times faster on a CPU, despite the two copies
        planes = planes.contiguous(memory_format=torch.channels_last)
    window = (-0.5 * (taps / sigma) ** 2).softmax(0).repeat(count, 1)
    planes = F.conv2d(planes, window.view(count, 1, 1, -1), padding=(0, radius), groups=count)
    planes = F.conv2d(planes, window.view(count, 1, -1, 1), padding=(radius, 0), groups=count)
    return planes.contiguous().view(stack.shape)
