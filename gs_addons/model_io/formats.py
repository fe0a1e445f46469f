"""Reads and writes models in the formats that `prune` supports, selected by file extension."""

from __future__ import annotations

import math
import re
from pathlib import Path
from typing import Mapping, Optional

import numpy as np
from torch import Tensor

from ..common.errors import AddonsError
from ..common.files import open_atomic
from ..common.log import logger
from .compressed_ply import decode_compressed_ply, write_compressed_ply
from .packing import sample_rows
from .ply import (
    OFFSET_COMMENT,
    exceeds_float32_precision,
    find_extra_fields,
    format_origin_comments,
    open_ply,
    read_comments,
    read_parameters,
    write_ply,
    write_ply_rows,
)
from .sog import write_sog
from .sog_reader import SOG_METADATA_FILENAME, read_sog
from .spz import read_spz, write_spz
from .stored_model import StoredModel, validate_declared_count

PLY, COMPRESSED_PLY, SPZ, SOG = FORMATS = ".ply", ".compressed.ply", ".spz", ".sog"
_WRITERS = {COMPRESSED_PLY: write_compressed_ply, SPZ: write_spz, SOG: write_sog}
_MAX_LOGIT, _MIN_LOG_SCALE = 16, -20
_MAX_ORIGIN_DISTANCE = 10  # in model radii
# The tags of Brush and Postshot.
_ANTIALIASED_COMMENT = re.compile(r"\s*(SplatRenderMode:\s*mip|postshot\.anti_aliasing=\s*1)\s*", re.I)


def detect_format(path: Path) -> Optional[str]:
    return next((suffix for suffix in reversed(FORMATS) if path.name.lower().endswith(suffix)), None)


def read_model(path: Path) -> StoredModel:
    extension = SOG if path.name == SOG_METADATA_FILENAME else detect_format(path)
    ply = None if extension in (SPZ, SOG) else open_ply(path, "model")
    values = None if ply is None or "chunk" in ply else read_parameters(ply, path, np.float64)
    try:
        if ply is None:
            model = read_spz(path) if extension == SPZ else read_sog(path)
        else:
            validate_declared_count(ply["vertex"].count, path.stat().st_size)
            comments = read_comments(ply)
            model = StoredModel(
                values or decode_compressed_ply(ply), comments, any(map(_ANTIALIASED_COMMENT.fullmatch, comments))
            )
            model = model._replace(extra_fields=find_extra_fields(ply), ply=ply) if values else model
    except Exception as error:  # each decoder raises different exception types
        cause = f"missing key {error}" if isinstance(error, KeyError) else error
        raise AddonsError(f"cannot read the model {path} ({cause}); export it again") from error
    # An opacity of 0 or 1 and a scale of 0 are valid, but are stored as infinities.
    model.values["opacity"].nan_to_num_(math.nan, _MAX_LOGIT, -_MAX_LOGIT)
    model.values["scaling"].nan_to_num_(math.nan, math.inf, _MIN_LOG_SCALE)
    return model


def write_model(path: Path, values: Mapping[str, Tensor], source: StoredModel, rows: Tensor) -> None:
    """`rows` is the index in `source` of each Gaussian in `values`. The other data of `source` is kept if possible."""
    extension, comments = detect_format(path) or PLY, list(source.comments)
    if source.is_antialiased and extension in (PLY, COMPRESSED_PLY):
        comments += [] if any(map(_ANTIALIASED_COMMENT.fullmatch, comments)) else ["SplatRenderMode: mip"]
    if extension == PLY and source.ply is not None:
        write_ply_rows(source.ply, rows, values, path, comments)
        return
    model = source._replace(values={name: tensor.detach().cpu() for name, tensor in values.items()}, comments=comments)
    if not source.spz_extensions:  # they refer to the input's origin
        model = _recenter_model(model)
    dropped = [
        *source.extra_fields,
        *[f"the SOG tag {source.sog_model!r}"] * bool(source.sog_model and extension != SOG),
    ]
    if extension == SPZ:
        dropped += [
            f"the comment {comment!r}"
            for comment in comments
            if not (OFFSET_COMMENT.fullmatch(comment) or _ANTIALIASED_COMMENT.fullmatch(comment))
        ]
    else:
        dropped += [f"the SPZ extension 0x{record[3::-1].hex()}" for record in source.spz_extensions]
    if dropped:
        logger.warning("%s is written without %s", path.name, ", ".join(dropped))
    if extension == PLY:
        write_ply(path, model.values, model.comments)
        return
    with open_atomic(path) as file:
        _WRITERS[extension](file, model)


def _recenter_model(model: StoredModel) -> StoredModel:
    """Move the origin into a georeferenced model, because the formats and their viewers have float32 precision."""
    positions = sample_rows(model.values["xyz"]).double()
    center = positions.median(0).values
    radius = float((positions - center).norm(dim=1).median())
    # The factor reveals the float32 resolution even if the positions are already rounded to it.
    is_imprecise = exceeds_float32_precision({**model.values, "xyz": positions * (1 + 2.0**-25)})
    if not (0 < _MAX_ORIGIN_DISTANCE * radius < center.norm() and is_imprecise):
        return model
    center = center.round(decimals=-math.floor(math.log10(radius)))
    origin = (model.origin + center).tolist()
    logger.info("the model is far from its origin; writing positions relative to %s, which the file records", origin)
    comments = [comment for comment in model.comments if not OFFSET_COMMENT.fullmatch(comment)]
    return model._replace(
        values={**model.values, "xyz": model.values["xyz"] - center}, comments=comments + format_origin_comments(origin)
    )
