"""Shortens a run by skipping iteration numbers, so that the trainer's settings and literals keep their meaning."""

import bisect
import math
import random
from typing import Iterable, List, Optional, Set, Tuple

from ..core import Schedule
from .iteration_probe import Conditions, IterationProbe

_PROBE_PERIOD = 500  # a loop may compute a new target at any time
_MIN_PERIOD_STEPS = 5  # selecting every occurrence of a shorter period would leave few other numbers
_RANGE_LENGTH = 5  # `iteration in range(...)` compares with every member, but only the ends of the range matter


class IterationSelector:
    """Selects one number in each window of `stride` numbers, or all those for which the loop or a hook tests.

    The number is otherwise random, so that a loop that indexes its views by the counter still uses all of them.
    """

    def __init__(self, schedule: Schedule, named_iterations: Iterable[int] = ()) -> None:
        self._schedule, self._conditions = schedule, Conditions(set(), set())
        self._required = {*named_iterations, *schedule.densifications, schedule.iterations - 1, schedule.iterations}
        self._probed: Set[int] = set()
        self._sorted: List[int] = []
        self._periods: List[Tuple[int, int]] = []
        self.iteration: Optional[int] = None  # the latest selection

    def select_iteration(self, start: int) -> int:
        """Return the first selected number from `start` on."""
        previous = self.iteration
        if previous is not None and (start <= previous or start > self._schedule.iterations):
            return start
        if previous is None or previous in self._probed:
            self._read_conditions()
        iteration = self.iteration = int(start) if previous is None else self._find_next(int(start))
        # Trainers save at the numbers that they test for, so those stay plain integers.
        is_periodic_probe = iteration % _PROBE_PERIOD == 1
        if previous is None or (
            (is_periodic_probe or iteration in self._probed) and iteration not in self._conditions.iterations
        ):
            self._probed.add(iteration)
            return IterationProbe(iteration, self._conditions)
        return iteration

    def _read_conditions(self) -> None:
        targets, schedule = self._conditions.iterations, self._schedule
        ends = {n for n in targets if not {n - 1, n + 1, n - _RANGE_LENGTH, n + _RANGE_LENGTH} <= targets}
        self._probed |= {n + 1 for n in ends if n + 1 < schedule.iterations - 1}  # the loop may enter a new phase there
        self._sorted = sorted(self._required | ends | self._probed)
        periods = {*self._conditions.periods, (_PROBE_PERIOD, 1)}
        self._periods = [(period, rest) for period, rest in periods if period >= _MIN_PERIOD_STEPS * schedule.stride]

    def _find_next(self, start: int) -> int:
        schedule = self._schedule
        periodic = (start + (remainder - start) % period for period, remainder in self._periods)
        required = min([self._sorted[bisect.bisect_left(self._sorted, start)], *periodic])
        step = schedule.get_step(start - 1)
        window_start, window_end = (math.floor(index * schedule.stride + 1e-6) for index in (step, step + 1))
        return required if required <= window_end else random.Random(step).randint(window_start + 1, window_end)
