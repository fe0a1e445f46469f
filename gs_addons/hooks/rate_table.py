from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, Dict

from ..core import Hook, require_number

_FIELDS = {
    "size": "log_scales",
    "rotation": "quaternions",
    "opacity": "opacity_logits",
    "color": "colors",
    "view_dependent_color": "view_dependent_colors",
}


@dataclass(frozen=True)
class RateTable(Hook):
    """Learning rate factors that are constant up to the progress `hold`, and then decay exponentially to `end`."""

    reads_scales: ClassVar[bool] = False

    position: float = 1.2
    size: float = 4.0
    rotation: float = 10.0
    opacity: float = 2.0
    color: float = 4.0
    view_dependent_color: float = 12.0
    hold: float = 0.6
    end: float = 0.08

    def __post_init__(self) -> None:
        for name in ("position", *_FIELDS):
            require_number(f"{self.key}.{name}", getattr(self, name))
        require_number(f"{self.key}.hold", self.hold, 0, 0.99)
        require_number(f"{self.key}.end", self.end, 1e-6, 1)

    def compute_decay(self, progress: float) -> float:
        return self.end ** (max(0.0, progress - self.hold) / (1 - self.hold))

    def compute_factors(self, progress: float, exponent: float = 1.0) -> Dict[str, float]:
        """For every field except the means. `exponent` applies to the constant factors."""
        decay = self.compute_decay(progress)
        return {field: getattr(self, name) ** exponent * decay for name, field in _FIELDS.items()}
