"""The position update of Denoising-GS: momentum drift, noise and the local-frame step."""

from typing import Iterator, NamedTuple, Optional, Tuple

import torch
from torch import Tensor

from ..kernels import langevin as kernels
from ..kernels.constants import GATE_OPACITY, GATE_STEEPNESS
from .backend import Implementation, Sampler, cast_to_working_dtype, register_kernel
from .checks import check_shape_and_device
from .geometry import rotate_vectors


class GradientMoments(NamedTuple):
    """Gradients and Adam's running moments, each [N,3]."""

    mean_gradient: Tensor
    mean_momentum: Tensor
    mean_variance: Tensor
    scale_gradient: Tensor
    scale_variance: Tensor


class LangevinParameters(NamedTuple):
    drift: float  # the length of a drift step at |momentum| = √variance
    denoise: float  # the maximum length of a local-frame step
    noise: float  # scale of the noise Σ·ξ before opacity gating
    noise_limit: float  # in standard deviations of the Gaussian, for a unit ξ
    variance_correction: float  # Adam's bias correction, 1 − β₂ᵗ
    eps: float


def compute_langevin_shift(
    log_scales: Tensor,
    quaternions: Tensor,
    opacity_logits: Tensor,
    moments: Optional[GradientMoments],
    stepped_rows: Optional[Tensor],
    parameters: LangevinParameters,
    seed: int,
) -> Tensor:
    """Return the displacement [N,3] of each Gaussian, or 0 where it is non-finite.

    If `moments` is None, only noise is applied. `stepped_rows` [N] masks the rows that a sparse optimizer updated.
    """
    count = log_scales.shape[0]

    def prepare_input(name: str, tensor: Tensor, *row_shape: int) -> Tensor:
        check_shape_and_device(name, tensor, (count, *row_shape), log_scales, "log_scales")
        return cast_to_working_dtype(tensor, log_scales)

    if moments is not None:
        moments = GradientMoments(*[prepare_input(name, t, 3) for name, t in zip(GradientMoments._fields, moments)])
    if stepped_rows is not None:
        check_shape_and_device("stepped_rows", stepped_rows, (count,), log_scales, "log_scales")
        stepped_rows = stepped_rows.bool().contiguous()
    geometry = prepare_input("log_scales", log_scales, 3), prepare_input("quaternions", quaternions, 4)
    logits = prepare_input("opacity_logits", opacity_logits)
    return compute_shift(*geometry, logits, moments, stepped_rows, parameters, seed)


def _run_parity_test(implementation: Implementation, sample_uniform: Sampler) -> Iterator[Tuple[Tensor, float]]:
    count = 8000
    parameters = LangevinParameters(drift=0.3, denoise=2.0, noise=0, noise_limit=0.5, variance_correction=0.5, eps=0.01)
    gaussians = sample_uniform(count, 3) - 1, sample_uniform(count, 4) - 0.5, sample_uniform(count) - 5
    moments = GradientMoments(*(sample_uniform(count, 3) - offset for offset in (0.5, 0.5, 0, 0.5, 0)))
    yield implementation(*gaussians, moments, sample_uniform(count) < 0.9, parameters, 0), 1e-4
    # The implementations use different RNGs, so compare only the standard deviation of the noise.
    yield implementation(*gaussians, None, None, parameters._replace(noise=3.0), 1).std(0), 0.1


@register_kernel(kernels.compute_shift, _run_parity_test)
def compute_shift(
    log_scales: Tensor,
    quaternions: Tensor,
    opacity_logits: Tensor,
    moments: Optional[GradientMoments],
    stepped_rows: Optional[Tensor],
    parameters: LangevinParameters,
    seed: int,
) -> Tensor:
    local, world = torch.zeros_like(log_scales), None
    if moments is not None:

        def compute_denominator(variance: Tensor) -> Tensor:
            return (variance / parameters.variance_correction).sqrt_().add_(parameters.eps)

        world = moments.mean_momentum / compute_denominator(moments.mean_variance) * -parameters.drift
        local_gradient = rotate_vectors(quaternions, moments.mean_gradient, inverse=True)
        shared_axis = _mask_dominant_axis(local_gradient) & _mask_dominant_axis(moments.scale_gradient)
        strength = (moments.scale_gradient.abs() / compute_denominator(moments.scale_variance)).clamp_(max=1)
        local = local_gradient.sign_().mul_(strength).mul_(shared_axis).mul_(-parameters.denoise)
        if stepped_rows is not None:
            world, local = world * stepped_rows[:, None], local * stepped_rows[:, None]
    if parameters.noise:
        scales = log_scales.exp()
        gated_noise = torch.sigmoid(GATE_STEEPNESS * (GATE_OPACITY - opacity_logits.sigmoid())) * parameters.noise
        samples = torch.empty_like(scales).normal_(generator=torch.Generator(scales.device).manual_seed(seed))
        # Σ·ξ = R·S²·ξ′, where ξ′ = Rᵀξ has the same distribution as ξ.
        local += (scales * gated_noise[:, None]).clamp_(max=parameters.noise_limit).mul_(scales).mul_(samples)
    shift = rotate_vectors(quaternions, local)
    if world is not None:
        shift += world
    return shift.masked_fill_(~shift.sum(1, keepdim=True).isfinite(), 0)


def _mask_dominant_axis(vectors: Tensor) -> Tensor:
    """Return a one-hot mask of each row's largest absolute component. Ties go to the first."""
    x, y, z = vectors.abs().unbind(1)
    first = (x >= y) & (x >= z)
    second = ~first & (y >= z)
    return torch.stack([first, second, ~(first | second)], dim=1)
