"""Reads and writes the 3DGS PLY layout."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Callable, Dict, Iterator, List, Mapping, Sequence, Tuple

import numpy as np
import torch
from numpy.lib import recfunctions
from plyfile import PlyData, PlyElement, PlyParseError
from torch import Tensor

from ..common.errors import AddonsError, require
from ..common.files import open_atomic
from .packing import Arrays, convert_to_arrays, decode_blocks, generate_blocks, sample_rows
from .ply_streams import HeaderEscapingReader, unescape_text, write_elements

REST_SIZES = [3 * ((degree + 1) ** 2 - 1) for degree in range(5)]
OFFSET_COMMENT = re.compile(r"offset([xyz])\s+([-+]?[\d.]+(?:e[-+]?\d+)?)\s*", re.IGNORECASE)
_LINEAR_OPACITY = "opacity_linear"  # splat-transform writes it in place of the logit, and it can exceed 1
_MAX_FLOAT32_ERROR = 0.01  # as a fraction of the median Gaussian scale


def _get_field_names(rest_size: int) -> Dict[str, List[str]]:
    def list_names(prefix: str, count: int) -> List[str]:
        return [f"{prefix}_{index}" for index in range(count)]

    return {
        "xyz": ["x", "y", "z"],
        "normals": ["nx", "ny", "nz"],
        "f_dc": list_names("f_dc", 3),
        "f_rest": list_names("f_rest", rest_size),
        "opacity": ["opacity"],
        "scaling": list_names("scale", 3),
        "rotation": list_names("rot", 4),
    }


def list_sh_fields(rest_size: int) -> List[str]:
    """Return the names in the order of a flattened `f_rest` row. The file numbers them in channel-major order."""
    return [f"f_rest_{index}" for index in np.arange(rest_size).reshape(3, -1).T.flat]


def _flatten_to_fields(values: Mapping[str, Tensor]) -> Arrays:
    """Return a view of each field's column, in the standard order."""
    arrays = convert_to_arrays(values)
    arrays["normals"] = np.broadcast_to(np.float32(0), arrays["xyz"].shape)
    columns = {
        name: list(a.T) if a.ndim == 2 else [c for channel in a.T for c in channel] for name, a in arrays.items()
    }
    fields = _get_field_names(len(columns["f_rest"]))
    return {field: column for name in fields for field, column in zip(fields[name], columns[name])}


def write_ply(path: Path, values: Mapping[str, Tensor], comments: Sequence[str] = ()) -> None:
    columns = _flatten_to_fields(values)
    vertices = np.broadcast_to(np.zeros((), [(field, "<f4") for field in columns]), len(values["xyz"]))
    with open_atomic(path) as file:
        write_elements(file, [PlyElement.describe(vertices, "vertex")], comments, (), _fill_blocks(vertices, columns))


def _fill_blocks(vertices: np.ndarray, columns: Arrays) -> Iterator[np.ndarray]:
    """Yield `columns` as records of the dtype of `vertices`, whose values are not used."""
    for block in generate_blocks(len(vertices)):
        records = np.empty(block.stop - block.start, vertices.dtype)
        for field, column in columns.items():
            records[field] = column[block]
        yield records


def exceeds_float32_precision(values: Mapping[str, Tensor]) -> bool:
    """Far from the origin, float32 rounding of the positions would exceed the fine-tuning updates."""
    positions, scales = sample_rows(values["xyz"]), sample_rows(values["scaling"])
    rounding_error = (positions - positions.float()).abs().amax(1).median()
    return bool(rounding_error > _MAX_FLOAT32_ERROR * scales.amax(1).median().exp())


def write_ply_rows(
    source: PlyData, rows: Tensor, values: Mapping[str, Tensor], path: Path, comments: Sequence[str]
) -> None:
    """Write `rows` of `source` with new `values`, preserving its other fields and elements."""
    source_vertices, columns = source["vertex"], _flatten_to_fields(values)
    columns = {field: column for field, column in columns.items() if field not in ("nx", "ny", "nz")}
    source_dtype = source_vertices.data.dtype
    dtypes = {field: source_dtype[field] for field in source_dtype.names if field in columns or "f_rest_" not in field}
    if _LINEAR_OPACITY in dtypes:
        dtypes["opacity"] = dtypes.pop(_LINEAR_OPACITY)
    if exceeds_float32_precision(values):
        dtypes.update(dict.fromkeys("xyz", np.dtype("f8")))
    vertices = np.broadcast_to(np.zeros((), list(dtypes.items())), len(rows))

    def generate_records() -> Iterator[np.ndarray]:
        source_columns = {field: np.asarray(source_vertices[field]) for field in dtypes if field not in columns}
        for block, records in zip(generate_blocks(len(rows)), _fill_blocks(vertices, columns)):
            for field, column in source_columns.items():
                records[field] = column[rows.numpy()[block]]
            yield records

    list_properties = [p for p in source_vertices.properties if hasattr(p, "len_dtype")]
    length_dtypes = {p.name: p.len_dtype for p in list_properties}
    value_dtypes = {p.name: p.val_dtype for p in list_properties}
    new_vertices = PlyElement.describe(vertices, "vertex", length_dtypes, value_dtypes, source_vertices.comments)
    elements = [new_vertices if element is source_vertices else element for element in source.elements]
    with open_atomic(path) as file:
        write_elements(file, elements, comments, source.obj_info, generate_records())


