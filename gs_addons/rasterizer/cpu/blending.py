"""Front-to-back alpha blending of each tile's splats, one SIMD block of pixels at a time, and its backward pass.

The tile state holds one vector per block and plane. A negative transmittance marks a pixel that has terminated or
lies outside the image. Results do not depend on the thread count.
"""

import numpy as np
from numba import prange

from ...kernels.constants import ABSOLUTE_SUM, DEPTH_SUM, MAX_ALPHA, MIN_TRANSMITTANCE
from . import simd
from .binning import BLUE, GREEN, LOG_MIN_ALPHA, LOG_OPACITY, RED, TILE_COLUMNS, TILE_ROWS, TILE_SIZE
from .jit import Array, jit_inline, jit_parallel, jit_serial
from .projection import INVERSE_DEPTH, TWO_LN_2, P, Q, R, X, Y
from .simd import BLOCK_HEIGHT, BLOCK_WIDTH, VECTOR_WIDTH

# State planes. The four _CHANNELS planes hold color sums in the forward pass and output gradients in the backward
# pass, where _BEHIND holds the dot product of the output gradient with the color not yet blended.
_PIXEL_X, _PIXEL_Y, _TRANSMITTANCE, _BEHIND, _CHANNELS = range(5)
_PLANE_COUNT = _CHANNELS + 4
_BLOCK_COUNT = TILE_ROWS * TILE_COLUMNS


@jit_inline
def _locate_pixel(y: int, x: int) -> tuple:
    """Return the block index and lane of the pixel (y, x) of a tile."""
    block = y // BLOCK_HEIGHT * TILE_COLUMNS + x // BLOCK_WIDTH
    return block, y % BLOCK_HEIGHT * BLOCK_WIDTH + x % BLOCK_WIDTH


@jit_serial
def _initialize_tile(state: Array, tile: int, height: int, width: int, offsets: Array) -> tuple:
    column_count = (width + TILE_SIZE - 1) // TILE_SIZE
    top, left = tile // column_count * TILE_SIZE, tile % column_count * TILE_SIZE
    for y in range(TILE_SIZE):
        for x in range(TILE_SIZE):
            block, lane = _locate_pixel(y, x)
            inside = top + y < height and left + x < width
            state[block, _PIXEL_X, lane], state[block, _PIXEL_Y, lane] = left + x, top + y
            state[block, _TRANSMITTANCE, lane] = 1.0 if inside else -1.0
            if inside and len(offsets):
                state[block, _PIXEL_X, lane] += offsets[top + y, left + x, 0]
                state[block, _PIXEL_Y, lane] += offsets[top + y, left + x, 1]
    for block in range(_BLOCK_COUNT):
        for plane in range(_BEHIND, _PLANE_COUNT):
            simd.store_vector(state, block * _PLANE_COUNT + plane, simd.broadcast_scalar(0.0))
    return top, left


@jit_inline
def _clip_box_to_tile(boxes: Array, index: int, top: int, left: int) -> tuple:
    row, column = top // BLOCK_HEIGHT, left // BLOCK_WIDTH
    return (
        max(0, boxes[index, 2] - row), min(TILE_ROWS, boxes[index, 3] - row),
        max(0, boxes[index, 0] - column), min(TILE_COLUMNS, boxes[index, 1] - column),
    )  # fmt: skip


@jit_inline
def _load_conic(records: Array, index: int) -> tuple:
    center = records[index, X], records[index, Y]
    return (*center, records[index, P], records[index, Q], records[index, R], records[index, LOG_OPACITY])


@jit_inline
def _evaluate_splat(state: Array, base: int, conic: tuple) -> tuple:
    """Return the pixels' coordinates in the splat's frame, log₂(alpha), transmittance and the mask of active pixels."""
    x, y, p, q, r, log_opacity = conic
    dx, dy = simd.load_vector(state, base + _PIXEL_X) - x, simd.load_vector(state, base + _PIXEL_Y) - y
    u, v = p * dx + q * dy, r * dy
    transmittance = simd.load_vector(state, base + _TRANSMITTANCE)
    log_alpha = log_opacity - u * u - v * v
    return u, v, log_alpha, transmittance, (log_alpha >= LOG_MIN_ALPHA) & (transmittance > 0.0)


