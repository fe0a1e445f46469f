"""The mutable state of a run. The engine writes it, and hooks read it through `Run`."""

from dataclasses import dataclass, field
from typing import Any, Dict, List, Optional, Set, Tuple

import torch
from torch import Tensor

from .schedule import Schedule

GROWTH_ENDED_KEY = "runner.growth_ended"  # in `numbers`, once a hook has pruned at or after `growth_end`


def get_hook_name(hook: Any) -> str:
    """The name under which checkpoints, counters and events record a hook. It also sets the call order."""
    return type(hook).__name__


@dataclass
class TrainingState:
    schedule: Schedule
    extent: float
    generator: torch.Generator  # hooks never use the global generator, which sets the trainer's view order
    # Inputs of `CountPolicy`.
    budget: Optional[int] = None
    final_count: Optional[int] = None
    start_count: int = 0
    ends_growth: bool = False
    # The trainer's capabilities.
    reports_frames: bool = True
    has_screen_gradients: bool = True
    position_decay_end: Optional[int] = None
    initial_position_lr: Optional[float] = None  # unknown for a restored optimizer without a scheduler
    noise_lr: Optional[float] = None
    required_assumptions: Dict[str, Set[str]] = field(default_factory=dict)  # by hook name
    absolute_gradient_readers: List[str] = field(default_factory=list)  # hook names
    failed_assumptions: Set[str] = field(default_factory=set)
    # The current iteration.
    iteration: int = 0
    densified: bool = False
    frame: Optional[Tuple[Any, Tensor, Tensor]] = None  # view, rendered image, ground-truth image
    stepped_rows: Optional[Tensor] = None
    is_bias_corrected: bool = True
    # History.
    previous_densification: int = 0
    numbers: Dict[str, float] = field(default_factory=dict)
    counters: Dict[str, Dict[str, int]] = field(default_factory=dict)  # by source, then by counter name

    @property
    def is_growing(self) -> bool:
        """Whether the trainer may densify. Its own schedule decides unless a hook or the final count needs an end."""
        is_end_enforced = self.ends_growth or self.final_count or GROWTH_ENDED_KEY in self.numbers
        return self.iteration < self.schedule.growth_end or not is_end_enforced

    def increment_counter(self, source: str, name: str, amount: int) -> None:
        counters = self.counters.setdefault(source, {})
        counters[name] = counters.get(name, 0) + int(amount)
