"""The optimizer that the accelerated diff_gaussian_rasterization exports."""

import math
from typing import Any

import torch
from torch import Tensor

from ..common.errors import AddonsError
from ..ops.adam import apply_adam_step

_BETAS = 0.9, 0.999


class SparseGaussianAdam(torch.optim.Adam):
    """Adam on the visible rows only, with fixed betas and no bias correction."""

    def __init__(self, params: Any, lr: float, eps: float) -> None:
        super().__init__(params, lr=lr, eps=eps)

    @torch.no_grad()
    def step(self, visibility: Tensor, N: int) -> None:  # type: ignore[override]
        for group in self.param_groups:
            (parameter,) = group["params"]
            if parameter.grad is None:
                continue
            if not (visibility.dtype == torch.bool and visibility.numel() == N == len(parameter)):
                raise AddonsError(
                    f"sparse Adam requires a bool mask of {len(parameter)} rows, not {visibility.dtype} "
                    f"{list(visibility.shape)} with N = {N}"
                )
            state = self.state[parameter]
            if not state:
                state["step"] = torch.tensor(0.0)
                state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(parameter), torch.zeros_like(parameter)
            self._update_parameter(parameter, state["exp_avg"], state["exp_avg_sq"], group, visibility)

    def _update_parameter(self, parameter: Any, exp_avg: Tensor, exp_avg_sq: Tensor, group: Any, mask: Tensor) -> None:
        for tensor in (parameter, exp_avg, exp_avg_sq):
            if not tensor.is_contiguous():  # 3DGS's initial positions are column-major
                tensor.data = tensor.data.contiguous()
        gradient, lr = parameter.grad.contiguous(), float(group["lr"])
        apply_adam_step(parameter, gradient, exp_avg, exp_avg_sq, math.inf, lr, _BETAS, group["eps"], mask.reshape(-1))
