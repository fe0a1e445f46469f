"""Finds out at which iterations a training loop does something special, by observing how it tests its counter."""

from __future__ import annotations

import math
import numbers
from typing import Any, Callable, NamedTuple, Set, Tuple


class Conditions(NamedTuple):
    iterations: Set[int]  # the counter is compared with each of these
    periods: Set[Tuple[int, int]]  # (period, remainder) for each test of a remainder


def _record_comparison(compare: Callable[[int, Any], bool], is_ordering: bool) -> Any:
    def compare_and_record(probe: IterationProbe, other: Any) -> bool:
        if isinstance(other, numbers.Real) and not isinstance(other, IterationProbe) and math.isfinite(other):
            target = math.floor(float(other)) - probe.offset
            if probe.period:
                probe.conditions.periods.update((probe.period, (target + i) % probe.period) for i in {0, is_ordering})
            else:
                probe.conditions.iterations.add(target)
        return compare(probe, other)

    return compare_and_record


class IterationProbe(int):
    """An iteration number, plus `offset` and modulo any `period`, that adds each test of its value to `conditions`."""

    conditions: Conditions
    offset: int
    period: int

    def __new__(cls, value: int, conditions: Conditions, offset: int = 0, period: int = 0) -> IterationProbe:
        probe = super().__new__(cls, value)
        probe.conditions, probe.offset, probe.period = conditions, offset, period
        return probe

    def __add__(self, other: Any) -> Any:
        if type(other) is not int or self.period:
            return int(self) + other
        return IterationProbe(int(self) + other, self.conditions, self.offset + other)

    def __sub__(self, other: Any) -> Any:
        return self + -other if type(other) is int else int(self) - other

    def __mod__(self, other: Any) -> Any:
        if not isinstance(other, numbers.Integral) or int(other) <= 0 or self.period:
            return int(self) % other
        return IterationProbe(int(self) % int(other), self.conditions, self.offset, int(other))

    def __bool__(self) -> bool:
        return self != 0

    def __reduce__(self) -> Any:
        return int, (int(self),)

    __radd__, __hash__ = __add__, int.__hash__
    __eq__, __ne__ = (_record_comparison(compare, False) for compare in (int.__eq__, int.__ne__))
    __lt__, __le__ = (_record_comparison(compare, True) for compare in (int.__lt__, int.__le__))
    __gt__, __ge__ = (_record_comparison(compare, True) for compare in (int.__gt__, int.__ge__))
