from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar, Mapping

from ..core import Hook, Run, require_number
from .lr_schedule import POSITION_DECAY, compute_decay_factor

_MAX_POSITION_FACTOR = 4.0  # otherwise a very short densification phase would keep the initial learning rate
_LOW_PIXEL_RATIO, _HIGH_PIXEL_RATIO = 15, 100  # training pixels per Gaussian at which the exponent is 0 and 1
_PIXEL_COUNT_KEY, _LR_EXPONENT_KEY = "anneal.pixels", "anneal.boldness"


@dataclass(frozen=True)
class Annealer(Hook):
    """Raises the learning rates after the densification phase, to recover from pruning, and then decays them.

    The trainer's scale, rotation, color and opacity learning rates are constant, so its last steps leave noise in the
    model. Higher learning rates overfit when there are few training pixels per Gaussian, so the factors then tend to 1.

        addons = attach(gaussians, [StagedPruner(), Annealer()], opt=opt, views=views, render=render_view)

    Attributes:
        position: the factor on the position learning rate at the end of densification; replaces its further decay.
        size, rotation, opacity, color, view_dependent_color: the factors on those learning rates.
        hold: the fraction of the iterations after densification before the decay starts.
        end: the fraction of each learning rate that remains at the last iteration.
    """

    key: ClassVar[str] = "anneal"
    ends_growth: ClassVar[bool] = True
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
        for name in ("position", "size", "rotation", "opacity", "color", "view_dependent_color"):
            require_number(f"anneal.{name}", getattr(self, name))
        require_number("anneal.hold", self.hold, 0, 0.99)
        require_number("anneal.end", self.end, 1e-6, 1)

    def learning_rates(self, run: Run) -> Mapping[str, float]:
        end, start = run.schedule.iterations, run.schedule.get_post_growth_iteration(0)
        if not start < min(run.iteration, end):
            return {}
        steps = min(run.iteration, end) - start
        lr_decay_factor = compute_decay_factor(steps / (end - start), self.hold, self.end)
        factors = {
            "log_scales": self.size,
            "quaternions": self.rotation,
            "opacity_logits": self.opacity,
            "colors": self.color,
            "view_dependent_colors": self.view_dependent_color,
        }
        lr_scale_exponent = run.numbers.get(_LR_EXPONENT_KEY, 0.0)
        position = self.position * min(_MAX_POSITION_FACTOR, lr_decay_factor / POSITION_DECAY ** (steps / end))
        factors = {field: factor**lr_scale_exponent * lr_decay_factor for field, factor in factors.items()}
        return {"means": position**lr_scale_exponent, **factors}

    def after_step(self, run: Run) -> None:
        schedule = run.schedule
        is_update_step = run.iteration == 1 or run.iteration % schedule.interval == 0
        if not (is_update_step and run.iteration > schedule.get_post_growth_iteration(0) - schedule.interval):
            return
        run.numbers[_PIXEL_COUNT_KEY] = run.numbers.get(_PIXEL_COUNT_KEY) or run.renderer.count_pixels()
        pixel_ratio = run.numbers[_PIXEL_COUNT_KEY] / len(run.primitives.means) / _LOW_PIXEL_RATIO
        run.numbers[_LR_EXPONENT_KEY] = min(1.0, math.log(max(1.0, pixel_ratio), _HIGH_PIXEL_RATIO / _LOW_PIXEL_RATIO))
