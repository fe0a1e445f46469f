"""The base class of built-in and user-defined hooks."""

from __future__ import annotations

import inspect
from typing import Any, ClassVar, Dict, Mapping, NamedTuple, Optional, Union

from torch import Tensor

from .edit import Edit, Split
from .run import Run
from .schedule import Schedule

_SCALAR_TYPES = int, float, str, type(None)


class Candidates(NamedTuple):
    """The Gaussians selected for densification. Each tensor is [N]."""

    picked: Tensor  # bool
    priority: Tensor  # a budget keeps the highest values; MCMC trainers use it as the sampling weight
    gradient: Optional[Tensor]  # mean screen-space gradient / the trainer's threshold; None on MCMC trainers


class Hook:
    """Returns edits to the Gaussians and never modifies them directly. Override the stages that you need.

    Stages run without autograd or autocast. In each stage all hooks see the same model, and `core.composition` combines
    their results. Keep per-row state in `run.rows`, which is resized with the model and saved in checkpoints.
    """

    key: ClassVar[str] = ""  # prefix for settings such as blur.threshold=1.5; the class name is accepted too
    replaces_opacity_reset: ClassVar[bool] = False
    replaces_noise: ClassVar[bool] = False  # disables the position noise of an MCMC trainer, where supported
    reads_scales: ClassVar[bool] = True  # if False, the hook also supports models with a nonstandard scale encoding
    ends_growth: ClassVar[bool] = False  # the trainer may not densify or reset opacities after `schedule.growth_end`

    def get_iteration_count(self, default_count: int, image_count: Optional[int]) -> int:
        """Return how many of the trainer's `default_count` iterations to run, if the command line sets no count."""
        return default_count

    def get_sh_interval(self, iteration_count: int) -> Optional[int]:
        """Return the maximum number of iterations between SH degree increases. None keeps the trainer's interval."""
        return None

    def plan_schedule(self, schedule: Schedule) -> Schedule:
        """Return the densification schedule that replaces the trainer's `schedule`."""
        return schedule

    def setup(self, run: Run) -> None:
        """Called once before training. Declare per-row state here, and requirements with `run.require`."""

    def render_offsets(self, run: Run) -> Optional[Tensor]:
        """Called before each iteration. Return offsets [N,3] of the means, which only its training render sees."""
        return None

    def after_backward(self, run: Run) -> None:
        """Called every iteration. `run.frame()` returns the view, its render and its ground-truth image."""

    def before_densify(self, run: Run) -> Optional[Edit]:
        """Called before each densification. The edit may change values, but not split or prune."""
        return None

    def select(self, run: Run, candidates: Candidates) -> Candidates:
        """Called at each densification to extend, reduce or reprioritize the trainer's selection."""
        return candidates

    def extra_gradients(self, run: Run) -> Mapping[str, Tensor]:
        """Called before each optimizer step. Return gradients to add, by field; see `run.gradients_of`."""
        return {}

    def learning_rates(self, run: Run) -> Mapping[str, float]:
        """Called before each optimizer step. Return learning rate multipliers, by field, for that step only."""
        return {}

    def after_update(self, run: Run) -> Union[Tensor, Mapping[str, Tensor], None]:
        """Called after each optimizer step, before gradients are cleared.

        Return an offset [N,3] for the means, or such offsets by field for "means" and "log_scales".
        """
        return None

    def plan_densification(self, run: Run, candidates: Candidates, max_count: Optional[int]) -> Optional[Edit]:
        """Override this to replace the trainer's densification. The edit may leave at most `max_count` Gaussians.

        `candidates` combines the trainer's selection with every hook's `select`.
        """
        return None

    def split(self, run: Run, rows: Tensor) -> Optional[Split]:
        """Override this to replace the trainer's clone and split of the selected `rows`."""
        return None

    def after_step(self, run: Run) -> Optional[Edit]:
        """Called at the end of every iteration except the last, whose model has already been saved."""
        return None

    def final_edit(self, run: Run) -> Optional[Edit]:
        """Called once before the last iteration. This is the last edit that affects the saved model."""
        return None

    def finish(self, run: Run) -> None:
        """Called once after the last iteration, for reports and output files."""


def has_stage(hook: Hook, stage: str) -> bool:
    return getattr(type(hook), stage) is not getattr(Hook, stage)


def get_scalar_attributes(hook: Hook) -> Dict[str, Any]:
    members = {name: inspect.getattr_static(hook, name) for name in dir(hook) if not hasattr(Hook, name)}
    return {name: value for name, value in members.items() if name[0] != "_" and isinstance(value, _SCALAR_TYPES)}
