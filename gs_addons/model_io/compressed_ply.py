"""Reads and writes PlayCanvas's compressed PLY, which quantizes each chunk of 256 Gaussians to its own ranges."""

from __future__ import annotations

from typing import BinaryIO, Dict, List

import numpy as np
from plyfile import PlyData, PlyElement
from scipy.special import expit, logit
from torch import Tensor

from ..common.errors import require
from ..ops.geometry import SH_DC
from .packing import (
    Arrays,
    compute_morton_order,
    convert_blocks,
    convert_to_arrays,
    decode_blocks,
    decode_smallest_three,
    encode_smallest_three,
    pack_bits,
    transpose_rows,
    unpack_bits,
)
from .ply import REST_SIZES, create_column_reader, list_sh_fields, read_columns
from .ply_streams import write_elements
from .stored_model import StoredModel

_CHUNK_SIZE = 256  # divides BLOCK_SIZE
_MAX_LOG_SCALE = 20
_WIDTHS = {"position": (11, 10, 11), "rotation": (2, 10, 10, 10), "scale": (11, 10, 11), "color": (8, 8, 8, 8)}
_MAX_LEVELS = {name: 2 ** np.array(widths[:3], np.float32)[:, None] - 1 for name, widths in _WIDTHS.items()}
_LOGITS = logit(np.arange(256, dtype=np.float32) / 255)
_RANGE_NAMES = {"position": "xyz", "scale": ("scale_x", "scale_y", "scale_z"), "color": "rgb"}


def _list_range_fields(name: str) -> List[str]:
    return [f"{bound}_{axis}" for bound in ("min", "max") for axis in _RANGE_NAMES[name]]


def decode_compressed_ply(ply: PlyData) -> Dict[str, Tensor]:
    chunks, vertices = ply["chunk"].data, np.asarray(ply["vertex"].data)
    count = len(vertices)
    require(len(chunks) * _CHUNK_SIZE >= count, f"{len(chunks)} chunks are too few for {count:,} Gaussians")
    names = [name for name in _RANGE_NAMES if name != "color" or "min_r" in chunks.dtype.names]
    ranges = {name: read_columns(chunks, _list_range_fields(name)).numpy().T for name in names}
    sh = ply["sh"].data if "sh" in ply else np.zeros(count, [])
    size = len(sh.dtype.names or ())
    require(size in REST_SIZES and len(sh) == count, f"its sh element is {len(sh)}×{size}")
    read_sh_bytes = create_column_reader(sh, list_sh_fields(size))

    def decode_block(block: slice) -> Arrays:
        fields = {name: unpack_bits(vertices[f"packed_{name}"][block], widths) for name, widths in _WIDTHS.items()}
        vectors = {name: fields[name][:3] / _MAX_LEVELS[name] for name in _RANGE_NAMES}
        vectors["position"], row_count = vectors["position"].astype(np.float64), block.stop - block.start
        for name, bounds in ranges.items():
            bounds = bounds[:, block.start // _CHUNK_SIZE : (block.stop - 1) // _CHUNK_SIZE + 1]
            bounds = bounds.repeat(_CHUNK_SIZE, 1)[:, :row_count]
            vectors[name] = bounds[:3] + vectors[name] * (bounds[3:] - bounds[:3])
        sh_rest = read_sh_bytes(block).astype(np.float32)
        sh_rest -= 127.5
        sh_rest *= 1 / 32
        return {
            "xyz": vectors["position"].T,
            "f_dc": ((vectors["color"] - 0.5) / SH_DC).T[:, None],
            "f_rest": sh_rest.reshape(row_count, -1, 3),
            "opacity": _LOGITS.take(fields["color"][3].astype(np.intp))[:, None],
            "scaling": vectors["scale"].T,
            "rotation": decode_smallest_three(fields["rotation"][0], fields["rotation"][1:] / 511.5 - 1).T,
        }

    return decode_blocks(decode_block, count)


def write_compressed_ply(file: BinaryIO, model: StoredModel) -> None:
    arrays, order = convert_to_arrays(model.values), compute_morton_order(model.values["xyz"])
    count, chunk_blocks = len(order), []
    order = np.pad(order, (0, -count % _CHUNK_SIZE), "edge")

    def encode_block(block: slice) -> Arrays:
        rows = {name: array.take(order[block], 0).astype(np.float32, copy=False) for name, array in arrays.items()}
        vectors = {
            "position": transpose_rows(rows["xyz"]),
            "scale": transpose_rows(rows["scaling"]).clip(-_MAX_LOG_SCALE, _MAX_LOG_SCALE),
            "color": transpose_rows(rows["f_dc"]) * SH_DC + 0.5,
        }
        fields, bounds = {}, []
        for name, components in vectors.items():
            chunks = components.reshape(3, -1, _CHUNK_SIZE)
            low, high = chunks.min(2, keepdims=True), chunks.max(2, keepdims=True)
            fields[name] = ((chunks - low) / np.maximum(high - low, 1e-30)).reshape(3, -1) * _MAX_LEVELS[name]
            bounds += [*low, *high]
        chunk_blocks.append(np.hstack(bounds))
        largest, others = encode_smallest_three(transpose_rows(rows["rotation"]))
        fields["rotation"] = np.vstack([largest, 511.5 * (others + 1)])
        fields["color"] = np.vstack([fields["color"], 255 * expit(rows["opacity"].T)])
        sh_bytes = (32 * rows["f_rest"] + 128).clip(0, 255).astype(np.uint8)
        return {
            "vertex": np.column_stack([pack_bits(fields[name], widths) for name, widths in _WIDTHS.items()]),
            "sh": sh_bytes.transpose(0, 2, 1).reshape(len(sh_bytes), -1),
        }

    tables = {name: table[:count] for name, table in convert_blocks(encode_block, len(order)).items()}
    tables["chunk"] = np.concatenate(chunk_blocks)
    field_names = {
        "chunk": [field for name in _RANGE_NAMES for field in _list_range_fields(name)],
        "vertex": [f"packed_{name}" for name in _WIDTHS],
        "sh": [f"f_rest_{index}" for index in range(tables["sh"].shape[1])],
    }
    elements = [
        PlyElement.describe(tables[name].view([(field, tables[name].dtype) for field in fields])[:, 0], name)
        for name, fields in field_names.items()
        if fields
    ]
    write_elements(file, elements, model.comments)
