"""Projects 3D Gaussians to splats (2D Gaussians in screen space)."""

import math
from typing import Tuple

import numpy as np
import torch
from numba import prange
from torch import Tensor

from ...kernels.constants import DEPTH_SUM, FRUSTUM_MARGIN, NEAR_PLANE, TILE_SIZE
from ..inputs import Camera, Gaussians
from .covariance import combine_vectors, compute_dot, load_vec3, multiply_symmetric
from .jit import Array, convert_to_array, jit_inline, jit_parallel

# Column indices of a splat. P, Q and R are the Cholesky factor of its conic, as rasterizer.cuh defines them.
X, Y, P, Q, R, OPACITY, INVERSE_DEPTH = range(7)
SPLAT_SIZE = 7
TWO_LN_2 = 2 * math.log(2)


def project_gaussians(gaussians: Gaussians, covariances: Array, camera: Camera) -> Tuple[Array, Array]:
    """Return the splats and their radii."""
    splats, radii = np.zeros((len(covariances), SPLAT_SIZE), np.float32), np.zeros(len(covariances), np.int32)
    _run_forward(*_get_arguments(gaussians, covariances, camera), splats, radii)
    return splats, radii


def backpropagate_splats(
    gaussians: Gaussians, covariances: Array, camera: Camera, radii: Array, sums: Array
) -> Tuple[Tensor, Tensor, Array, Tensor]:
    """Return the gradients of the means, the screen points, the covariances and the opacities."""
    means, screen_points, opacities = torch.zeros(len(radii), 3), torch.zeros(len(radii), 3), torch.zeros(len(radii))
    grad_covariances = np.zeros_like(covariances)
    gradients = means.numpy(), screen_points.numpy(), grad_covariances, opacities.numpy()
    _run_backward(*_get_arguments(gaussians, covariances, camera), radii, sums, *gradients)
    return means, screen_points, grad_covariances, opacities.view_as(gaussians.opacities)


def _get_arguments(gaussians: Gaussians, covariances: Array, camera: Camera) -> tuple:
    """A `min_compensation` of 1 disables antialiasing."""
    return (
        convert_to_array(gaussians.means), covariances, convert_to_array(gaussians.opacities.view(-1)),
        convert_to_array(camera.view.view(4, 4)), convert_to_array(camera.projection.view(4, 4)),
        camera.width, camera.height, camera.tan_x, camera.tan_y, camera.dilation,
        camera.min_compensation if camera.is_antialiased else 1.0,
    )  # fmt: skip


@jit_inline
def _factor_conic(xy: float, yy: float, determinant: float) -> tuple:
    p = math.sqrt(yy / (determinant * TWO_LN_2))
    return p, -p * xy / yy, math.sqrt(1 / (yy * TWO_LN_2))


@jit_inline
def _load_column(matrix: Array, index: int) -> tuple:
    return np.float64(matrix[0, index]), np.float64(matrix[1, index]), np.float64(matrix[2, index])


@jit_inline
def _transform_point(point: tuple, matrix: Array, index: int) -> float:
    return compute_dot(point, _load_column(matrix, index)) + matrix[3, index]


@jit_inline
def _get_jacobian_row(point: tuple, view: Array, index: int, inv_depth: float, size: int, tangent: float) -> tuple:
    """Return a row of the projection Jacobian, the clamped ray slope, 1 if it is unclamped, and focal / depth."""
    focal = 0.5 * size / tangent
    slope = _transform_point(point, view, index) * inv_depth
    clamped = min(max(slope, -FRUSTUM_MARGIN * tangent), FRUSTUM_MARGIN * tangent)
    scale = focal * inv_depth
    jacobian = combine_vectors(scale, _load_column(view, index), -scale * clamped, _load_column(view, 2))
    return jacobian, clamped, 1.0 * (clamped == slope), scale


@jit_inline
def compute_tile_span(center: float, radius: float, size: int) -> tuple:
    """Return the half-open pixel range that a splat may cover along one axis."""
    first = max(0.0, (center - radius) / TILE_SIZE)
    last = max(0.0, (center + radius + TILE_SIZE - 1) / TILE_SIZE)
    return min(size, int(min(first, size)) * TILE_SIZE), min(size, int(min(last, size)) * TILE_SIZE)


@jit_parallel
def _run_forward(
    means: Array, covariances: Array, opacities: Array, view: Array, projection: Array, width: int, height: int,
    tan_x: float, tan_y: float, dilation: float, min_compensation: float, splats: Array, radii: Array,
) -> None:  # fmt: skip
    for row in prange(len(means)):
        point = load_vec3(means, row)
        depth = _transform_point(point, view, 2)
        if not depth > NEAR_PLANE:
            continue
        u = _get_jacobian_row(point, view, 0, 1 / depth, width, tan_x)[0]
        v = _get_jacobian_row(point, view, 1, 1 / depth, height, tan_y)[0]
        cov_u = multiply_symmetric(covariances, row, u, 1.0)
        xx, xy = compute_dot(cov_u, u), compute_dot(cov_u, v)
        yy = compute_dot(multiply_symmetric(covariances, row, v, 1.0), v)
        raw_determinant = xx * yy - xy * xy
        xx, yy = xx + dilation, yy + dilation
        determinant = xx * yy - xy * xy
        half_trace = 0.5 * (xx + yy)
        radius = np.ceil(3 * math.sqrt(half_trace + math.sqrt(max(0.1, half_trace * half_trace - determinant))))
        inverse_w = 1 / (_transform_point(point, projection, 3) + 1e-7)
        x = 0.5 * ((_transform_point(point, projection, 0) * inverse_w + 1) * width - 1)
        y = 0.5 * ((_transform_point(point, projection, 1) * inverse_w + 1) * height - 1)
        if not (determinant > 0 and yy > 0 and math.isfinite(x + y + radius + opacities[row])):
            continue
        left, right = compute_tile_span(x, radius, width)
        top, bottom = compute_tile_span(y, radius, height)
        if left == right or top == bottom:
            continue
        radii[row] = int(min(radius, 1e9))
        splats[row, X], splats[row, Y], splats[row, INVERSE_DEPTH] = x, y, 1 / depth
        splats[row, P], splats[row, Q], splats[row, R] = _factor_conic(xy, yy, determinant)
        splats[row, OPACITY] = opacities[row] * math.sqrt(max(min_compensation, raw_determinant / determinant))


