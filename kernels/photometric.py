"""The launchers of photometric.cu."""

from typing import Optional, Tuple

import torch
from torch import Tensor

from .constants import SSIM_TILE_X, SSIM_TILE_Y
from .launcher import count_blocks, launch_kernel


def compute_error_map(a: Tensor, b: Tensor, dssim_weight: float, with_grad: bool) -> Tuple[Tensor, Optional[Tensor]]:
    shape, grid = a.shape, (_count_tiles(a.shape), 1)
    error = a.new_empty(shape[1:])
    partials = a.new_empty((3, *shape)) if with_grad else None
    launch_kernel("photometric", "error_forward", grid, a, b, error, partials, dssim_weight, *shape)
    return error, partials


def compute_error_gradient(a: Tensor, b: Tensor, partials: Tensor, grad_output: Tensor, dssim_weight: float) -> Tensor:
    shape, gradient = a.shape, torch.empty_like(a)
    grid = _count_tiles(shape), shape[0]
    launch_kernel("photometric", "error_backward", grid, a, b, partials, grad_output, gradient, dssim_weight, *shape)
    return gradient


def _count_tiles(shape: torch.Size) -> int:
    return count_blocks(shape[2], SSIM_TILE_X) * count_blocks(shape[1], SSIM_TILE_Y)
