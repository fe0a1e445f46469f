"""The contents of a model file, and the limits on its size."""

from __future__ import annotations

from typing import Dict, NamedTuple, Optional, Sequence

from plyfile import PlyData
from torch import Tensor

from ..common.errors import require
from .ply import parse_origin

MAX_GAUSSIANS = 200_000_000
_ALWAYS_ALLOWED_COUNT = 100_000


class StoredModel(NamedTuple):
    values: Dict[str, Tensor]  # with `xyz` in float64
    comments: Sequence[str] = ()
    is_antialiased: bool = False
    extra_fields: Sequence[str] = ()  # names of the data that is not in `values`
    ply: Optional[PlyData] = None  # the source of `extra_fields`; plain PLY only
    spz_axes: Optional[str] = None  # the axes in which an SPZ file stores `values`
    spz_extensions: Sequence[bytes] = ()  # complete records
    sog_model: Optional[str] = None  # the rendering mode that a SOG file declares, unless it is "antialiased"

    @property
    def origin(self) -> Tensor:
        """The [3] offset to add to the positions."""
        return parse_origin(self.comments)


def validate_declared_count(count: int, size: int) -> None:
    """Call before allocating. No format compresses a trained model to less than one byte per Gaussian."""
    require(count > 0, "it has no Gaussians")
    require(count <= MAX_GAUSSIANS, f"it declares {count:,} Gaussians, over the limit of {MAX_GAUSSIANS:,}")
    message = f"it declares {count:,} Gaussians in {size:,} bytes, over the limit of one per byte"
    require(count <= max(size, _ALWAYS_ALLOWED_COUNT), message)
