"""Configuration of the built-in trainer."""

import dataclasses
from dataclasses import dataclass
from typing import List, Optional, Tuple

from ..common.errors import require, require_number
from ..core.count_policy import validate_count_limits
from ..core.hook import Hook
from ..core.schedule import MAX_GROWTH_END_FRACTION, Schedule
from ..hooks.presets import preset

DENSIFIERS = "classic", "mcmc"
# Stored run key (also the flag's argparse name) -> config field. Never change a key: a missing key compares as equal.
RUN_KEY_FIELDS = {
    "addons": "addons",
    "addons_set": "addons_set",
    "iterations": "iterations",
    "max_side": "max_side",
    "max_gaussians": "max_gaussians",
    "sh_degree": "sh_degree",
    "seed": "seed",
    "densify": "densify",
    "densify_grad_threshold": "densify_grad_threshold",
    "noise_lr": "noise_lr",
    "final_gaussians": "final_gaussians",
    "all_views": "all_views",
}


@dataclass(frozen=True)
class TrainerConfig:
    """Also serves as the `opt` argument of `attach`, so the schedule properties use 3DGS's names."""

    addons: str = "none"
    addons_set: Tuple[str, ...] = ()
    iterations: int = 30_000
    max_side: int = 1600
    max_gaussians: Optional[int] = None
    sh_degree: int = 3
    seed: int = 0
    densify: str = "classic"
    densify_grad_threshold: float = 2e-4
    noise_lr: float = 5e5
    final_gaussians: Optional[int] = None
    all_views: bool = False  # no view is held out

    def __post_init__(self) -> None:
        require_number("--iterations", self.iterations, 1, integer=True)
        require_number("--max-side", self.max_side, 1, integer=True)
        require_number("--sh-degree", self.sh_degree, 0, 3, integer=True)
        require_number("--seed", self.seed, 0, 2**32 - 1, integer=True)
        require_number("--densify-grad-threshold", self.densify_grad_threshold, 1e-12)
        validate_count_limits(self.max_gaussians, self.final_gaussians, "--{}-gaussians")
        require(self.densify in DENSIFIERS, f"--densify must be {' or '.join(DENSIFIERS)}, not {self.densify!r}")
        has_target_count = self.densify != "mcmc" or self.max_gaussians or self.final_gaussians
        require(has_target_count, "--densify mcmc requires a target count; add --max-gaussians")
        self.create_hooks()

    def create_hooks(self) -> List[Hook]:
        return preset(self.addons, self.addons_set)

    @property
    def schedule(self) -> Schedule:
        schedule = Schedule.create_default(self.iterations)
        if self.densify == "classic":
            return schedule
        # MCMC adds 5% per densification, so short runs need a shorter interval to reach the target count.
        interval = min(schedule.interval, max(5, self.iterations // 80))
        growth_end = int(self.iterations * MAX_GROWTH_END_FRACTION)
        return dataclasses.replace(schedule, growth_end=growth_end, interval=interval)

    @property
    def densify_from_iter(self) -> int:
        return self.schedule.growth_start

    @property
    def densify_until_iter(self) -> int:
        return self.schedule.growth_end

    @property
    def densification_interval(self) -> int:
        return self.schedule.interval

    @property
    def cap_max(self) -> int:
        return self.max_gaussians or self.final_gaussians or 0

    @property
    def opacity_reset_interval(self) -> int:
        """3DGS's 3,000, or a quarter of a short run. Runs too short to recover from a reset have none."""
        return 3000 if self.iterations >= 9000 else max(500, self.iterations // 4)

    @property
    def sh_interval(self) -> int:
        return min(1000, max(1, self.iterations // 8))
