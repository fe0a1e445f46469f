from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar, Mapping, Optional

from ..core import Hook, Run, require_number
from .lr_schedule import compute_decay_factor, update_initial_position_lr

_INITIAL_LR_KEY = "schedule.initial_position_lr"
_REFERENCE_IMAGE_COUNT = 185
_LENGTH_STEPS = 60  # iteration counts are multiples of 500 if the default is 30,000
_MIN_LENGTH_RATIO = 0.5
_REFERENCE_OPACITY_LR = 0.025  # trainers use this or twice as much, and `opacity` is a factor on this one
_SH_STAGES = 8


@dataclass(frozen=True)
class ShortSchedule(Hook):
    """Sets the iteration count, the learning rates and the SH warm-up of a run of a few thousand iterations.

        addons = attach(gaussians, [GridDensifier(), ShortSchedule()], opt=opt, views=views, render=render_view)

    Attributes:
        length: the fraction of the trainer's default iteration count for 185 images, if the command line sets none.
            It scales with the square root of the number of images.
        position: the factor on the position's initial learning rate.
        position_decay: the fraction of that learning rate that remains at the last iteration.
        size, rotation, opacity, color, view_dependent_color: the factors on those learning rates.
        hold: the fraction of the run before those five start to decay.
        end: the fraction of each that remains at the last iteration.
    """

    key: ClassVar[str] = "schedule"
    reads_scales: ClassVar[bool] = False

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
        require_number("schedule.length", self.length, 0.001, 1)
        for name in ("position", "size", "rotation", "opacity", "color", "view_dependent_color"):
            require_number(f"schedule.{name}", getattr(self, name))
        require_number("schedule.position_decay", self.position_decay, 1e-6, 1)
        require_number("schedule.hold", self.hold, 0, 0.99)
        require_number("schedule.end", self.end, 1e-6, 1)

    def get_iteration_count(self, default_count: int, image_count: Optional[int]) -> int:
        fraction = self.length * math.sqrt((image_count or _REFERENCE_IMAGE_COUNT) / _REFERENCE_IMAGE_COUNT)
        fraction = min(1.0, max(fraction, self.length * _MIN_LENGTH_RATIO))
        return max(1, math.ceil(round(fraction * _LENGTH_STEPS, 6)) * default_count // _LENGTH_STEPS)

    def get_sh_interval(self, iteration_count: int) -> int:
        return max(1, iteration_count // _SH_STAGES)

    def learning_rates(self, run: Run) -> Mapping[str, float]:
        progress = min(1.0, run.iteration / run.schedule.iterations)
        decay = compute_decay_factor(progress, self.hold, self.end)
        opacity_lr = max(run.moments("opacity_logits").learning_rate, _REFERENCE_OPACITY_LR)
        return {
            "means": self._get_position_factor(run, progress),
            "log_scales": self.size * decay,
            "quaternions": self.rotation * decay,
            "opacity_logits": self.opacity * decay * _REFERENCE_OPACITY_LR / opacity_lr,
            "colors": self.color * decay,
            "view_dependent_colors": self.view_dependent_color * decay,
        }

    def _get_position_factor(self, run: Run, progress: float) -> float:
        """Replaces the trainer's own decay, which may be planned for a longer run."""
        lr = run.moments("means").learning_rate
        if not lr:
            return 1.0
        initial_lr = update_initial_position_lr(run, _INITIAL_LR_KEY, lr, progress)
        return self.position * self.position_decay**progress * initial_lr / lr
