"""Reads Niantic's SPZ 1 to 4, and writes SPZ 3."""

from __future__ import annotations

import gzip
import math
import struct
import zlib
from pathlib import Path
from typing import Any, BinaryIO, Iterator, List, Sequence

import numpy as np
import torch
from scipy.special import expit, logit

from ..common.errors import require
from ..common.log import logger
from .packing import (
    Arrays,
    convert_blocks,
    convert_to_arrays,
    decode_blocks,
    decode_smallest_three,
    encode_smallest_three,
    pack_bits,
    round_to_bytes,
    transpose_rows,
    unpack_bits,
)
from .ply import format_origin_comments
from .stored_model import StoredModel, validate_declared_count

_HEADER = struct.Struct("<4sIIBBBB")  # magic, version, count, SH degree, fractional bits, flags, stream count
_V4_HEADER_SIZE = 32
_ANTIALIASED_FLAG, _EXTENSIONS_FLAG = 1, 2
_COORDINATE_SYSTEM_TYPE, _ORIGIN_TYPE = 0xADBE0003, 0x47410001  # the latter is specific to gs_addons
# Orbit limits, coordinate system, environment map and georeference. Other types can hold per-Gaussian data.
_PRESERVED_TYPES = 0xADBE0002, _COORDINATE_SYSTEM_TYPE, 0xADBE0005, 0x4E530001
_MAX_EXTENSION_BYTES = 1 << 28
_MAGNITUDE_BITS, _MAX_FRACTIONAL_BITS = 23, 20  # of fixed-point positions
_STEPS_PER_DEVIATION, _SAMPLE_SIZE = 16, 10_000  # the position precision that a median Gaussian needs
_MIN_RADIUS_RATIO = 10  # of an outlier's new distance to the size of the scene, which bounds its parallax
_COLOR_SCALE = 0.15
_ROTATION_WIDTHS = 2, 1, 9, 1, 9, 1, 9  # the index of the largest component, then three signs and magnitudes
# The directions of x, y and z: right or left, up or down, forward or back. PLY uses RDF.
_COORDINATE_SYSTEMS = "", "LDB", "RDB", "LUB", "RUB", "LDF", "RDF", "LUF", "RUF"
_DEFAULT_AXES, _PLY_AXES = "RUB", "RDF"


def _flip_axes(arrays: Arrays, axes: str) -> Arrays:
    """Convert between `axes` and PLY's axes, in either direction."""
    x, y, z = (1 if actual == expected else -1 for actual, expected in zip(axes, _PLY_AXES))
    sh_signs = [
        [(y * x ** (-order - 1) if order < 0 else x**order) * z ** (degree - abs(order))] * 3
        for degree in range(1, 5)
        for order in range(-degree, degree + 1)
    ]
    signs = {
        "xyz": np.array([x, y, z], np.float32),
        "rotation": np.array([1, y * z, x * z, x * y], np.float32),
        "f_rest": np.array(sh_signs, np.float32)[: arrays["f_rest"].shape[1]],
    }
    return {name: array * signs[name] if name in signs else array for name, array in arrays.items()}


def list_axis_interpretations(model: StoredModel) -> Iterator[StoredModel]:
    """An SPZ file that declares no axes is in RUB by specification, but splat-transform writes RDF."""
    yield model
    if model.spz_axes and not _find_extension(model.spz_extensions, _COORDINATE_SYSTEM_TYPE).strip(b"\0"):
        arrays = _flip_axes(convert_to_arrays(model.values), model.spz_axes)
        yield model._replace(values={name: torch.from_numpy(a) for name, a in arrays.items()}, spz_axes=_PLY_AXES)


def _read_exactly(stream: Any, size: int) -> bytes:
    contents = stream.read(size)
    require(len(contents) == size, f"it is truncated: expected {size:,} more bytes, found {len(contents):,}")
    return contents


def _split_extensions(contents: bytes) -> List[bytes]:
    records, start = [], 0
    while start < len(contents):
        end = start + 8 + struct.unpack_from("<I", contents, start + 4)[0]
        require(end <= len(contents), f"an extension is truncated, or over the limit of {_MAX_EXTENSION_BYTES:,} bytes")
        records.append(contents[start:end])
        require(len(records) <= 1024, "it is over the limit of 1,024 extensions")
        start = end
    return records


