"""View-dependent color from real spherical harmonics up to degree 3."""

import math
from typing import Any, Tuple

import numpy as np
import torch
from numba import prange
from torch import Tensor

from ..inputs import Camera, Gaussians
from .covariance import compute_dot, load_vec3
from .jit import Array, convert_to_array, jit_inline, jit_parallel

_K0, _K1 = math.sqrt(1 / (4 * math.pi)), math.sqrt(3 / (4 * math.pi))
_K2A, _K2B, _K2C = (math.sqrt(n / math.pi) for n in (15 / 4, 5 / 16, 15 / 16))
_K3A, _K3B, _K3C, _K3D, _K3E = (math.sqrt(n / math.pi) for n in (35 / 32, 105 / 4, 21 / 32, 7 / 16, 105 / 16))


def compute_colors(gaussians: Gaussians, camera: Camera, radii: Array) -> Array:
    """Return RGB [N,3]. Rows with radius 0 are skipped."""
    if not camera.term_count:
        return convert_to_array(gaussians.dc).reshape(-1, 3)
    colors = np.zeros((len(radii), 3), np.float32)
    dc = convert_to_array(gaussians.shs if gaussians.dc is None else gaussians.dc.view(-1, 1, 3))
    _run_forward(dc, *_get_arguments(gaussians, camera), radii, colors)
    return colors


def backpropagate_colors(
    gaussians: Gaussians, camera: Camera, colors: Array, grad_output: Tensor, grad_means: Tensor
) -> Tuple[Any, Any]:
    """Return the gradients of `dc` and `shs`, or None for an absent input, and add to `grad_means`."""
    dc, shs = gaussians.dc, gaussians.shs
    if shs is None:
        return grad_output.reshape(dc.shape), None
    grad_shs = torch.zeros(shs.shape)
    grad_dc = grad_shs if dc is None else torch.zeros(len(shs), 1, 3)
    gradients = map(Tensor.numpy, (grad_dc, grad_shs, grad_means))
    _run_backward(*_get_arguments(gaussians, camera), colors, convert_to_array(grad_output), *gradients)
    return None if dc is None else grad_dc.view(dc.shape), grad_shs


def _get_arguments(gaussians: Gaussians, camera: Camera) -> tuple:
    """The fourth is the index of degree 1 in `shs`."""
    arrays = map(convert_to_array, (gaussians.shs, gaussians.means, camera.position.view(1, 3)))
    return (*arrays, int(gaussians.dc is None), camera.term_count)


@jit_inline
def _compute_direction(means: Array, row: int, eye: Array) -> tuple:
    point, origin = load_vec3(means, row), load_vec3(eye, 0)
    offset = point[0] - origin[0], point[1] - origin[1], point[2] - origin[2]
    inverse_norm = 1 / math.sqrt(compute_dot(offset, offset))
    return offset[0] * inverse_norm, offset[1] * inverse_norm, offset[2] * inverse_norm, inverse_norm


@jit_inline
def _evaluate_basis(x: float, y: float, z: float) -> tuple:
    """Return the SH basis of degrees 1 to 3, with the sign convention of 3DGS's PLY files."""
    xx, yy, zz = x * x, y * y, z * z
    return (
        -_K1 * y, _K1 * z, -_K1 * x,
        _K2A * x * y, -_K2A * y * z, _K2B * (3 * zz - 1), -_K2A * x * z, _K2C * (xx - yy),
        -_K3A * y * (3 * xx - yy), _K3B * x * y * z, -_K3C * y * (5 * zz - 1), _K3D * z * (5 * zz - 3),
        -_K3C * x * (5 * zz - 1), _K3E * z * (xx - yy), -_K3A * x * (xx - 3 * yy),
    )  # fmt: skip


