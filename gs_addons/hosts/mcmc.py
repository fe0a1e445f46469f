"""The adapter for 3DGS-MCMC, which has no gradient threshold."""

from typing import Any, Callable, Optional

from torch import Tensor

from ..engine.iteration_controller import IterationController
from .inria import InriaHost
from .large_inputs import patch_size_limits
from .sampling import McmcSampler
from .wrapping import wrap_method


class McmcHost(InriaHost):
    limits_densification = True

    @staticmethod
    def supports_model(model: Any) -> bool:
        return all(hasattr(model, name) for name in ("relocate_gs", "add_new_gs", "densification_postfix"))

    def install(self, runner: IterationController) -> None:
        super().install(runner)
        self._sampler = McmcSampler(self)
        wrap_method(self.model, "relocate_gs", self._intercept_relocate)
        wrap_method(self.model, "add_new_gs", self._intercept_add)
        if hasattr(self.model, "_sample_alives"):
            wrap_method(self.model, "_sample_alives", self._intercept_sample)

    def _densify_without_trainer(self, max_count: Optional[int] = None) -> None:
        cap = getattr(self.opt, "cap_max", None) or 0
        if cap > 0:
            self.runner.densification.apply_trainer_cap(cap)
        self.runner.densification.schedule_split(self._sampler.select_by_opacity())

    def _intercept_relocate(self, relocate: Callable[..., Any], dead_mask: Tensor) -> Any:
        self._ensure_iteration_begun()
        return self._sampler.relocate_rows(dead_mask, lambda: relocate(dead_mask=dead_mask))

    def _intercept_add(self, add: Callable[..., Any], cap_max: int) -> Any:
        self._ensure_iteration_begun()
        return self._sampler.add_rows(cap_max, add)

    def _intercept_sample(
        self, sample: Callable[..., Any], probs: Tensor, num: int, alive_indices: Optional[Tensor] = None
    ) -> Any:
        with patch_size_limits(len(probs)):
            return sample(probs=self._sampler.apply_weights(probs, alive_indices), num=num, alive_indices=alive_indices)
