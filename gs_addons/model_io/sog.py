"""Writes PlayCanvas SOG 2: a zip of lossless WebP images with one pixel per Gaussian."""

from __future__ import annotations

import io
import json
import math
import zipfile
from typing import Any, BinaryIO, Dict

import numpy as np
from PIL import Image
from scipy.special import expit

from .packing import (
    Arrays,
    compute_morton_order,
    convert_blocks,
    convert_to_arrays,
    encode_smallest_three,
    round_to_bytes,
    transpose_rows,
)
from .quantization import Codebook, fit_palette
from .stored_model import StoredModel

PALETTE_WIDTH, FIRST_QUATERNION_TAG = 64, 252
_PALETTE_SIZE_RANGE, _ROWS_PER_PALETTE_ENTRY = (16_384, 65_536), 32
# Five times as fast as the default effort, for 1% more bytes.
_WEBP_OPTIONS = {"lossless": True, "exact": True, "method": 1, "quality": 25}


def _compress_range(positions: np.ndarray) -> np.ndarray:
    return np.copysign(np.log1p(np.abs(positions), dtype=np.float64), positions)


def write_sog(file: BinaryIO, model: StoredModel) -> None:
    arrays = convert_to_arrays(model.values)
    order = compute_morton_order(model.values["xyz"])  # similar neighboring pixels improve compression
    count, sh_count = arrays["f_rest"].shape[:2]
    low, high = _compress_range(np.array([[axis.min(), axis.max()] for axis in arrays["xyz"].T]).T)
    scale_codebook, color_codebook = Codebook(arrays["scaling"]), Codebook(arrays["f_dc"])

    def encode_block(block: slice) -> Arrays:
        rows = {name: array.take(order[block], 0) for name, array in arrays.items() if name != "f_rest"}
        fractions = (_compress_range(rows["xyz"]) - low) / np.maximum(high - low, 1e-30)
        quantized = np.rint(65535 * fractions).astype(np.uint16)
        largest, others = encode_smallest_three(transpose_rows(rows["rotation"]))
        opacities = round_to_bytes(255 * expit(rows["opacity"]))
        return {
            "means_l": quantized.astype(np.uint8),
            "means_u": (quantized >> 8).astype(np.uint8),
            "quats": round_to_bytes(np.vstack([127.5 * (others + 1), FIRST_QUATERNION_TAG + largest])).T,
            "scales": scale_codebook.find_indices(rows["scaling"]),
            "sh0": np.hstack([color_codebook.find_indices(rows["f_dc"][:, 0]), opacities]),
        }

    width = 4 * math.ceil(math.sqrt(count) / 4)
    contents = {f"{name}.webp": _encode_webp(rows, width) for name, rows in convert_blocks(encode_block, count).items()}
    meta: Dict[str, Any] = {
        "version": 2,
        "count": count,
        "means": {"mins": low.tolist(), "maxs": high.tolist(), "files": ["means_l.webp", "means_u.webp"]},
        "scales": {"codebook": scale_codebook.levels.tolist(), "files": ["scales.webp"]},
        "quats": {"files": ["quats.webp"]},
        "sh0": {"codebook": color_codebook.levels.tolist(), "files": ["sh0.webp"]},
    }
    if model.sog_model or model.is_antialiased:
        meta["model"] = model.sog_model or "antialiased"
    if model.comments:
        meta["comments"] = list(model.comments)
    if sh_count:
        palette_size = int(np.clip(count // _ROWS_PER_PALETTE_ENTRY, *_PALETTE_SIZE_RANGE))
        palette, labels = fit_palette(arrays["f_rest"].reshape(count, -1), _estimate_visibility(arrays), palette_size)
        codebook = Codebook(palette)
        label_bytes = labels[order, None].astype("<u4").view(np.uint8)[:, :3]
        sh_files = {
            "shN_centroids.webp": _encode_webp(codebook.find_indices(palette).reshape(-1, 3), PALETTE_WIDTH * sh_count),
            "shN_labels.webp": _encode_webp(label_bytes, width),
        }
        degree = math.isqrt(sh_count + 1) - 1
        meta["shN"] = {
            "count": len(palette),
            "bands": degree,
            "codebook": codebook.levels.tolist(),
            "files": list(sh_files),
        }
        contents.update(sh_files)
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in {**contents, "meta.json": json.dumps(meta).encode()}.items():
            archive.writestr(zipfile.ZipInfo(name), content)


def _estimate_visibility(arrays: Arrays) -> np.ndarray:
    """The opacity times the square root of the size. The full area would let the distant background dominate."""
    x, y, z = arrays["scaling"].clip(-20, 20).T
    return expit(arrays["opacity"][:, 0]) * np.exp((x + y + z - np.minimum(np.minimum(x, y), z)) / 4)


def _encode_webp(rows: np.ndarray, width: int) -> bytes:
    """`rows` holds RGB or RGBA bytes."""
    encoded, pixels = io.BytesIO(), np.pad(rows, ((0, -len(rows) % width), (0, 0)))
    Image.fromarray(pixels.reshape(-1, width, rows.shape[1])).save(encoded, "WEBP", **_WEBP_OPTIONS)
    return encoded.getvalue()
