"""Sorts the splats by depth once, and builds the splat list of each image tile."""

import math
from typing import NamedTuple

import numpy as np
from numba import prange

from .jit import Array, jit_parallel, jit_serial
from .projection import INVERSE_DEPTH, OPACITY, SPLAT_SIZE, P, Q, R, X, Y, compute_tile_span
from .simd import BLOCK_HEIGHT, BLOCK_WIDTH

TILE_SIZE = 32
TILE_COLUMNS, TILE_ROWS = TILE_SIZE // BLOCK_WIDTH, TILE_SIZE // BLOCK_HEIGHT
MIN_ALPHA = 1 / 255
LOG_MIN_ALPHA = math.log2(MIN_ALPHA)
# Record layout: the splat's columns, then RGB, then log₂(opacity).
RED, GREEN, BLUE, LOG_OPACITY = range(SPLAT_SIZE, SPLAT_SIZE + 4)
RECORD_SIZE = SPLAT_SIZE + 4


class Bins(NamedTuple):
    rows: Array  # [V], row indices of the visible Gaussians, nearest first
    records: Array  # [V, RECORD_SIZE]
    boxes: Array  # [V,4], bounding boxes in blocks: left, right (exclusive), top, bottom (exclusive)
    starts: Array  # [tiles + 1], each tile's offset into `entries`
    entries: Array  # indices into `records`


def bin_splats(splats: Array, colors: Array, radii: Array, width: int, height: int, margin: float) -> Bins:
    """`margin` expands each bounding box by that many pixels, to cover subpixel ray offsets."""
    visible = np.flatnonzero((radii > 0) & (splats[:, OPACITY] >= MIN_ALPHA))
    # Positive floats sort like their bit patterns. The row index in the low 32 bits breaks ties and avoids an argsort.
    depth_bits = ~splats[visible, INVERSE_DEPTH].view(np.uint32)
    keys = depth_bits.astype(np.uint64) << np.uint64(32) | visible.astype(np.uint64)
    keys.sort()
    rows = keys.astype(np.uint32).astype(np.int64)
    records, boxes = np.empty((len(rows), RECORD_SIZE), np.float32), np.empty((len(rows), 4), np.int32)
    _gather_records(splats, colors, radii, rows, width, height, margin, records, boxes)
    return Bins(rows, records, boxes, *_build_tile_lists(boxes, -(-width // TILE_SIZE), -(-height // TILE_SIZE)))


@jit_serial
def _get_block_span(center: float, extent: float, radius: int, size: int, block_size: int) -> tuple:
    first, end = compute_tile_span(center, radius, size)
    low, high = max(first, np.ceil(center - extent)), min(end - 1, np.floor(center + extent))
    if not low <= high:
        return 0, 0
    return int(low) // block_size, int(high) // block_size + 1


@jit_parallel
def _gather_records(
    splats: Array, colors: Array, radii: Array, rows: Array, width: int, height: int, margin: float,
    records: Array, boxes: Array,
) -> None:  # fmt: skip
    for index in prange(len(rows)):
        row = rows[index]
        for column in range(SPLAT_SIZE):
            records[index, column] = splats[row, column]
        for channel in range(3):
            records[index, RED + channel] = colors[row, channel]
        log_opacity = math.log(splats[row, OPACITY]) / math.log(2.0)
        records[index, LOG_OPACITY] = log_opacity
        # Bounding box of the ellipse on which alpha equals MIN_ALPHA.
        p, q, r = np.float64(splats[row, P]), np.float64(splats[row, Q]), np.float64(splats[row, R])
        extent_y = math.sqrt(max(0.0, log_opacity - LOG_MIN_ALPHA)) / r
        extent_x = extent_y * math.sqrt(q * q + r * r) / p
        left, right = _get_block_span(splats[row, X], extent_x + margin, radii[row], width, BLOCK_WIDTH)
        top, bottom = _get_block_span(splats[row, Y], extent_y + margin, radii[row], height, BLOCK_HEIGHT)
        boxes[index, 0], boxes[index, 1], boxes[index, 2], boxes[index, 3] = left, right, top, bottom


@jit_serial
def _build_tile_lists(boxes: Array, column_count: int, row_count: int) -> tuple:
    starts = np.zeros(column_count * row_count + 1, np.int64)
    entries, cursors = np.empty(0, np.int32), starts[1:]
    for is_fill_pass in (False, True):  # the first pass counts entries, the second writes them
        for index in range(len(boxes)):
            left, right, top, bottom = boxes[index, 0], boxes[index, 1], boxes[index, 2], boxes[index, 3]
            for row in range(top // TILE_ROWS, (bottom + TILE_ROWS - 1) // TILE_ROWS):
                for column in range(left // TILE_COLUMNS, (right + TILE_COLUMNS - 1) // TILE_COLUMNS):
                    tile = row * column_count + column
                    if is_fill_pass:
                        entries[cursors[tile]] = index
                    cursors[tile] += 1
        if not is_fill_pass:
            for tile in range(1, len(starts)):
                starts[tile] += starts[tile - 1]
            entries, cursors = np.empty(starts[-1], np.int32), starts.copy()
    return starts, entries
