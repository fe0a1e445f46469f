"""The launcher of langevin.cu."""

from typing import Optional, Sequence

import torch
from torch import Tensor

from .constants import ELEMENTWISE_BLOCK_SIZE
from .launcher import count_blocks, launch_kernel

_NULL_MOMENTS = (None,) * 5


def compute_shift(
    log_scales: Tensor,
    quaternions: Tensor,
    opacity_logits: Tensor,
    moments: Optional[Sequence[Tensor]],
    stepped_rows: Optional[Tensor],
    parameters: Sequence[float],
    seed: int,
) -> Tensor:
    count, shifts = log_scales.shape[0], torch.empty_like(log_scales)
    tensors = log_scales, quaternions, opacity_logits, *(moments or _NULL_MOMENTS), stepped_rows, shifts
    grid = count_blocks(count, ELEMENTWISE_BLOCK_SIZE), 1
    launch_kernel("langevin", "langevin_shift", grid, *tensors, *map(float, parameters), seed, count)
    return shifts