@jit_inline
def _blend_splat(state: Array, base: int, log_alpha: Array, transmittance: Array, active: Array) -> tuple:
    """Update the transmittance. Return alpha before and after clamping to MAX_ALPHA, or 0 where not blended."""
    unclamped = simd.select_where(active, simd.compute_exp2(log_alpha), 0.0)
    alpha = simd.select_where(unclamped < MAX_ALPHA, unclamped, MAX_ALPHA)
    remaining = transmittance - transmittance * alpha
    is_blended = remaining >= MIN_TRANSMITTANCE
    terminated = 0.0 - simd.compute_abs(transmittance)
    simd.store_vector(state, base + _TRANSMITTANCE, simd.select_where(is_blended, remaining, terminated))
    return simd.select_where(is_blended, unclamped, 0.0), simd.select_where(is_blended, alpha, 0.0)


@jit_serial
def _render_tile(
    state: Array, tile: int, records: Array, boxes: Array, starts: Array, entries: Array, offsets: Array,
    background: Array, image: Array, coverage: Array,
) -> None:  # fmt: skip
    channels, height, width = image.shape
    top, left = _initialize_tile(state, tile, height, width, offsets)
    with_coverage = len(coverage) > 0
    for entry in range(starts[tile], starts[tile + 1]):
        index = entries[entry]
        conic = _load_conic(records, index)
        color = records[index, RED], records[index, GREEN], records[index, BLUE], records[index, INVERSE_DEPTH]
        first_row, end_row, first_column, end_column = _clip_box_to_tile(boxes, index, top, left)
        for row in range(first_row, end_row):
            for column in range(first_column, end_column):
                base = (row * TILE_COLUMNS + column) * _PLANE_COUNT
                _, _, log_alpha, transmittance, active = _evaluate_splat(state, base, conic)
                if not simd.reduce_any(active):
                    continue
                alpha = _blend_splat(state, base, log_alpha, transmittance, active)[1]
                weight = alpha * transmittance
                for channel in range(4):
                    if channel < 3 or channels == 4:
                        plane = base + _CHANNELS + channel
                        simd.store_vector(state, plane, simd.load_vector(state, plane) + weight * color[channel])
                if with_coverage:
                    coverage[entry] += simd.reduce_sum(simd.select_where(alpha > 0.0, 1.0, 0.0))
    for channel in range(channels):
        for y in range(min(TILE_SIZE, height - top)):
            for x in range(min(TILE_SIZE, width - left)):
                block, lane = _locate_pixel(y, x)
                background_term = abs(state[block, _TRANSMITTANCE, lane]) * background[channel]
                image[channel, top + y, left + x] = state[block, _CHANNELS + channel, lane] + background_term


