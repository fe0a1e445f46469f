"""All rules for the number of Gaussians: the budget, the final count and the curves that lead to them.

It is in `core` because hooks use it too. `engine.count_enforcer` applies the edits that these rules require.
"""

import bisect
import math
from typing import List, Optional, Tuple

from torch import Tensor

from ..common.counts import Count, parse_count
from ..common.errors import require, require_number
from ..ops.ranking import build_top_k_mask
from .training_state import TrainingState

BUDGET_SOURCE, REJECTED_COUNTER = "Budget", "picks held back"  # stored in checkpoints


def validate_count_limits(
    budget: Count, final_count: Count, name_format: str = "{}_gaussians"
) -> Tuple[Optional[int], Optional[int]]:
    """Parse both limits. `name_format` turns "max" and "final" into the argument names for error messages."""
    names = name_format.format("max"), name_format.format("final")
    max_count, end_count = map(parse_count, names, (budget, final_count))
    for name, limit in zip(names, (max_count, end_count)):
        if limit is not None:
            require_number(name, limit, 1, integer=True)
    if max_count is not None and end_count is not None:
        require(end_count <= max_count, f"{names[1]} {end_count:,} exceeds {names[0]} {max_count:,}; change either")
    return max_count, end_count


def compute_added_count(start_count: int, peak_count: float, fraction: float) -> float:
    """The number of Gaussians added after `fraction` of the densification phase.

    It follows a square root, because a budget spent at once goes to the coarse errors of early training.
    """
    return (peak_count - start_count) * math.sqrt(min(1, fraction))


def compute_staged_count(peak_count: float, end_count: float, fraction: float) -> float:
    """The count after `fraction` of the pruning stages, each of which keeps the same fraction of the Gaussians."""
    return peak_count * (end_count / peak_count) ** fraction


class CountPolicy:
    """Decides how many Gaussians a run may have. All of its data is in `state`, so instances are interchangeable."""

    def __init__(self, state: TrainingState) -> None:
        self._state = state

    def record_rejected_candidates(self, rejected_count: int) -> None:
        self._state.increment_counter(BUDGET_SOURCE, REJECTED_COUNTER, rejected_count)

    def get_remaining_capacity(self, row_count: int, max_count: Optional[int] = None) -> Optional[int]:
        """The number of Gaussians that the current densification may add. None means no limit."""
        budget, start_count = self._state.budget, self._state.start_count
        if budget is not None and budget > start_count:
            budget = start_count + int(compute_added_count(start_count, budget, self._get_growth_fraction()))
        limits = (limit for limit in (budget, max_count) if limit is not None)
        return min((max(0, limit - row_count) for limit in limits), default=None)

    def count_excess_rows(self, row_count: int, added_count: int, max_count: Optional[int]) -> int:
        """How many of the `added_count` rows that the trainer has just added exceed the limits."""
        capacity = self.get_remaining_capacity(row_count - added_count, max_count) if self._state.is_growing else 0
        return 0 if capacity is None else max(0, added_count - capacity)

    def select_additional_candidates(self, selected: Tensor, eligible: Tensor, priority: Tensor) -> Tensor:
        """Extend the mask `selected` by the best `eligible` rows, to keep up with linear growth to the final count."""
        start_count, final_count = self._state.start_count, self._state.final_count
        if final_count is None:
            return selected
        min_count = min(final_count, start_count + int((final_count - start_count) * self._get_growth_fraction()))
        missing_count = min_count - len(selected) - int(selected.sum())
        if missing_count <= 0:
            return selected
        return selected | build_top_k_mask(priority, eligible & ~selected, missing_count)

    def apply_trainer_cap(self, cap: int, row_count: int) -> int:
        """Lower the budget to MCMC's `cap_max`, which never prunes a larger model. Returns the remaining capacity."""
        state = self._state
        if state.budget is None or cap < state.budget:
            state.budget, final_count = max(cap, row_count), state.final_count or 0
            require(final_count <= state.budget, f"final_gaussians is {final_count:,} but cap_max is {cap:,}; raise it")
        return max(0, state.budget - row_count)

    def disable_limits(self, assumption: str) -> List[str]:
        """Remove the limits that depend on a failed assumption, and return their names."""
        state, names = self._state, []
        if assumption == "rows" and state.budget is not None:
            state.budget, names = None, ["max_gaussians"]
        if assumption in ("rows", "opacity", "scales") and state.final_count is not None:
            state.final_count, names = None, [*names, "final_gaussians"]
        return names

    def _get_growth_fraction(self) -> float:
        iterations = self._state.schedule.reserve_recovery_time().densifications
        return bisect.bisect_right(iterations, self._state.iteration) / len(iterations) if iterations else 1.0
