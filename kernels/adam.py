"""The launcher of adam.cu."""

from typing import Any, Optional, Tuple

from torch import Tensor

from .constants import ADAM_ITEMS, ELEMENTWISE_BLOCK_SIZE
from .launcher import CheckingLauncher, Launcher, count_blocks


def apply_adam_step(parameter: Tensor, *arguments: Any) -> None:
    launch_adam_step(CheckingLauncher(parameter.device), parameter, *arguments)


def launch_adam_step(
    launcher: Launcher,
    parameter: Tensor,
    gradient: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    step: float,
    lr: float,
    betas: Tuple[float, float],
    eps: float,
    row_mask: Optional[Tensor] = None,
) -> None:
    count, (beta1, beta2) = parameter.numel(), betas
    factors = 1 - beta1, 1 - beta2, lr / (1 - beta1**step), (1 - beta2**step) ** -0.5, eps
    grid = count_blocks(count, ELEMENTWISE_BLOCK_SIZE * ADAM_ITEMS), 1
    arguments: Tuple[Any, ...] = (parameter, gradient, exp_avg, exp_avg_sq, *map(float, factors), count)
    if row_mask is None:
        launcher.launch_blocks("adam", "adam_update", grid, *arguments)
    else:
        row_size = count // max(1, row_mask.shape[0])
        launcher.launch_blocks("adam", "adam_update_rows", grid, *arguments, row_mask, row_size)
