"""Detects a run that ends with a clearly worse fit of its training views than it had earlier."""

import statistics
from typing import Any, Dict, List

import torch

from ..core import Run
from .events import EventCode
from .hook_dispatcher import HookDispatcher

_SOURCE, _KEY_PREFIX = "Checks", "runner.fit"
_MEASUREMENT_DIVISORS = 32, 16, 8, 4, 2  # of the iteration count
_MAX_VIEW_COUNT, _MIN_VIEW_COUNT, _STEPS_PER_VIEW = 32, 4, 50
_MAX_MEAN_DROP, _MAX_VIEW_DROP = 3.0, 8.0  # in dB
_MAX_COUNT_RATIO = 1.35  # a model that was pruned further than this may fit worse without having diverged
_MAX_PSNR = 35.0  # a drop that stays above this is not visible


class DivergenceMonitor:
    """Its measurements are in `run.numbers`, so that they resume from a checkpoint."""

    def __init__(self, dispatcher: HookDispatcher) -> None:
        self._dispatcher = dispatcher

    def check_iteration(self, iteration: int) -> None:
        run, dispatcher = self._dispatcher.run, self._dispatcher
        iteration_count = run.schedule.iterations
        earlier_iterations = [iteration_count // divisor for divisor in _MEASUREMENT_DIVISORS]
        view_count = min(_MAX_VIEW_COUNT, run.schedule.step_count // _STEPS_PER_VIEW)
        if iteration not in (*earlier_iterations, iteration_count - 1) or view_count < _MIN_VIEW_COUNT:
            return
        if not (dispatcher.hooks and dispatcher.model.ranks.size == 1 and run.renderer.has_target_images):
            return
        psnrs = dispatcher.call_with_oom_recovery(_SOURCE, _measure_psnrs, run, view_count) or []
        if iteration in earlier_iterations:
            run.numbers[f"{_KEY_PREFIX}.{iteration}.rows"] = dispatcher.model.count
            run.numbers.update({f"{_KEY_PREFIX}.{iteration}.{index}": psnr for index, psnr in enumerate(psnrs)})
        elif psnrs:
            self._compare_psnrs(psnrs, earlier_iterations)

    def _compare_psnrs(self, psnrs: List[float], earlier_iterations: List[int]) -> None:
        numbers, max_row_count = self._dispatcher.run.numbers, _MAX_COUNT_RATIO * self._dispatcher.model.count
        for iteration in reversed(earlier_iterations):
            keys = [f"{_KEY_PREFIX}.{iteration}.{index}" for index in range(len(psnrs))]
            if keys[-1] not in numbers or numbers[f"{_KEY_PREFIX}.{iteration}.rows"] > max_row_count:
                continue
            earlier = [numbers[key] for key in keys]
            worst_pair = max(zip(earlier, psnrs), key=lambda pair: pair[0] - pair[1])
            for subject, (before, after), max_drop in (
                (f"{len(psnrs)} training views", map(statistics.mean, (earlier, psnrs)), _MAX_MEAN_DROP),
                ("one training view", worst_pair, _MAX_VIEW_DROP),
            ):
                if before - after > max_drop:
                    details: Dict[str, Any] = {"subject": subject, "before": before, "after": after, "start": iteration}
                    self._dispatcher.event_log.emit_event(EventCode.DIVERGED, **details)
                    return


def _measure_psnrs(run: Run, view_count: int) -> List[float]:
    """Of evenly spaced training views, without masked pixels. A non-finite render has 0 dB."""
    views, errors = run.renderer.views, []
    for index in sorted({step * len(views) // view_count for step in range(view_count)}):
        _, image, target, mask = run.frame(views[index])
        squares = (image.clamp(0, 1) - target).square_().mean(0)
        errors.append(
            squares.mean() if mask is None else squares.masked_fill_(~mask, 0).sum() / mask.sum().clamp(min=1)
        )
    return (-10 * torch.stack(errors).nan_to_num_(1).log10()).clamp_(max=_MAX_PSNR).tolist()
