"""Replaces a training script's five-convolution SSIM by the fused kernel."""

from typing import Any, Callable, Optional

import torch
from torch import Tensor

from ..common.log import logger
from ..ops import photometric_loss

_VALUE_TOLERANCE, _GRADIENT_TOLERANCE = 1e-3, 0.02  # absolute, and relative to the gradient's norm


class FusedSsim:
    """Handles `ssim(image, target)` on one image that needs a gradient. Other calls reach `original`."""

    def __init__(self, original: Callable[..., Any], count_call: Callable[[], None]) -> None:
        self.original, self._count_call = original, count_call
        self._matches_original: Optional[bool] = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 2 or not _supports_inputs(*args):
            return self.original(*args, **kwargs)
        if self._matches_original is None:
            self._matches_original = self._check_parity(*args)
            if not self._matches_original:
                logger.info("the trainer's ssim() differs from 3DGS's SSIM, so it is not replaced by the fused kernel")
        if not self._matches_original:
            return self.original(*args)
        self._count_call()
        return _compute_ssim(*args)

    def _check_parity(self, image: Tensor, target: Tensor) -> bool:
        image, target = image.detach().requires_grad_(), target.detach()
        expected, actual = self.original(image, target), _compute_ssim(image, target)
        if not (isinstance(expected, Tensor) and expected.dim() == 0 and expected.requires_grad):
            return False
        expected_gradient, actual_gradient = (torch.autograd.grad(value, image)[0] for value in (expected, actual))
        gradient_error = (actual_gradient - expected_gradient).norm() / expected_gradient.norm()
        return bool((actual - expected).abs() <= _VALUE_TOLERANCE and gradient_error <= _GRADIENT_TOLERANCE)


def _supports_inputs(image: Any, target: Any) -> bool:
    return (
        isinstance(image, Tensor)
        and isinstance(target, Tensor)
        and torch.is_grad_enabled()
        and image.requires_grad
        and image.dim() >= 3
        and image.shape == target.shape
        and image.shape[:-3].numel() == 1
    )


def _compute_ssim(image: Tensor, target: Tensor) -> Tensor:
    return 1 - photometric_loss(image.reshape(image.shape[-3:]), target.reshape(image.shape[-3:]), dssim_weight=1.0)