def _find_extension(records: Sequence[bytes], extension_type: int) -> bytes:
    return next((record[8:] for record in records if record[:4] == struct.pack("<I", extension_type)), b"")


def read_spz(path: Path) -> StoredModel:
    with open(path, "rb") as file:
        stream: Any = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        magic, version, count, degree, bits, flags, stream_count = _HEADER.unpack(_read_exactly(stream, _HEADER.size))
        require(magic == b"NGSP", "it has no SPZ header")
        require(1 <= version <= 4 and degree <= 4, f"SPZ version {version} with SH degree {degree} is not supported")
        validate_declared_count(count, path.stat().st_size)
        row_sizes = 6 if version == 1 else 9, 1, 3, 3, 3 if version < 3 else 4, 3 * ((degree + 1) ** 2 - 1)
        if version < 4:
            sections = [_read_exactly(stream, count * size) for size in row_sizes]
            extensions = stream.read(_MAX_EXTENSION_BYTES)
        else:
            import zstandard

            (table_offset,) = struct.unpack("<I12x", _read_exactly(stream, _V4_HEADER_SIZE - _HEADER.size))
            require(_V4_HEADER_SIZE <= table_offset <= path.stat().st_size, "its stream table is outside the file")
            extensions = stream.read(table_offset - _V4_HEADER_SIZE)
            stream.read(16 * stream_count)  # the sizes follow from the header
            frames = zstandard.ZstdDecompressor().stream_reader(stream, read_across_frames=True)
            sections = [_read_exactly(frames, count * size) for size in row_sizes]
    records = _split_extensions(extensions) if flags & _EXTENSIONS_FLAG else []
    system = int.from_bytes(_find_extension(records, _COORDINATE_SYSTEM_TYPE), "little")
    message = f"its coordinate system extension has the value {system}, which permutes the axes; expected 0 to 8"
    require(system < len(_COORDINATE_SYSTEMS), message)
    axes, origin = _COORDINATE_SYSTEMS[system] or _DEFAULT_AXES, _find_extension(records, _ORIGIN_TYPE)
    types = [int.from_bytes(record[:4], "little") for record in records]
    arrays = [np.frombuffer(section, np.uint8).reshape(count, size) for section, size in zip(sections, row_sizes)]
    return StoredModel(
        decode_blocks(
            lambda block: _flip_axes(_decode_sections([a[block] for a in arrays], version, bits), axes), count
        ),
        format_origin_comments(struct.unpack("<3d", origin) if origin else ()),
        bool(flags & _ANTIALIASED_FLAG),
        [f"the SPZ extension {code:#x}" for code in types if code not in (*_PRESERVED_TYPES, _ORIGIN_TYPE)],
        spz_axes=axes,
        spz_extensions=[record for record, code in zip(records, types) if code in _PRESERVED_TYPES],
    )


def _decode_sections(arrays: Sequence[np.ndarray], version: int, fractional_bits: int) -> Arrays:
    positions, rotations = arrays[0], arrays[4]
    alphas, colors, scales, sh_rest = (arrays[index].astype(np.float32) for index in (1, 2, 3, 5))
    if version == 1:
        xyz = positions.view("<f2").astype(np.float64)
    else:  # 24-bit integers
        low, middle, high = positions.reshape(-1, 3).T
        xyz = (high.view(np.int8).astype(np.int32) << 16 | middle.astype(np.int32) << 8 | low) / 2.0**fractional_bits
    if version < 3:
        vectors = transpose_rows(rotations).astype(np.float32) / 127.5 - 1
        xyzw = np.vstack([vectors, np.sqrt(np.maximum(1 - np.square(vectors).sum(0), 0))])
    else:
        fields = unpack_bits(rotations.view("<u4")[:, 0], _ROTATION_WIDTHS)
        xyzw = decode_smallest_three(fields[0], (1 - 2 * fields[1::2]) * fields[2::2] / 511)
    sh_rest -= 128
    sh_rest *= 1 / 128
    return {
        "xyz": xyz.reshape(-1, 3),
        "f_dc": (colors[:, None] / 255 - 0.5) / _COLOR_SCALE,
        "f_rest": sh_rest.reshape(len(sh_rest), -1, 3),
        "opacity": logit(alphas / 255),
        "scaling": scales / 16 - 10,
        "rotation": xyzw[[3, 0, 1, 2]].T,
    }


