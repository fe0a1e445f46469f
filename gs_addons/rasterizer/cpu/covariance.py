"""3D covariances [N,6] (xx, xy, xz, yy, yz, zz), in float64: float32 loses the short axes of a thin Gaussian."""

from typing import Any, Tuple

import numpy as np
import torch
from numba import prange

from ..inputs import Gaussians
from .jit import Array, convert_to_array, jit_inline, jit_parallel


def compute_covariances(gaussians: Gaussians, scale_modifier: float) -> Array:
    if gaussians.covariances is not None:
        return gaussians.covariances.detach().double().view(-1, 6).numpy()
    covariances = np.empty((len(gaussians.means), 6))
    _run_forward(convert_to_array(gaussians.scales), convert_to_array(gaussians.rotations), scale_modifier, covariances)
    return covariances


def backpropagate_covariances(gaussians: Gaussians, scale_modifier: float, grad_output: Array) -> Tuple[Any, Any, Any]:
    """Return the gradients of the scales, the rotations and the given covariances, or None for an absent input."""
    if gaussians.covariances is not None:
        return None, None, torch.from_numpy(grad_output).float().view_as(gaussians.covariances)
    arrays = convert_to_array(gaussians.scales), convert_to_array(gaussians.rotations)
    grad_scales, grad_quats = map(np.zeros_like, arrays)
    _run_backward(*arrays, scale_modifier, grad_output, grad_scales, grad_quats)
    return torch.from_numpy(grad_scales), torch.from_numpy(grad_quats), None


@jit_inline
def load_vec3(array: Array, row: int) -> tuple:
    return np.float64(array[row, 0]), np.float64(array[row, 1]), np.float64(array[row, 2])


@jit_inline
def compute_dot(a: tuple, b: tuple) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@jit_inline
def combine_vectors(s: float, a: tuple, t: float, b: tuple) -> tuple:
    return s * a[0] + t * b[0], s * a[1] + t * b[1], s * a[2] + t * b[2]


@jit_inline
def multiply_symmetric(packed: Array, row: int, v: tuple, diagonal_scale: float) -> tuple:
    """Multiply `v` by the packed symmetric matrix `packed[row]` with its diagonal scaled by `diagonal_scale`."""
    xx, yy, zz = diagonal_scale * packed[row, 0], diagonal_scale * packed[row, 3], diagonal_scale * packed[row, 5]
    xy, xz, yz = packed[row, 1], packed[row, 2], packed[row, 4]
    return compute_dot((xx, xy, xz), v), compute_dot((xy, yy, yz), v), compute_dot((xz, yz, zz), v)


@jit_inline
def _load_quaternion(quaternions: Array, row: int) -> tuple:
    w, x, y = load_vec3(quaternions, row)
    return w, x, y, np.float64(quaternions[row, 3])


@jit_inline
def _load_scales(scales: Array, row: int, modifier: float) -> tuple:
    return modifier * scales[row, 0], modifier * scales[row, 1], modifier * scales[row, 2]


@jit_inline
def _compute_axes(w: float, x: float, y: float, z: float) -> tuple:
    """Return the columns of the quaternion's rotation matrix."""
    return (
        (1.0 - 2.0 * (y * y + z * z), 2.0 * (x * y + w * z), 2.0 * (x * z - w * y)),
        (2.0 * (x * y - w * z), 1.0 - 2.0 * (x * x + z * z), 2.0 * (y * z + w * x)),
        (2.0 * (x * z + w * y), 2.0 * (y * z - w * x), 1.0 - 2.0 * (x * x + y * y)),
    )


@jit_parallel
def _run_forward(scales: Array, quaternions: Array, modifier: float, covariances: Array) -> None:
    for row in prange(len(scales)):
        a, b, c = _compute_axes(*_load_quaternion(quaternions, row))
        s, t, u = _load_scales(scales, row, modifier)
        x, y, z = (s * a[0], t * b[0], u * c[0]), (s * a[1], t * b[1], u * c[1]), (s * a[2], t * b[2], u * c[2])
        covariances[row, 0], covariances[row, 1] = compute_dot(x, x), compute_dot(x, y)
        covariances[row, 2], covariances[row, 3] = compute_dot(x, z), compute_dot(y, y)
        covariances[row, 4], covariances[row, 5] = compute_dot(y, z), compute_dot(z, z)


@jit_parallel
def _run_backward(
    scales: Array, quaternions: Array, modifier: float, grad_output: Array, grad_scales: Array, grad_quats: Array
) -> None:
    for row in prange(len(scales)):
        if grad_output[row, 0] == 0 and grad_output[row, 3] == 0 and grad_output[row, 5] == 0:
            continue
        w, x, y, z = _load_quaternion(quaternions, row)
        axes = _compute_axes(w, x, y, z)
        s, t, u = _load_scales(scales, row, modifier)
        # Σ is the sum of s²·a·aᵀ over the axes a, so both gradients derive from (G + Gᵀ)·a, with G = ∂loss/∂Σ.
        a = multiply_symmetric(grad_output, row, axes[0], 2.0)
        b = multiply_symmetric(grad_output, row, axes[1], 2.0)
        c = multiply_symmetric(grad_output, row, axes[2], 2.0)
        grad_scales[row, 0] = modifier * s * compute_dot(a, axes[0])
        grad_scales[row, 1] = modifier * t * compute_dot(b, axes[1])
        grad_scales[row, 2] = modifier * u * compute_dot(c, axes[2])
        a, b = combine_vectors(2 * s * s, a, 0.0, a), combine_vectors(2 * t * t, b, 0.0, b)
        c = combine_vectors(2 * u * u, c, 0.0, c)
        grad_quats[row, 0] = z * (a[1] - b[0]) + y * (c[0] - a[2]) + x * (b[2] - c[1])
        grad_quats[row, 1] = y * (a[1] + b[0]) + z * (c[0] + a[2]) + w * (b[2] - c[1]) - 2 * x * (b[1] + c[2])
        grad_quats[row, 2] = x * (a[1] + b[0]) + w * (c[0] - a[2]) + z * (b[2] + c[1]) - 2 * y * (a[0] + c[2])
        grad_quats[row, 3] = w * (a[1] - b[0]) + x * (c[0] + a[2]) + y * (b[2] + c[1]) - 2 * z * (a[0] + b[1])
