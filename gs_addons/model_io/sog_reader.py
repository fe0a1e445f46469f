"""Reads PlayCanvas SOG 1 to 3, as an archive or as meta.json with its textures beside it."""

from __future__ import annotations

import contextlib
import io
import json
import math
import re
import zipfile
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, Callable, Dict
from unittest import mock

import numpy as np
from PIL import Image
from scipy.special import logit
from torch import Tensor

from ..common.errors import require
from .packing import Arrays, decode_blocks, decode_smallest_three, transpose_rows
from .sog import FIRST_QUATERNION_TAG, PALETTE_WIDTH
from .stored_model import StoredModel, validate_declared_count

SOG_METADATA_FILENAME = "meta.json"
_V3_OPAQUE_BYTE = 204
_MAX_PALETTE_SIZE = 1 << 20
_MAX_PADDING_PIXELS = 1 << 22
_MAX_METADATA_BYTES = 1 << 26
_TextureReader = Callable[[str, int], np.ndarray]  # from a name and a minimum pixel count to [H,W,4] bytes


def read_sog(path: Path) -> StoredModel:
    with contextlib.ExitStack() as stack:
        if path.name == SOG_METADATA_FILENAME:
            entries = {entry.name: (entry.lstat().st_size, entry.read_bytes) for entry in path.parent.iterdir()}
        else:
            archive = stack.enter_context(zipfile.ZipFile(path))
            entries = {
                PurePosixPath(e.filename).name: (e.file_size, partial(archive.read, e)) for e in archive.infolist()
            }
        stack.enter_context(mock.patch.object(Image, "MAX_IMAGE_PIXELS", None))  # it is below MAX_GAUSSIANS

        def read_entry(name: str, max_size: int) -> bytes:
            require(name in entries, f"it lacks {name}")
            size, read_bytes = entries[name]
            require(size <= max_size, f"{name} is over the limit of {max_size:,} bytes")
            return read_bytes()

        def read_texture(name: str, min_pixels: int) -> np.ndarray:
            max_pixels = 2 * min_pixels + _MAX_PADDING_PIXELS
            image = Image.open(io.BytesIO(read_entry(PurePosixPath(name).name, 5 * max_pixels)))
            limits = f"the limits are {min_pixels:,} to {max_pixels:,} pixels"
            require(
                min_pixels <= image.width * image.height <= max_pixels, f"{name} has the size {image.size}; {limits}"
            )
            pixels = image.tobytes("raw", "RGBX") if image.mode == "RGB" else image.convert("RGBA").tobytes()
            return np.frombuffer(pixels, np.uint8).reshape(image.height, image.width, 4)

        meta = json.loads(read_entry(SOG_METADATA_FILENAME, _MAX_METADATA_BYTES))
        version = meta.get("version", 1)
        require(version in (1, 2, 3), f"SOG version {version} is not supported; expected 1 to 3")
        count = meta["means"]["shape"][0] if version == 1 else meta["count"]
        validate_declared_count(count, get_model_size(path))
        values = _decode_textures(meta, count, read_texture)
    extra_fields = [field["name"] for texture in meta.get("blind", ()) for field in texture["fields"]]
    extra_fields += ["extras"] * ("extras" in meta)
    extra_fields += ["opacity above 1"] * (meta.get("opacity", {}).get("max", 1) > 1)
    comments = [line for comment in meta.get("comments", ()) for line in str(comment).splitlines()]
    tag = meta.get("model", "antialiased" if meta.get("antialias") else None)
    is_antialiased = tag == "antialiased"
    return StoredModel(values, comments, is_antialiased, extra_fields, sog_model=None if is_antialiased else tag)


def get_model_size(path: Path) -> int:
    """In bytes, with the textures of an unbundled SOG model."""
    names = re.findall(r'"([^"/]+\.\w+)"', path.read_text("utf-8")) if path.name == SOG_METADATA_FILENAME else []
    return sum(file.stat().st_size for file in {path, *map(path.with_name, names)} if file.is_file())


