"""Encodings that the formats share.

Vectors have the layout [components, rows] here, because NumPy is slow on a short last axis.
"""

from __future__ import annotations

import math
from typing import Callable, Dict, Iterator, Mapping, Sequence, Tuple

import numpy as np
import torch
from torch import Tensor

Arrays = Dict[str, np.ndarray]

BLOCK_SIZE = 8192  # rows, so that temporary arrays stay in the CPU cache
_MORTON_BITS = 21  # per axis, in an int64
_MORTON_MASKS = {
    32: 0x001F00000000FFFF,
    16: 0x001F0000FF0000FF,
    8: 0x100F00F00F00F00F,
    4: 0x10C30C30C30C30C3,
    2: 0x1249249249249249,
}
_MAX_SAMPLE_SIZE = 1 << 14


def generate_blocks(row_count: int) -> Iterator[slice]:
    return (slice(start, min(start + BLOCK_SIZE, row_count)) for start in range(0, row_count, BLOCK_SIZE))


def convert_blocks(convert_block: Callable[[slice], Arrays], row_count: int) -> Arrays:
    """Concatenate the results of `convert_block`, each with one entry per row along its first axis."""
    outputs: Arrays = {}
    for block in generate_blocks(row_count):
        for name, array in convert_block(block).items():
            if name not in outputs:
                outputs[name] = np.empty((row_count, *array.shape[1:]), array.dtype)
            outputs[name][block] = array
    return outputs


def decode_blocks(decode_block: Callable[[slice], Arrays], row_count: int) -> Dict[str, Tensor]:
    return {name: torch.from_numpy(array) for name, array in convert_blocks(decode_block, row_count).items()}


def convert_to_arrays(values: Mapping[str, Tensor]) -> Arrays:
    return {name: tensor.detach().cpu().numpy() for name, tensor in values.items()}


def sample_rows(rows: Tensor) -> Tensor:
    """Return enough rows to estimate a median."""
    return rows[:: len(rows) // _MAX_SAMPLE_SIZE + 1]


def transpose_rows(rows: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(rows.reshape(len(rows), -1).T)


def compute_morton_order(positions: Tensor) -> np.ndarray:
    """Return the permutation that makes consecutive rows spatial neighbors."""
    sample, array = sample_rows(positions), positions.numpy()
    center = sample.median(0).values
    radius = max(float((sample - center).abs().amax(1).median()), 1e-30)

    def compress_range(vectors: np.ndarray) -> np.ndarray:
        """asinh keeps distant outliers from collapsing the other rows into one cell."""
        return np.arcsinh(((vectors - center.numpy()[:, None]) / radius).clip(-1e30, 1e30).astype(np.float32))

    low, high = np.hsplit(compress_range(np.array([[axis.min(), axis.max()] for axis in array.T])), 2)
    scale = (2**_MORTON_BITS - 1) / max(float((high - low).max()), 1e-30)

    def compute_codes(block: slice) -> Arrays:
        cells = ((compress_range(transpose_rows(array[block])) - low) * scale).astype(np.int64)
        for shift, mask in _MORTON_MASKS.items():
            cells = (cells | cells << shift) & mask
        return {"codes": cells[0] | cells[1] << 1 | cells[2] << 2}

    return convert_blocks(compute_codes, len(array))["codes"].argsort(kind="stable")


def round_to_bytes(levels: np.ndarray) -> np.ndarray:
    return np.rint(levels).clip(0, 255).astype(np.uint8)


def pack_bits(fields: np.ndarray, widths: Sequence[int]) -> np.ndarray:
    """Round [len(widths),N] `fields` and join them into [N] 32-bit words, most significant first."""
    shifts = (32 - np.cumsum(widths)).astype(np.uint32)[:, None]
    return np.bitwise_or.reduce(np.rint(fields).astype(np.uint32) << shifts).astype("<u4")


def unpack_bits(words: np.ndarray, widths: Sequence[int]) -> np.ndarray:
    """The inverse of `pack_bits`, in float32."""
    shifts, masks = np.array([32 - np.cumsum(widths), 2 ** np.array(widths) - 1], np.int32)[:, :, None]
    return (words.astype(np.int32) >> shifts & masks).astype(np.float32)


def encode_smallest_three(quaternions: np.ndarray) -> Tuple[np.ndarray, np.ndarray]:
    """Return the index [N] of the largest component, and the other components [3,N] scaled to [-1, 1]."""
    largest = np.abs(quaternions).argmax(0)
    signs = np.sign(quaternions[largest, np.arange(len(largest))])
    scaled = quaternions * (signs * math.sqrt(2) / np.linalg.norm(quaternions, axis=0).clip(min=1e-12))
    return largest, np.where(np.arange(3)[:, None] < largest, scaled[:3], scaled[1:]).clip(-1, 1)


def decode_smallest_three(largest: np.ndarray, others: np.ndarray) -> np.ndarray:
    others, indices = others / math.sqrt(2), np.arange(4, dtype=largest.dtype)[:, None]
    quaternions = (indices == largest) * np.sqrt(np.maximum(1 - np.square(others).sum(0), 0))
    quaternions[:3] += (indices[:3] < largest) * others
    quaternions[1:] += (indices[1:] > largest) * others
    return quaternions
