from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core import Hook, Run, Split, require_number
from ..ops.geometry import rotate_vectors


@dataclass(frozen=True)
class LongAxisSplitter(Hook):
    """Replaces the trainer's clone and split with a split along each Gaussian's longest axis (Improved-GS).

        addons = attach(gaussians, [LongAxisSplitter()], opt=opt)

    Attributes:
        offset: each child's distance from the parent's center, in standard deviations of that axis.
        long_scale: the factor on the scale of that axis.
        short_scale: the factor on the other two scales.
        opacity_scale: the factor on opacity.
    """

    key: ClassVar[str] = "split"

    offset: float = 1.35
    long_scale: float = 0.55
    short_scale: float = 0.893
    opacity_scale: float = 0.6

    def __post_init__(self) -> None:
        require_number("split.offset", self.offset, 0, 3)
        for name in ("long_scale", "short_scale", "opacity_scale"):
            require_number(f"split.{name}", getattr(self, name), 0.01, 1)

    def split(self, run: Run, rows: Tensor) -> Split:
        parents = run.primitives.select_rows(rows)
        is_longest = F.one_hot(parents.log_scales.argmax(1), 3)
        offset = rotate_vectors(parents.quaternions, self.offset * parents.scales * is_longest)
        log_factors = math.log(self.short_scale) + is_longest * math.log(self.long_scale / self.short_scale)
        opacity_logits = torch.logit(parents.opacities * self.opacity_scale, eps=1e-6)
        shared = {"log_scales": parents.log_scales + log_factors, "opacity_logits": opacity_logits}
        return Split(rows, {**shared, "means": parents.means + offset}, {**shared, "means": parents.means - offset})
