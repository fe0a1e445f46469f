"""The densification schedule."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Optional

from ..common.errors import require_number

# 3DGS-MCMC's 25,000 of 30,000: the latest `growth_end` that leaves time to prune and recover.
MAX_GROWTH_END_FRACTION = 5 / 6


@dataclass(frozen=True)
class Schedule:
    """Iterations count from 1. The model densifies at the multiples of `interval` strictly between start and end."""

    iterations: int
    growth_start: int
    growth_end: int
    interval: int
    resume_iteration: int = 0  # set when resuming a checkpoint without hook state, or with a different schedule

    def __post_init__(self) -> None:
        require_number("iterations", self.iterations, 1, integer=True)
        require_number("densification_interval", self.interval, 1, integer=True)

    @classmethod
    def create_default(cls, iterations: int) -> Schedule:
        """The schedule of 3DGS, scaled down for fewer than 5,000 iterations."""
        require_number("iterations", iterations, 1, integer=True)
        return cls(iterations, min(500, iterations // 10), iterations // 2, min(100, max(5, iterations // 40)))

    def reserve_recovery_time(self) -> Schedule:
        growth_end = min(self.growth_end, int(self.iterations * MAX_GROWTH_END_FRACTION))
        return dataclasses.replace(self, growth_end=growth_end)

    @property
    def densifications(self) -> range:
        first = (self.growth_start // self.interval + 1) * self.interval
        return range(max(first, self.interval), self.growth_end, self.interval)

    def get_next_densification(self, iteration: int) -> Optional[int]:
        """The first densification at or after `iteration`."""
        densifications = self.densifications
        next_iteration = max(densifications.start, iteration + -iteration % self.interval)
        return next_iteration if next_iteration in densifications else None

    def get_growth_iteration(self, fraction: float, start: int = 0) -> int:
        """The iteration at `fraction` of the densification phase after `start`, at least its first densification."""
        start = max(start, self.resume_iteration, self.growth_start)
        first = self.get_next_densification(start + 1) or 0
        return min(self.growth_end, max(first, start + int(fraction * (self.growth_end - start))))

    def get_post_growth_iteration(self, fraction: float) -> int:
        """The iteration at `fraction` of the interval from `growth_end` to the end of the run."""
        start = self.growth_end
        if self.resume_iteration and self.resume_iteration >= start:  # hooks need one iteration of statistics first
            start = min(self.resume_iteration + 2, self.iterations - 1)
        return max(1, start + int(fraction * (self.iterations - start)))
