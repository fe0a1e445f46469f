from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar, Mapping, Optional

from ..core import Run, require_number
from .rate_table import RateTable

_REFERENCE_IMAGE_COUNT = 185
_LENGTH_STEPS = 60  # step counts are multiples of 500 for 30,000 iterations
_MIN_LENGTH_RATIO = 0.5
_REFERENCE_OPACITY_LR = 0.025  # trainers use this or twice as much, and `opacity` is a factor on this one
_SH_STAGES = 8


@dataclass(frozen=True)
class ShortSchedule(RateTable):
    """Sets the step count, the learning rates and the SH warm-up of a run of a few thousand iterations.

        addons = attach(gaussians, [GridDensifier(), ShortSchedule()], opt=opt, views=views, render=render_view)

    Attributes:
        length: the fraction of the trainer's iterations to run for 185 images, if the command line sets no count.
            It scales with the square root of the number of images.
        position: the factor on the position's initial learning rate.
        position_decay: the fraction of that learning rate that remains at the last iteration.
        size, rotation, opacity, color, view_dependent_color: the factors on those learning rates.
        hold: the fraction of the run before those five start to decay.
        end: the fraction of each that remains at the last iteration.
    """

    key: ClassVar[str] = "schedule"

    length: float = 0.2
    position: float = 1.1
    position_decay: float = 0.02
    size: float = 1.0
    rotation: float = 6.0
    opacity: float = 2.0
    color: float = 2.0
    view_dependent_color: float = 2.0
    hold: float = 0.7
    end: float = 0.15

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("schedule.length", self.length, 0.001, 1)
        require_number("schedule.position_decay", self.position_decay, 1e-6, 1)

    def get_iteration_count(self, default_count: int, image_count: Optional[int]) -> int:
        fraction = self.length * math.sqrt((image_count or _REFERENCE_IMAGE_COUNT) / _REFERENCE_IMAGE_COUNT)
        fraction = min(1.0, max(fraction, self.length * _MIN_LENGTH_RATIO))
        return max(1, math.ceil(round(fraction * _LENGTH_STEPS, 6)) * default_count // _LENGTH_STEPS)

    def get_sh_interval(self, iteration_count: int) -> int:
        return max(1, iteration_count // _SH_STAGES)

    def learning_rates(self, run: Run) -> Mapping[str, float]:
        progress = min(1.0, run.iteration / run.schedule.iterations)
        factors = self.compute_factors(progress)
        factors["opacity_logits"] /= max(1.0, run.moments("opacity_logits").learning_rate / _REFERENCE_OPACITY_LR)
        return {"means": self.position * self.position_decay**progress / run.get_position_decay(), **factors}
