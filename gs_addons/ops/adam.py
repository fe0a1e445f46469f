"""One Adam step on one tensor."""

from typing import Iterator, Optional, Tuple

import torch
from torch import Tensor
from torch.optim.adam import adam

from ..kernels import adam as kernels
from .backend import Implementation, Sampler, register_kernel


def _run_parity_test(implementation: Implementation, sample_uniform: Sampler) -> Iterator[Tuple[Tensor, float]]:
    parameter, gradient, exp_avg, exp_avg_sq = (sample_uniform(777, 3) for _ in range(4))
    implementation(parameter, gradient - 0.5, exp_avg, exp_avg_sq, 3.0, 0.5, (0.8, 0.9), 0.1)
    implementation(parameter, gradient, exp_avg, exp_avg_sq, 4.0, 0.5, (0.8, 0.9), 0.1, sample_uniform(777) < 0.5)
    return ((result, 1e-5) for result in (parameter, exp_avg, exp_avg_sq))


@register_kernel(kernels.apply_adam_step, _run_parity_test)
def apply_adam_step(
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
    """Update `parameter` and both moments in place, in the rows of `row_mask` [N] or else in all rows.

    `step` counts from 1, and infinity disables the bias correction. The fallback calls torch's Adam.
    """
    tensors = parameter, exp_avg, exp_avg_sq
    rows = None if row_mask is None else row_mask.nonzero()[:, 0]
    values, gradient, *moments = (t if rows is None else t[rows] for t in (parameter, gradient, exp_avg, exp_avg_sq))
    adam(
        [values], [gradient], moments[:1], moments[1:], [], [torch.tensor(step - 1, device="cpu")], foreach=False,
        amsgrad=False, beta1=betas[0], beta2=betas[1], lr=lr, weight_decay=0, eps=eps, maximize=False,
    )  # fmt: skip
    if rows is not None:
        for tensor, updated in zip(tensors, (values, *moments)):
            tensor[rows] = updated
