"""Gaussian blur with a per-pixel σ."""

from typing import Any, Optional, Tuple

import torch
from torch import Tensor

from .backend import cast_to_working_dtype, forbid_double_backward
from .blur_fallback import compute_sigma_gradient, gather_blur, scatter_blur
from .checks import check_image, check_shape_and_device


def variable_blur(image: Tensor, sigma: Tensor, mask: Optional[Tensor] = None) -> Tensor:
    """Blur `image` [C,H,W] by `sigma` [H,W], in pixels. Differentiable in both.

    Output pixel p is the mean of the in-image pixels within ⌈3σ(p)⌉ of p in x and in y, weighted by
    exp(−d²/2σ(p)²) and by `mask` [H,W]. Where σ < 0.05 or the mask is 0, the pixel is returned unchanged.
    A non-finite value produces NaN only in the pixels whose windows contain it.
    The result is float32, or float64 for a float64 image.
    """
    check_image("image", image)
    check_shape_and_device("sigma", sigma, image.shape[1:], image)
    if mask is not None:
        check_shape_and_device("mask", mask, image.shape[1:], image)
        mask = cast_to_working_dtype(mask.detach(), image)
    image, sigma = cast_to_working_dtype(image, image), cast_to_working_dtype(sigma, image)
    if not torch.is_grad_enabled():
        return gather_blur(image, sigma, mask, False, False)[0]
    return _VariableBlur.apply(image, sigma, mask)


class _VariableBlur(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, image: Tensor, sigma: Tensor, mask: Optional[Tensor]) -> Tensor:
        # The derivative with respect to σ reads the same pixels as the blur, so one pass computes both.
        needs_image_grad, needs_sigma_grad, _ = ctx.needs_input_grad
        blurred, sigma_derivative, weight_sum = gather_blur(image, sigma, mask, needs_sigma_grad, needs_image_grad)
        ctx.save_for_backward(sigma, mask, sigma_derivative, weight_sum)
        return blurred

    @staticmethod
    @forbid_double_backward
    def backward(ctx: Any, grad_output: Tensor) -> Tuple[Optional[Tensor], Optional[Tensor], None]:
        sigma, mask, sigma_derivative, weight_sum = ctx.saved_tensors
        image_gradient = sigma_gradient = None
        if ctx.needs_input_grad[0]:
            unblurred = weight_sum == 0
            scattered = scatter_blur((grad_output / weight_sum).masked_fill_(unblurred, 0).contiguous(), sigma)
            image_gradient = grad_output * unblurred + (scattered if mask is None else scattered * mask)
        if ctx.needs_input_grad[1]:
            sigma_gradient = compute_sigma_gradient(grad_output.contiguous(), sigma_derivative)
        return image_gradient, sigma_gradient, None
