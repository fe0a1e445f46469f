from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar, Mapping

from ..core import Run
from ..core.schedule import POSITION_DECAY
from .rate_table import RateTable

_MAX_POSITION_FACTOR = 4.0  # otherwise a very short densification phase would keep the initial learning rate
_LOW_PIXEL_RATIO, _HIGH_PIXEL_RATIO = 15, 100  # training pixels per Gaussian at which the exponent is 0 and 1
_PIXEL_COUNT_KEY, _LR_EXPONENT_KEY = "anneal.pixels", "anneal.boldness"


@dataclass(frozen=True)
class Annealer(RateTable):
    """Raises the learning rates after the densification phase, to recover from pruning, and then decays them.

    The trainer's scale, rotation, color and opacity learning rates are constant, so its last steps leave noise in the
    model. Higher learning rates overfit when there are few training pixels per Gaussian, so the factors then tend to 1.

        addons = attach(gaussians, [StagedPruner(), Annealer()], opt=opt, views=views, render=render_view)

    Attributes:
        position: the factor on the position learning rate at the end of densification; replaces its further decay.
        size, rotation, opacity, color, view_dependent_color: the factors on those learning rates.
        hold: the fraction of the iterations after densification before the decay starts.
        end: the fraction of each learning rate that remains at the last iteration.
    """

    key: ClassVar[str] = "anneal"
    ends_growth: ClassVar[bool] = True

    def learning_rates(self, run: Run) -> Mapping[str, float]:
        end, start = run.schedule.iterations, run.schedule.get_post_growth_iteration(0)
        if not start < min(run.iteration, end):
            return {}
        steps, exponent = min(run.iteration, end) - start, run.numbers.get(_LR_EXPONENT_KEY, 0.0)
        decay = self.compute_decay(steps / (end - start))
        position = self.position * min(_MAX_POSITION_FACTOR, decay / POSITION_DECAY ** (steps / end))
        return {"means": position**exponent, **self.compute_factors(steps / (end - start), exponent)}

    def after_step(self, run: Run) -> None:
        schedule = run.schedule
        is_update_step = run.iteration == 1 or run.iteration % schedule.interval == 0
        if not (is_update_step and run.iteration > schedule.get_post_growth_iteration(0) - schedule.interval):
            return
        run.numbers[_PIXEL_COUNT_KEY] = run.numbers.get(_PIXEL_COUNT_KEY) or run.renderer.count_pixels()
        pixel_ratio = run.numbers[_PIXEL_COUNT_KEY] / len(run.primitives.means) / _LOW_PIXEL_RATIO
        run.numbers[_LR_EXPONENT_KEY] = min(1.0, math.log(max(1.0, pixel_ratio), _HIGH_PIXEL_RATIO / _LOW_PIXEL_RATIO))