@jit_parallel
def _run_backward(
    means: Array, covariances: Array, opacities: Array, view: Array, projection: Array, width: int, height: int,
    tan_x: float, tan_y: float, dilation: float, min_compensation: float, radii: Array, sums: Array,
    grad_means: Array, grad_screen: Array, grad_covariances: Array, grad_opacities: Array,
) -> None:  # fmt: skip
    for row in prange(len(means)):
        if radii[row] == 0:
            continue
        point = load_vec3(means, row)
        inv_depth = 1 / _transform_point(point, view, 2)
        u, slope_x, unclamped_x, scale_x = _get_jacobian_row(point, view, 0, inv_depth, width, tan_x)
        v, slope_y, unclamped_y, scale_y = _get_jacobian_row(point, view, 1, inv_depth, height, tan_y)
        cov_u, cov_v = multiply_symmetric(covariances, row, u, 1.0), multiply_symmetric(covariances, row, v, 1.0)
        raw_xx, xy, raw_yy = compute_dot(cov_u, u), compute_dot(cov_u, v), compute_dot(cov_v, v)
        xx, yy = raw_xx + dilation, raw_yy + dilation
        determinant, raw_determinant = xx * yy - xy * xy, raw_xx * raw_yy - xy * xy
        p, q, r = _factor_conic(xy, yy, determinant)

        # The sums are in the splat's (u, v) frame, where a thin Gaussian's gradient has no cancellation.
        grad_opacities[row] = sums[row, 0] / opacities[row] if sums[row, 0] else 0.0
        grad_compensation = sums[row, 0] if raw_determinant > min_compensation * determinant else 0.0
        grad_area = grad_compensation / raw_determinant if grad_compensation else 0.0
        uu, vv = TWO_LN_2 * sums[row, 3] - grad_compensation, TWO_LN_2 * sums[row, 5] - grad_compensation
        uv = TWO_LN_2 * sums[row, 4]
        grad_xx = 0.5 * (TWO_LN_2 * p * p * uu + grad_area * raw_yy)
        grad_yy = 0.5 * (TWO_LN_2 * (q * q * uu + 2 * q * r * uv + r * r * vv) + grad_area * raw_xx)
        grad_xy = TWO_LN_2 * p * (q * uu + r * uv) - grad_area * xy

        s, t = combine_vectors(2 * grad_xx, u, grad_xy, v), combine_vectors(grad_xy, u, 2 * grad_yy, v)
        grad_covariances[row, 0] = 0.5 * (s[0] * u[0] + t[0] * v[0])
        grad_covariances[row, 1] = s[0] * u[1] + t[0] * v[1]
        grad_covariances[row, 2] = s[0] * u[2] + t[0] * v[2]
        grad_covariances[row, 3] = 0.5 * (s[1] * u[1] + t[1] * v[1])
        grad_covariances[row, 4] = s[1] * u[2] + t[1] * v[2]
        grad_covariances[row, 5] = 0.5 * (s[2] * u[2] + t[2] * v[2])

        grad_u = combine_vectors(2 * grad_xx, cov_u, grad_xy, cov_v)
        grad_v = combine_vectors(grad_xy, cov_u, 2 * grad_yy, cov_v)
        view_z = _load_column(view, 2)
        grad_x = -compute_dot(grad_u, view_z) * scale_x * unclamped_x * inv_depth
        grad_y = -compute_dot(grad_v, view_z) * scale_y * unclamped_y * inv_depth
        jacobian_term = compute_dot(grad_u, u) + compute_dot(grad_v, v)
        grad_z = -inv_depth * (jacobian_term + sums[row, DEPTH_SUM] * inv_depth)
        grad_z -= grad_x * slope_x + grad_y * slope_y

        inverse_w = 1 / (_transform_point(point, projection, 3) + 1e-7)
        grad_screen[row, 0] = 0.5 * TWO_LN_2 * width * p * sums[row, 1]
        grad_screen[row, 1] = 0.5 * TWO_LN_2 * height * (q * sums[row, 1] + r * sums[row, 2])
        grad_clip_x, grad_clip_y = grad_screen[row, 0] * inverse_w, grad_screen[row, 1] * inverse_w
        clip_x, clip_y = _transform_point(point, projection, 0), _transform_point(point, projection, 1)
        grad_w = -(grad_clip_x * clip_x + grad_clip_y * clip_y) * inverse_w
        for axis in range(3):
            view_term = grad_x * view[axis, 0] + grad_y * view[axis, 1] + grad_z * view[axis, 2]
            clip_xy_term = grad_clip_x * projection[axis, 0] + grad_clip_y * projection[axis, 1]
            grad_means[row, axis] = view_term + (clip_xy_term + grad_w * projection[axis, 3])