@jit_serial
def _backprop_tile(
    state: Array, tile: int, records: Array, boxes: Array, starts: Array, entries: Array, offsets: Array,
    image: Array, grad_output: Array, absgrad: bool, gradients: Array,
) -> None:  # fmt: skip
    channels, height, width = grad_output.shape
    top, left = _initialize_tile(state, tile, height, width, offsets)
    for channel in range(channels):
        for y in range(min(TILE_SIZE, height - top)):
            for x in range(min(TILE_SIZE, width - left)):
                block, lane = _locate_pixel(y, x)
                gradient = grad_output[channel, top + y, left + x]
                state[block, _CHANNELS + channel, lane] = gradient
                state[block, _BEHIND, lane] += gradient * image[channel, top + y, left + x]
    for entry in range(starts[tile], starts[tile + 1]):
        index = entries[entry]
        conic = _load_conic(records, index)
        _, _, p, q, r, _ = conic
        red, green, blue = records[index, RED], records[index, GREEN], records[index, BLUE]
        first_row, end_row, first_column, end_column = _clip_box_to_tile(boxes, index, top, left)
        sum_grad = sum_u = sum_v = sum_uu = sum_uv = sum_vv = simd.broadcast_scalar(0.0)
        grad_r = grad_g = grad_b = grad_depth = abs_grad = simd.broadcast_scalar(0.0)
        has_gradient = False
        for row in range(first_row, end_row):
            for column in range(first_column, end_column):
                base = (row * TILE_COLUMNS + column) * _PLANE_COUNT
                u, v, log_alpha, transmittance, active = _evaluate_splat(state, base, conic)
                if not simd.reduce_any(active):
                    continue
                has_gradient = True
                unclamped, alpha = _blend_splat(state, base, log_alpha, transmittance, active)
                weight = alpha * transmittance
                plane = base + _CHANNELS
                out_r, out_g = simd.load_vector(state, plane), simd.load_vector(state, plane + 1)
                out_b = simd.load_vector(state, plane + 2)
                grad_r, grad_g, grad_b = grad_r + weight * out_r, grad_g + weight * out_g, grad_b + weight * out_b
                color_dot = out_r * red + out_g * green + out_b * blue
                if channels == 4:
                    grad_depth += weight * simd.load_vector(state, plane + 3)
                    color_dot += simd.load_vector(state, plane + 3) * records[index, INVERSE_DEPTH]
                behind = simd.load_vector(state, base + _BEHIND) - weight * color_dot
                simd.store_vector(state, base + _BEHIND, behind)
                # As in the CUDA rasterizers, the gradient ignores the clamp on alpha.
                grad_log_alpha = unclamped * (transmittance * color_dot - behind / (1.0 - alpha))
                term_u, term_v = grad_log_alpha * u, grad_log_alpha * v
                sum_grad, sum_u, sum_v = sum_grad + grad_log_alpha, sum_u + term_u, sum_v + term_v
                sum_uu, sum_uv, sum_vv = sum_uu + term_u * u, sum_uv + term_u * v, sum_vv + term_v * v
                if absgrad:
                    abs_grad += simd.compute_abs(p * term_u) * (0.5 * TWO_LN_2 * width)
                    abs_grad += simd.compute_abs(q * term_u + r * term_v) * (0.5 * TWO_LN_2 * height)
        if not has_gradient:
            continue
        gradients[entry, 0], gradients[entry, 1] = simd.reduce_sum(sum_grad), simd.reduce_sum(sum_u)
        gradients[entry, 2], gradients[entry, 3] = simd.reduce_sum(sum_v), simd.reduce_sum(sum_uu)
        gradients[entry, 4], gradients[entry, 5] = simd.reduce_sum(sum_uv), simd.reduce_sum(sum_vv)
        gradients[entry, 6], gradients[entry, 7] = simd.reduce_sum(grad_r), simd.reduce_sum(grad_g)
        gradients[entry, 8] = simd.reduce_sum(grad_b)
        if channels == 4:
            gradients[entry, DEPTH_SUM] = simd.reduce_sum(grad_depth)
        if absgrad:
            gradients[entry, ABSOLUTE_SUM] = simd.reduce_sum(abs_grad)


@jit_serial
def _allocate_state() -> Array:
    return np.empty((_BLOCK_COUNT, _PLANE_COUNT, VECTOR_WIDTH), np.float32)


@jit_parallel
def blend_forward(
    thread_count: int, records: Array, boxes: Array, starts: Array, entries: Array, offsets: Array,
    background: Array, image: Array, coverage: Array,
) -> None:  # fmt: skip
    """Write `image` [3 or 4,H,W] and, unless `coverage` is empty, each entry's pixel count."""
    for thread in prange(thread_count):
        state = _allocate_state()
        for tile in range(np.int64(thread), len(starts) - 1, thread_count):  # interleaved for load balancing
            _render_tile(state, tile, records, boxes, starts, entries, offsets, background, image, coverage)


@jit_parallel
def blend_backward(
    thread_count: int, records: Array, boxes: Array, starts: Array, entries: Array, offsets: Array,
    image: Array, grad_output: Array, absgrad: bool, gradients: Array,
) -> None:  # fmt: skip
    """Write one row of the zero-initialized `gradients` per entry, with the columns of blending.cu's sums."""
    for thread in prange(thread_count):
        state = _allocate_state()
        for tile in range(np.int64(thread), len(starts) - 1, thread_count):
            _backprop_tile(
                state, tile, records, boxes, starts, entries, offsets, image, grad_output, absgrad, gradients
            )


@jit_serial
def sum_entries(values: Array, entries: Array, rows: Array, sums: Array) -> None:
    """Add each entry's row of `values` to its Gaussian's row of `sums`."""
    for entry in range(len(entries)):
        row = rows[entries[entry]]
        for column in range(values.shape[1]):
            sums[row, column] += values[entry, column]
