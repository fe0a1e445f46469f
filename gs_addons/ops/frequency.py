"""The dominant spatial frequency at each pixel of an image."""

import math
from typing import Optional

import torch
from torch import Tensor

from .photometric import compute_window_means

_BAND_SIGMAS = 1.0, 1.5, 2.25, 3.375
_FLAT_WEIGHT = 1e-6  # the weight of a band whose amplitude is 0.01; weaker texture gets frequency 0


def compute_frequency_map(image: Tensor, mask: Optional[Tensor] = None) -> Tensor:
    """The frequency [H,W] of `image` [C,H,W] in 1/pixel, from 0 to 1, by four difference-of-Gaussian bands.

    Pixels where `mask` [H,W] is false have frequency 0 and do not affect their neighbors.
    """
    is_valid = torch.ones_like(image[:1], dtype=torch.bool) if mask is None else mask[None]

    def blur_planes(planes: Tensor, sigma: float) -> Tensor:
        """Equals `variable_blur` with a constant σ, but is separable."""
        stack = torch.cat([planes.masked_fill(~is_valid, 0), is_valid.to(planes)])
        means = compute_window_means(stack, sigma, math.ceil(3 * sigma))
        return torch.where(is_valid, means[:-1] / means[-1], planes)

    weighted_sum, weight_sum = torch.zeros_like(image[0]), torch.full_like(image[0], _FLAT_WEIGHT)
    previous = image
    for band_index, sigma in enumerate(_BAND_SIGMAS):
        blurred = blur_planes(image, sigma)
        amplitude = (previous - blurred).square_().sum(0, keepdim=True).sqrt_()
        weight = (blur_planes(amplitude, 2 * sigma) if band_index else amplitude)[0] ** 3
        weighted_sum.add_(weight, alpha=sigma**-2)
        weight_sum += weight
        previous = blurred
    return (weighted_sum / weight_sum).sqrt_().nan_to_num_(0)