def find_extra_fields(ply: PlyData) -> List[str]:
    known = {_LINEAR_OPACITY, *(field for names in _get_field_names(REST_SIZES[-1]).values() for field in names)}
    extra_elements = [element.name for element in ply.elements if element.name != "vertex"]
    return [*(field for field in ply["vertex"].data.dtype.names if field not in known), *extra_elements]


def format_origin_comments(origin: Sequence[float]) -> List[str]:
    """Record the local origin. Positions are stored relative to it because viewers use float32."""
    return [f"offset{axis} {value!r}" for axis, value in zip("xyz", origin)] if any(origin) else []


def read_comments(ply: PlyData) -> List[str]:
    return list(map(unescape_text, ply.comments))


def parse_origin(comments: Sequence[str]) -> Tensor:
    offsets = {match[1].lower(): float(match[2]) for match in map(OFFSET_COMMENT.fullmatch, comments) if match}
    return torch.tensor([offsets.get(axis, 0.0) for axis in "xyz"], dtype=torch.float64)


def open_ply(path: Path, description: str) -> PlyData:
    try:
        with HeaderEscapingReader(path) as file:
            file.load_header()
            ply = PlyData.read(file)
        require("vertex" in ply, "no vertex element")
    except (OSError, ValueError, MemoryError, PlyParseError) as error:
        raise AddonsError(f"cannot read the {description} {path} ({error}); expected a PLY with vertices") from error
    return ply


def create_column_reader(vertices: np.ndarray, names: List[str]) -> Callable[[slice], np.ndarray]:
    """Return a function from a block of rows to its [rows, len(names)] values."""
    if not names:
        return lambda block: np.zeros((block.stop - block.start, 0), np.float32)
    stored_names = [name for name in vertices.dtype.names or () if name in names]
    records, indices = np.asarray(vertices)[stored_names], np.array([stored_names.index(name) for name in names])
    # This is a view in the usual case, but NumPy cannot view records that have list properties.
    table = recfunctions.structured_to_unstructured(
        recfunctions.repack_fields(records) if vertices.dtype.hasobject else records
    )
    return lambda block: table[block] if stored_names == names else table[block].take(indices, 1)


def read_columns(vertices: np.ndarray, names: List[str], dtype: type = np.float32) -> Tensor:
    return torch.from_numpy(create_column_reader(vertices, names)(slice(0, len(vertices))).astype(dtype))


def read_points(path: Path) -> Tuple[Tensor, Tensor]:
    """Return a point cloud's float64 positions and its colors in [0, 1]."""
    ply = open_ply(path, "point cloud")
    vertices, channels = ply["vertex"].data, ["red", "green", "blue"]
    field_names = set(vertices.dtype.names or ())
    require({"x", "y", "z"} <= field_names, f"{path} lacks the fields x, y and z")
    points = read_columns(vertices, ["x", "y", "z"], np.float64) + parse_origin(ply.comments)
    if not set(channels) <= field_names:
        return points, torch.full(points.shape, 0.5)
    dtype = vertices.dtype["red"]
    max_value = 1 if dtype.kind == "f" else 65535 if dtype.itemsize == 2 else 255
    return points, read_columns(vertices, channels) / max_value


def read_ply(path: Path) -> Dict[str, Tensor]:
    return read_parameters(open_ply(path, "model"), path)


def read_parameters(ply: PlyData, path: Path, xyz_dtype: type = np.float32) -> Dict[str, Tensor]:
    """Accepts SH degrees 0 to 4 and any field order."""
    vertices = ply["vertex"].data
    field_names = vertices.dtype.names or ()
    rest_size = sum(name.startswith("f_rest_") for name in field_names)
    require(rest_size in REST_SIZES, f"{path} has {rest_size} f_rest fields; SH degrees 0 to 4 have {REST_SIZES}")
    fields = _get_field_names(rest_size)
    del fields["normals"]
    fields["opacity"] = [_LINEAR_OPACITY if _LINEAR_OPACITY in field_names else "opacity"]
    missing = [field for names in fields.values() for field in names if field not in field_names]
    require(not missing, f"{path} lacks the fields {', '.join(missing)}; expected a 3DGS model")
    require("filter_3D" not in field_names, f"{path} is a Mip-Splatting model; convert it with its create_fused_ply.py")
    require(len(vertices), f"{path} has no Gaussians")
    fields["f_rest"] = list_sh_fields(rest_size)
    readers = {name: create_column_reader(vertices, names) for name, names in fields.items()}

    def decode_block(block: slice) -> Arrays:
        rows: Arrays = {
            name: read(block).astype(xyz_dtype if name == "xyz" else np.float32, copy=False)
            for name, read in readers.items()
        }
        return {**rows, **{name: rows[name].reshape(len(rows[name]), -1, 3) for name in ("f_dc", "f_rest")}}

    values = decode_blocks(decode_block, len(vertices))
    if _LINEAR_OPACITY in field_names:
        values["opacity"].clamp_(0, 1).logit_()
    return values
