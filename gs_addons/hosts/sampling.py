"""Shared by the 3DGS-MCMC adapters. MCMC relocates dead Gaussians and adds copies, sampling both by opacity."""

from typing import Any, Callable, Optional

from torch import Tensor

from ..core.hook import Candidates
from ..ops.ranking import build_prune_mask
from .base import Host

_GROWTH_FRACTION = 0.05  # of the rows, added by the trainer at each densification


class McmcSampler:
    def __init__(self, host: Host) -> None:
        self._host, self._runner, self._densification = host, host.runner, host.runner.densification
        self._weights: Optional[Tensor] = None  # the hooks' factor on each row's sampling probability

    def select_by_opacity(self) -> Candidates:
        opacities = self._host.get_primitives().opacities
        return Candidates(~build_prune_mask(opacities, int(_GROWTH_FRACTION * len(opacities))), opacities, None)

    def apply_weights(self, probabilities: Tensor, rows: Optional[Tensor] = None) -> Tensor:
        """`probabilities` are those of `rows`, by default all rows."""
        if self._weights is None:
            return probabilities
        return probabilities * (self._weights if rows is None else self._weights[rows])

    def relocate_rows(self, is_dead: Tensor, relocate: Callable[[], Any]) -> Any:
        if self._densification.is_skipped or not self._densification.is_growing:
            return 0
        self._runner.before_densify()
        candidates = self.select_by_opacity()
        priority = None if self._densification.is_split_by_hook else self._densification.compute_priority(candidates)
        if priority is not None:
            self._weights = (priority / candidates.priority).nan_to_num_(1, 1).masked_fill_(is_dead, 1)
        with self._host.sync_rng():
            result = relocate()
        self._runner.run.rows.follow_rewrite(is_dead)
        return result

    def add_rows(self, cap: int, add_up_to: Callable[[int], Any]) -> Any:
        """`cap` is the trainer's `cap_max`, which applies to each shard separately."""
        host = self._host
        if self._densification.is_skipped or not self._densification.is_growing:
            return 0
        self._runner.before_densify()
        capacity = self._densification.apply_trainer_cap(host.ranks.get_global_count(cap))
        if self._densification.is_split_by_hook:
            self._runner.choose(self.select_by_opacity())
            return 0
        try:
            with host.sync_rng():
                return add_up_to(host.count + host.ranks.get_local_quota(capacity, host.count))
        finally:
            self._weights = None
