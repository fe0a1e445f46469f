"""Chooses the Gaussian count and SH degree for `--max-size`, and enforces that limit."""

from __future__ import annotations

import dataclasses
from typing import Callable, Dict, List, NamedTuple

import torch
from torch import Tensor

from ..common.errors import AddonsError, require
from ..common.log import logger
from ..datasets.views import sample_evenly
from ..trainer.job import evaluate_model
from .encoding import ModelEncoder
from .fine_tuning import ModelSubset, PruneConfig, PruneInput, prune_in_memory, rank_rows

_TARGET_FRACTION = 0.99  # of the limit; further fine-tuning changes a compressed size by up to 1%
_ESTIMATE_TOLERANCE, _FINAL_TOLERANCE = 0.03, 0.003
_FIRST_SAMPLE_SIZE = 10_000
_TRIAL_FRACTION, _TRIAL_VIEW_COUNT = 0.1, 24  # of the fine-tuning iterations; views that evaluate a trial
_UNTUNED_MARGIN = 1.1  # without fine-tuning, `trim_model` is the last stage, so the estimate must not be too low


class SizeLimit(NamedTuple):
    max_bytes: int
    encoder: ModelEncoder

    def choose_config(
        self, source: PruneInput, config: PruneConfig, is_count_fixed: bool, is_degree_fixed: bool
    ) -> PruneConfig:
        """`config` has the largest allowed count and SH degree."""
        order = torch.randperm(len(source.subset.rows), generator=torch.Generator().manual_seed(0))[: config.count]
        counts: Dict[int, int] = {}
        for degree in [config.sh_degree] if is_degree_fixed else range(config.sh_degree, -1, -1):
            subset = source.subset.reduce_sh_degree(degree)
            count = self._find_max_count(subset, order, _ESTIMATE_TOLERANCE)
            if count == config.count:
                if not counts or is_count_fixed:
                    return dataclasses.replace(config, sh_degree=degree)
                if self.encoder.measure_size(subset) < _TARGET_FRACTION * self.max_bytes:
                    break  # it would leave a part of the limit unused
            if count:
                counts[degree] = count
        if is_count_fixed or not counts:
            min_count = config.count if is_count_fixed else 1
            size = self.encoder.measure_size(subset.select_rows(order[:min_count]))
            raise AddonsError(
                f"--max-size is {self.max_bytes:,} bytes, but a {self.encoder.extension} file with a Gaussian count of "
                f"{min_count:,} and SH degree {degree} needs {size:,}; raise it{', or omit --keep' * is_count_fixed}"
            )
        configs = [dataclasses.replace(config, count=count, sh_degree=degree) for degree, count in counts.items()]
        best = self._select_best_config(source, configs)
        logger.info("--max-size allows about %s Gaussians of SH degree %d", f"{best.count:,}", best.sh_degree)
        if best.is_fine_tuned:
            return best
        return dataclasses.replace(best, count=min(config.count, round(_UNTUNED_MARGIN * best.count)))

    def _select_best_config(self, source: PruneInput, configs: List[PruneConfig]) -> PruneConfig:
        """Compare short trial runs, from the lowest SH degree up. The held-out images have no part in the choice."""
        if len(configs) == 1:
            return configs[0]
        best, best_psnr, views = configs[-1], 0.0, sample_evenly(source.views, _TRIAL_VIEW_COUNT)
        for config in reversed(configs):
            trial = dataclasses.replace(config, iterations=int(_TRIAL_FRACTION * config.iterations))
            with self.encoder.write_temporary_file(prune_in_memory(source, trial)) as path:
                psnr = evaluate_model(self.encoder.read_file(path, source.device), views, None)["psnr"] or 0.0
            logger.info("trial with %s Gaussians of SH degree %d: %.2f dB", f"{trial.count:,}", trial.sh_degree, psnr)
            if psnr < best_psnr:
                break
            best, best_psnr = config, psnr
        return best

    def estimate_count(self, subset: ModelSubset) -> int:
        """The number of Gaussians like those of `subset` that fit."""
        return max(1, int(len(subset.rows) * _TARGET_FRACTION * self.max_bytes / self.encoder.measure_size(subset)))

    def trim_model(self, subset: ModelSubset, source: PruneInput, config: PruneConfig) -> ModelSubset:
        """Remove the fewest Gaussians with which the file fits."""
        if self.encoder.measure_size(subset) <= self.max_bytes:
            return subset
        order = rank_rows(source._replace(subset=subset), config)
        count = self._find_max_count(subset, order, _FINAL_TOLERANCE)
        require(count, f"--max-size is {self.max_bytes:,} bytes, too few for one Gaussian; raise it")
        return subset.select_rows(order[:count].sort().values)

    def _find_max_count(self, subset: ModelSubset, order: Tensor, tolerance: float) -> int:
        def measure_size(count: int) -> int:
            return self.encoder.measure_size(subset.select_rows(order[:count].sort().values))

        return find_max_count(measure_size, len(order), self.max_bytes, tolerance)


def find_max_count(measure_size: Callable[[int], int], max_count: int, max_bytes: int, tolerance: float) -> int:
    """Return a count that fits, within `tolerance` of `max_bytes` if possible, or 0. Uses linear interpolation."""
    low, size = 1, measure_size(1)
    if size > max_bytes:
        return 0
    high, previous, count = max_count + 1, (low, size), min(max_count, _FIRST_SAMPLE_SIZE)
    while low + 1 < high:
        size = measure_size(count)
        if size > max_bytes:
            high = count
        else:
            low = count
        slope = (size - previous[1]) / (count - previous[0])
        previous = count, size
        count = count + int(((1 - tolerance / 2) * max_bytes - size) / slope) if slope > 0 else (low + high) // 2
        # A count near `max_count` is not final, because no pruning may be needed.
        if (1 - tolerance) * max_bytes <= size <= max_bytes:
            if high <= max_count or low * max_bytes < (1 - tolerance) * max_count * size:
                break
            count = max_count
        count = min(high - 1, max(low + 1, count))
    return low