def _encode_sections(arrays: Arrays, fractional_bits: int) -> Arrays:
    positions = np.minimum(np.rint(arrays["xyz"] * 2**fractional_bits), 2**_MAGNITUDE_BITS - 1).astype("<i4", order="C")
    largest, others = encode_smallest_three(arrays["rotation"].T[[1, 2, 3, 0]])
    return {
        "positions": positions.view(np.uint8)[:, np.arange(12) % 4 < 3],
        "alphas": round_to_bytes(255 * expit(arrays["opacity"])),
        "colors": round_to_bytes(255 * (_COLOR_SCALE * arrays["f_dc"] + 0.5)),
        "scales": round_to_bytes(16 * (arrays["scaling"] + 10)),
        "rotations": pack_bits(np.vstack([largest, 512 * (others < 0) + 511 * np.abs(others)]), (2, 10, 10, 10)),
        "sh_rest": round_to_bytes(128 * (arrays["f_rest"] + 1)),
    }


def _pull_in_outliers(arrays: Arrays) -> Arrays:
    """The largest coordinate sets the step of all positions. Scaling a Gaussian about a viewer preserves its image."""
    sample = slice(None, None, len(arrays["xyz"]) // _SAMPLE_SIZE + 1)
    step = math.exp(min(20.0, np.median(arrays["scaling"][sample].max(1)))) / _STEPS_PER_DEVIATION
    center, limit = np.median(arrays["xyz"][sample], 0), 0.99 * 2.0 ** (_MAGNITUDE_BITS + math.frexp(step)[1] - 1)
    radius = max(limit - np.abs(center).max(), 0)
    if radius < _MIN_RADIUS_RATIO * np.quantile(np.abs(arrays["xyz"][sample] - center).max(1), 0.9):
        return arrays
    rows = np.flatnonzero(((arrays["xyz"] > limit) | (arrays["xyz"] < -limit)).any(1))
    if not len(rows):
        return arrays
    logger.warning("moved and shrank %d distant Gaussians, to keep SPZ's position precision for the others", len(rows))
    positions, log_scales = arrays["xyz"].copy(), arrays["scaling"].copy()
    factors = radius / np.abs(positions[rows] - center).max(1, keepdims=True)
    positions[rows], log_scales[rows] = (
        center + factors * (positions[rows] - center),
        log_scales[rows] + np.log(factors),
    )
    return {**arrays, "xyz": positions, "scaling": log_scales}


def write_spz(file: BinaryIO, model: StoredModel) -> None:
    arrays, axes = _pull_in_outliers(convert_to_arrays(model.values)), model.spz_axes or _DEFAULT_AXES
    count, max_coordinate = len(arrays["xyz"]), float(max(arrays["xyz"].max(), -arrays["xyz"].min()))
    bits = min(_MAX_FRACTIONAL_BITS, _MAGNITUDE_BITS - math.frexp(max_coordinate)[1])
    require(bits > 0, f"SPZ cannot store a coordinate of {max_coordinate:g}; write a .ply")

    def encode_block(block: slice) -> Arrays:
        return _encode_sections(_flip_axes({name: array[block] for name, array in arrays.items()}, axes), bits)

    extensions = b"".join(model.spz_extensions)
    if model.origin.any():
        extensions += struct.pack("<II3d", _ORIGIN_TYPE, 24, *model.origin.tolist())
    flags = _ANTIALIASED_FLAG * model.is_antialiased | _EXTENSIONS_FLAG * bool(extensions)
    header = _HEADER.pack(b"NGSP", 3, count, math.isqrt(arrays["f_rest"].shape[1] + 1) - 1, bits, flags, 0)
    # A gzip stream without a timestamp. The sections have few repeated strings, so searching for them gains little.
    compressor = zlib.compressobj(wbits=16 + zlib.MAX_WBITS, memLevel=9, strategy=zlib.Z_RLE)
    sections: List[Any] = [header, *convert_blocks(encode_block, count).values(), extensions]
    for section in sections:
        file.write(compressor.compress(section))
    file.write(compressor.flush())