@jit_inline
def _evaluate_basis_gradients(x: float, y: float, z: float) -> tuple:
    """Return the gradient of each basis function. Only the component tangent to the unit sphere is valid."""
    xx, yy, zz = x * x, y * y, z * z
    return (
        (0.0, -_K1, 0.0), (0.0, 0.0, _K1), (-_K1, 0.0, 0.0),
        (_K2A * y, _K2A * x, 0.0), (0.0, -_K2A * z, -_K2A * y), (0.0, 0.0, 6 * _K2B * z),
        (-_K2A * z, 0.0, -_K2A * x), (2 * _K2C * x, -2 * _K2C * y, 0.0),
        (-6 * _K3A * x * y, -3 * _K3A * (xx - yy), 0.0), (_K3B * y * z, _K3B * x * z, _K3B * x * y),
        (0.0, -_K3C * (5 * zz - 1), -10 * _K3C * y * z), (0.0, 0.0, _K3D * (15 * zz - 3)),
        (-_K3C * (5 * zz - 1), 0.0, -10 * _K3C * x * z), (2 * _K3E * x * z, -2 * _K3E * y * z, _K3E * (xx - yy)),
        (-3 * _K3A * (xx - yy), 6 * _K3A * x * y, 0.0),
    )  # fmt: skip


@jit_parallel
def _run_forward(
    dc: Array, rest: Array, means: Array, eye: Array, first: int, term_count: int, radii: Array, rgb: Array
) -> None:
    for row in prange(len(means)):
        if radii[row] == 0:
            continue
        red, green, blue = 0.5 + _K0 * dc[row, 0, 0], 0.5 + _K0 * dc[row, 0, 1], 0.5 + _K0 * dc[row, 0, 2]
        if term_count > 1:
            x, y, z, _ = _compute_direction(means, row, eye)
            basis = _evaluate_basis(x, y, z)
            for term in range(15):  # a constant trip count lets LLVM unroll the loop
                if term < term_count - 1:
                    red += basis[term] * rest[row, first + term, 0]
                    green += basis[term] * rest[row, first + term, 1]
                    blue += basis[term] * rest[row, first + term, 2]
        if math.isfinite(red + green + blue):
            rgb[row, 0], rgb[row, 1], rgb[row, 2] = max(red, 0.0), max(green, 0.0), max(blue, 0.0)


@jit_parallel
def _run_backward(
    rest: Array, means: Array, eye: Array, first: int, term_count: int, colors: Array, grad_output: Array,
    grad_dc: Array, grad_rest: Array, grad_means: Array,
) -> None:  # fmt: skip
    for row in prange(len(means)):
        red = grad_output[row, 0] if colors[row, 0] > 0 else 0.0
        green = grad_output[row, 1] if colors[row, 1] > 0 else 0.0
        blue = grad_output[row, 2] if colors[row, 2] > 0 else 0.0
        grad_dc[row, 0, 0], grad_dc[row, 0, 1], grad_dc[row, 0, 2] = _K0 * red, _K0 * green, _K0 * blue
        if term_count == 1 or (red == 0 and green == 0 and blue == 0):
            continue
        x, y, z, inverse_distance = _compute_direction(means, row, eye)
        basis, derivatives = _evaluate_basis(x, y, z), _evaluate_basis_gradients(x, y, z)
        grad_x = grad_y = grad_z = 0.0
        for term in range(term_count - 1):
            weight, derivative = basis[term], derivatives[term]
            grad_rest[row, first + term, 0], grad_rest[row, first + term, 1] = weight * red, weight * green
            grad_rest[row, first + term, 2] = weight * blue
            grad_basis = (
                red * rest[row, first + term, 0]
                + green * rest[row, first + term, 1]
                + blue * rest[row, first + term, 2]
            )
            grad_x, grad_y = grad_x + grad_basis * derivative[0], grad_y + grad_basis * derivative[1]
            grad_z = grad_z + grad_basis * derivative[2]
        radial = grad_x * x + grad_y * y + grad_z * z
        grad_means[row, 0] += (grad_x - radial * x) * inverse_distance
        grad_means[row, 1] += (grad_y - radial * y) * inverse_distance
        grad_means[row, 2] += (grad_z - radial * z) * inverse_distance
