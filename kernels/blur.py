"""The launchers of blur.cu."""

from typing import Optional, Tuple

import torch
from torch import Tensor

from .constants import BLUR_TILE_X, BLUR_TILE_Y, ELEMENTWISE_BLOCK_SIZE, SCATTER_TILE
from .launcher import count_blocks, launch_kernel


def gather_blur(
    image: Tensor, sigma: Tensor, mask: Optional[Tensor], with_derivative: bool, with_weights: bool
) -> Tuple[Tensor, Optional[Tensor], Optional[Tensor]]:
    channels, height, width = image.shape
    blurred = torch.empty_like(image)
    derivative = torch.empty_like(image) if with_derivative else None
    weight_sum = torch.empty_like(sigma) if with_weights else None
    name = "blur_gather" if mask is None else "blur_gather_masked"
    grid = count_blocks(width, BLUR_TILE_X) * count_blocks(height, BLUR_TILE_Y), count_blocks(channels, 3)
    launch_kernel("blur", name, grid, image, sigma, mask, blurred, derivative, weight_sum, channels, height, width)
    return blurred, derivative, weight_sum


def compute_sigma_gradient(grad_output: Tensor, sigma_derivative: Tensor) -> Tensor:
    channels, height, width = sigma_derivative.shape
    gradient, pixel_count = sigma_derivative.new_empty((height, width)), height * width
    grid = count_blocks(pixel_count, ELEMENTWISE_BLOCK_SIZE), 1
    launch_kernel("blur", "blur_sigma_gradient", grid, grad_output, sigma_derivative, gradient, channels, pixel_count)
    return gradient


def scatter_blur(values: Tensor, sigma: Tensor) -> Tensor:
    channels, height, width = values.shape
    scattered = torch.zeros_like(values)
    grid = count_blocks(width, SCATTER_TILE) * count_blocks(height, SCATTER_TILE), channels
    launch_kernel("blur", "blur_scatter", grid, values, sigma, scattered, height, width)
    return scattered
