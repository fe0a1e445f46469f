"""The densification schedule."""

from __future__ import annotations

import bisect
import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import Optional, Tuple

from ..common.errors import require_number

# 3DGS-MCMC's 25,000 of 30,000: the latest `growth_end` that leaves time to prune and recover.
MAX_GROWTH_END_FRACTION = 5 / 6
DEFAULT_ITERATION_COUNT, DEFAULT_GROWTH_START = 30_000, 500
POSITION_DECAY = 0.01  # final / initial position learning rate, in every supported trainer


@dataclass(frozen=True)
class Schedule:
    """Iterations count from 1. The model densifies at the multiples of `interval` strictly between start and end."""

    iterations: int
    growth_start: int
    growth_end: int
    interval: int
    resume_iteration: int = 0  # set when resuming a checkpoint without hook state, or with a different schedule
    alignment: int = 1  # densifications are rounded down to multiples of this, where the trainer has its own
    stride: float = 1.0  # iteration numbers per optimizer step; above 1, the run skips numbers

    def __post_init__(self) -> None:
        require_number("iterations", self.iterations, 1, integer=True)
        require_number("densification_interval", self.interval, 1, integer=True)

    @classmethod
    def create_default(cls, iterations: int) -> Schedule:
        """The schedule of 3DGS, scaled down for fewer than 5,000 iterations."""
        require_number("iterations", iterations, 1, integer=True)
        growth_start = min(DEFAULT_GROWTH_START, iterations // 10)
        return cls(iterations, growth_start, iterations // 2, min(100, max(5, iterations // 40)))

    def reserve_recovery_time(self) -> Schedule:
        growth_end = min(self.growth_end, int(self.iterations * MAX_GROWTH_END_FRACTION))
        return dataclasses.replace(self, growth_end=growth_end)

    @property
    def densifications(self) -> Tuple[int, ...]:
        return _list_densifications(self.growth_start, self.growth_end, self.interval, self.alignment)

    @property
    def step_count(self) -> int:
        return self.get_step(self.iterations)

    def get_step(self, iteration: int) -> int:
        """The number of optimizer steps up to `iteration`."""
        return math.ceil(iteration / self.stride - 1e-9)

    def get_next_densification(self, iteration: int) -> Optional[int]:
        """The first densification at or after `iteration`."""
        densifications = self.densifications
        index = bisect.bisect_left(densifications, iteration)
        return densifications[index] if index < len(densifications) else None

    def get_post_growth_iteration(self, fraction: float) -> int:
        """The iteration at `fraction` of the interval from `growth_end` to the end of the run."""
        start = self.growth_end
        if self.resume_iteration and self.resume_iteration >= start:  # hooks need one iteration of statistics first
            start = min(self.resume_iteration + 2, self.iterations - 1)
        return max(1, start + int(fraction * (self.iterations - start)))


@functools.lru_cache(maxsize=16)
def _list_densifications(start: int, end: int, interval: int, alignment: int) -> Tuple[int, ...]:
    first = max(1, start // interval + 1) * interval
    return tuple(iteration - iteration % alignment for iteration in range(first, end, interval))