def _dequantize_bytes(attribute: Dict[str, Any], pixels: np.ndarray) -> np.ndarray:
    """`pixels` is [N,C]. Version 1 has a range for each channel, and later versions have a codebook."""
    if "codebook" in attribute:
        return np.array([level or 0 for level in attribute["codebook"]], np.float32).take(pixels)
    low, high = (np.array(attribute[key], np.float32, ndmin=1)[: pixels.shape[1]] for key in ("mins", "maxs"))
    return low + (high - low) / 255 * pixels


def _read_palette(attribute: Dict[str, Any], read_texture: _TextureReader) -> np.ndarray:
    """Return [entries + 1, coefficients, 3]. The last entry is zero, for labels outside the palette."""
    if "codebook" in attribute:
        size, degree = attribute["count"], attribute["bands"]
        message = f"its SH palette has {size:,} entries of degree {degree}, over the limits"
        require(size <= _MAX_PALETTE_SIZE and degree <= 4, f"{message} of {_MAX_PALETTE_SIZE:,} and 4")
        sh_count = (degree + 1) ** 2 - 1
        texture = read_texture(attribute["files"][0], size * sh_count)
    else:  # version 1 implies both by the image size
        texture = read_texture(attribute["files"][0], 0)
        size, sh_count = PALETTE_WIDTH * len(texture), texture.shape[1] / PALETTE_WIDTH
        require(sh_count in (3, 8, 15), f"its SH palette is {texture.shape[1]} pixels wide; expected 192, 512 or 960")
        sh_count = int(sh_count)
    palette = _dequantize_bytes(attribute, texture.reshape(-1, 4)[: size * sh_count, :3])
    return np.pad(palette, ((0, sh_count), (0, 0))).reshape(size + 1, sh_count, 3)


def _decode_rotations(pixels: np.ndarray, version: int) -> np.ndarray:
    channels = transpose_rows(pixels).astype(np.float32)
    if version == 3:  # an exponential map
        vectors = (channels[:3] - 128) / 127 * math.pi / 2
        half_angles = np.linalg.norm(vectors, axis=0)
        return np.vstack([np.cos(half_angles), vectors * np.sinc(half_angles / math.pi)]).T
    largest = channels[3] - FIRST_QUATERNION_TAG
    return decode_smallest_three(np.maximum(largest, 0), (channels[:3] / 127.5 - 1) * (largest >= 0)).T


def _decode_textures(meta: Dict[str, Any], count: int, read_texture: _TextureReader) -> Dict[str, Tensor]:
    def read_rows(name: str, index: int = 0) -> np.ndarray:
        return read_texture(meta[name]["files"][index], count).reshape(-1, 4)

    version = meta.get("version", 1)
    low, high = (np.array(meta["means"][key], np.float64)[:, None] for key in ("mins", "maxs"))
    low_bytes, high_bytes = read_rows("means"), read_rows("means", 1)
    quats, scales, rgba = read_rows("quats"), read_rows("scales"), read_rows("sh0")
    palette, labels = np.zeros((1, 0, 3), np.float32), np.zeros(count, np.uint32)
    if "shN" in meta:
        palette = _read_palette(meta["shN"], read_texture)
        labels = read_rows("shN", 1).view("<u4")[:, 0] & (0xFFFFFF if version == 3 else 0xFFFF)
    levels = np.arange(256, dtype=np.float32)
    logits = logit(np.minimum(np.square(levels / _V3_OPAQUE_BYTE), 1) if version == 3 else levels / 255)
    if version == 1:
        logits = np.linspace(meta["sh0"]["mins"][3], meta["sh0"]["maxs"][3], 256, dtype=np.float32)

    def decode_block(block: slice) -> Arrays:
        quantized = transpose_rows(low_bytes[block] | high_bytes[block].astype(np.uint16) << 8)[:3]
        log_positions = low + (high - low) / 65535 * quantized
        return {
            "xyz": np.copysign(np.expm1(np.abs(log_positions)), log_positions).T,
            "f_dc": _dequantize_bytes(meta["sh0"], rgba[block, :3])[:, None],
            "f_rest": palette.take(labels[block], 0, mode="clip"),
            "opacity": logits.take(rgba[block, 3:]),
            "scaling": _dequantize_bytes(meta["scales"], scales[block, :3]),
            "rotation": _decode_rotations(quats[block], version),
        }

    return decode_blocks(decode_block, count)
