"""The adapters for gsplat's strategies, which have one optimizer per parameter.

A trainer may call its strategy before the optimizer steps, or after them and `zero_grad`. Each step therefore retains
its gradient, and the hooks' stages run inside `step_post_backward`.
"""

import abc
import contextlib
import functools
import inspect
import sys
from typing import Any, Callable, Dict, List, Mapping, Optional, Set, Tuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..common.errors import require
from ..core.hook import Candidates
from ..core.model import convert_to_dense
from ..core.planning import read_schedule
from ..core.primitives import Primitives
from ..core.rows import Column
from ..core.schedule import Schedule
from ..engine.iteration_controller import IterationController
from ..ops.ranking import convert_indices_to_mask
from .base import Host, find_visibility_mask
from .sampling import McmcSampler
from .wrapping import override_attributes, wrap_method

_PARAM_KEYS = {
    "xyz": ["means"],
    "scaling": ["scales"],
    "rotation": ["quats"],
    "opacity": ["opacities"],
    "f_dc": ["sh0", "features_dc"],
    "f_rest": ["shN", "features_rest"],
}
_SOURCE_INDEX_KEY = "gs_addons.origin"


class GsplatHost(Host):
    """Iterations are gsplat's steps, which count from 0. The hooks first run in step 1."""

    has_own_densification = wraps_every_edit = True
    reports_frames = False
    _runs_step_zero: Any = True
    _scene: Any = None  # the `GaussianScene` that gsplat passes after 1.5.3

    def __init__(
        self,
        strategy: Any,
        params: Mapping[str, Tensor],
        optimizers: Mapping[str, Optimizer],
        names: Optional[Mapping[str, str]],
        distributed: Optional[str],
        scene_scale: Optional[float],
    ) -> None:
        self.strategy, self.params, self.optimizers = strategy, params, optimizers
        self.state: Dict[str, Any] = {}
        self._scene_scale = scene_scale
        self._gradients: Dict[str, Optional[Tensor]] = {}
        self._stepped_rows: Optional[Tensor] = None
        self._pending_fields: Set[str] = set()
        keys = {name: next((key for key in known if key in params), known[0]) for name, known in _PARAM_KEYS.items()}
        keys.update(names or {})
        require(keys["xyz"] in optimizers, f"there is no optimizer for {keys['xyz']!r}, only for {list(optimizers)}")
        super().__init__(optimizers[keys["xyz"]], None, None, keys, distributed)
        for key, optimizer in self._get_named_optimizers().items():
            require(
                optimizer.param_groups[0]["params"][0] is params[key],
                f"the optimizer of {key!r} does not hold params[{key!r}]; build it after loading the model",
            )

    def _get_named_optimizers(self) -> Dict[str, Optimizer]:
        return {key: optimizer for key, optimizer in self.optimizers.items() if key in self.params}

    def _get_optimizers(self) -> List[Optimizer]:
        return list(self._get_named_optimizers().values())

    def _get_parameters(self) -> List[Tensor]:
        return list(self.params.values())

    def _find_group(self, field: str) -> Optional[Dict[str, Any]]:
        key = self._names[field]
        if key not in self.params:
            return None
        frozen = {"params": [self.params[key]], "lr": 0}
        return self.optimizers[key].param_groups[0] if key in self.optimizers else frozen

    def _get_group_names(self) -> List[Any]:
        return list(self.params.keys())

    def columns(self) -> List[Column]:
        scene_tensors = [] if self._scene is None else [self._scene.component_index, *self._scene.signal.values()]
        return [*super().columns(), *map(Column, scene_tensors)]

    def get_gradient(self, field: str) -> Optional[Tensor]:
        gradient = self._gradients.get(field)
        return None if gradient is None or len(gradient) != self.count else convert_to_dense(gradient)

    def scene_extent(self) -> float:
        return float(self._scene_scale or super().scene_extent())

    def schedule(self, iterations: Optional[int]) -> Schedule:
        return read_schedule(self.strategy, max(1, Schedule.create_default(iterations or 0).iterations - 1))

    def install(self, runner: IterationController) -> None:
        self._wrap_state_dict()
        for field, key in self._names.items():
            if key in self.optimizers:
                wrap_method(self.optimizers[key], "step", functools.partial(self._intercept_field_step, field))
            if key in self.optimizers and field in Primitives._fields:
                # Zeroing in place would overwrite the retained gradient.
                wrap_method(self.optimizers[key], "zero_grad", lambda zero_grad, *_, **__: zero_grad(set_to_none=True))
        self._signature = inspect.signature(self.strategy.step_post_backward)
        wrap_method(self.strategy, "step_post_backward", self._intercept_post_backward)

    def _intercept_field_step(self, field: str, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if field not in self._pending_fields:  # the hooks are called once, before the first optimizer's step
            self._pending_fields = set(self._names)
            self._gradients = {name: self.get_parameter(name).grad for name in Primitives._fields}
            self._extra_gradients = self.runner.collect_extra_gradients()
            self._lr_factors = self.runner.collect_lr_factors()
        self._pending_fields.remove(field)
        if field in self._extra_gradients:
            self._add_gradients({field: self._extra_gradients.pop(field)}, self.optimizers[self._names[field]])
        gradient = self.get_parameter(field).grad
        if field in Primitives._fields:
            self._gradients[field] = gradient
        if field == "means":
            self._stepped_rows = find_visibility_mask(*args, **kwargs)
            if gradient is not None and gradient.is_sparse:  # SparseAdam updates the rows that have a gradient
                self._stepped_rows = convert_indices_to_mask(gradient._indices()[0], self.count)  # coalesce() blocks
        lr_factors = {field: self._lr_factors[field]} if field in self._lr_factors else {}
        return self._run_step(self.optimizers[self._names[field]], lr_factors, step, *args, **kwargs)

    def _intercept_post_backward(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        arguments = self._signature.bind(*args, **kwargs).arguments
        require(arguments["params"] is self.params, "step_post_backward received different params than attach")
        self.state, self._scene, step = arguments["state"], arguments.get("scene"), arguments["step"]
        require(
            self._scene is None or len(self._scene.component_index) == self.count,
            "attach pruned the model to max_gaussians before it received scene=; build the scene after attach",
        )
        if 0 <= getattr(self.strategy, "noise_injection_stop_iter", -1) <= step:
            self.runner.stop_noise()
        if step == 0:
            if self._runs_step_zero:
                original(**arguments)
            return
        self.runner.begin_iteration(step)
        self.runner.after_update(self._stepped_rows, None)
        self._gradients, self._stepped_rows, self._pending_fields = {}, None, set()
        densification = self.runner.densification
        # The strategy refines at the multiples of `refine_every` after `refine_start_iter`.
        interval = int(step) if densification.is_due else sys.maxsize
        planned = {"refine_start_iter": 0, "refine_every": interval} if densification.is_planned else {}
        with override_attributes(self.strategy, **planned):
            self._call_strategy(original, dict(arguments))
        self.runner.end_iteration(step)

    @abc.abstractmethod
    def _call_strategy(self, original: Callable[..., None], arguments: Dict[str, Any]) -> None:
        """Call the strategy's original `step_post_backward`."""


class DefaultStrategyHost(GsplatHost):
    @staticmethod
    def supports_model(model: Any) -> bool:
        return hasattr(model, "_grow_gs") and hasattr(model, "step_post_backward")

    @property
    def _runs_step_zero(self) -> bool:
        return self.runner.densification.allows_opacity_reset  # gsplat 1.4.0 resets opacities at step 0

    def _get_model_tensors(self) -> Dict[str, Tensor]:
        return {name: value for name, value in self.state.items() if isinstance(value, Tensor)}

    def read_absolute_gradient(self) -> Optional[Tensor]:
        return self._compute_mean_gradient() if self.strategy.absgrad else None

    def _compute_mean_gradient(self) -> Tensor:
        if self.state.get("grad2d") is None:  # before the first step
            return torch.zeros(self.count, device=self.device)
        return self.state["grad2d"] / self.state["count"].clamp(min=1)

    def install(self, runner: IterationController) -> None:
        super().install(runner)
        # The pause also follows step 0. Splatfacto sets it to the image count plus one interval.
        pause, interval = self.strategy.pause_refine_after_reset, self.strategy.refine_every
        runner.densification.pause_end = pause if pause + -pause % interval < self.strategy.reset_every else 0
        wrap_method(self.strategy, "_grow_gs", self._intercept_grow)
        wrap_method(self.strategy, "_prune_gs", self._intercept_prune)

    def _call_strategy(self, original: Callable[..., None], arguments: Dict[str, Any]) -> None:
        self._reset_every = self.strategy.reset_every
        if not self.runner.densification.is_growing:
            return
        no_reset = {"reset_every": sys.maxsize, "pause_refine_after_reset": 0}
        with override_attributes(self.strategy, **({} if self.runner.densification.allows_opacity_reset else no_reset)):
            original(**arguments)

    @torch.no_grad()
    def _intercept_grow(
        self, _: Any, params: Any, optimizers: Any, state: Dict[str, Any], step: int, **options: Any
    ) -> Tuple[int, int]:
        from gsplat.strategy.ops import duplicate, split

        runner, strategy, rows = self.runner, self.strategy, self.runner.run.rows
        if self.ranks.replicated:  # gsplat's split and prune read this state too
            state.update({name: self.ranks.reduce_mean(values) for name, values in self._get_model_tensors().items()})
        runner.before_densify()
        mean_grad2d = self._compute_mean_gradient()
        is_high_gradient = mean_grad2d > strategy.grow_grad2d
        uses_radii = step < strategy.refine_scale2d_stop_iter
        is_wide = state["radii"] > strategy.grow_scale2d if uses_radii else torch.zeros_like(is_high_gradient)
        gradient = (mean_grad2d / strategy.grow_grad2d).nan_to_num_(0, 0)
        runner.choose(Candidates(is_high_gradient | is_wide, torch.maximum(gradient, is_wide.float()), gradient))
        is_small = self.get_primitives().scales.amax(1) <= strategy.grow_scale3d * state["scene_scale"]
        to_split = runner.chosen & (is_wide | ~is_small)
        # gsplat both clones and splits a row that meets all three tests, but a limit allows one new row per selection.
        to_clone = runner.chosen & is_small & (~is_wide | (is_high_gradient & (runner.run.budget is None)))
        clone_count, split_count = int(to_clone.sum()), int(to_split.sum())
        if clone_count:
            duplicate(params, optimizers, state, to_clone, **options)
            rows.follow_append(clone_count)
        if split_count:
            to_split = torch.cat([to_split, to_split.new_zeros(clone_count)])
            with self.sync_rng():
                split(params, optimizers, state, to_split, strategy.revised_opacity, **options)
            rows.follow_prune(to_split)
            rows.follow_append(2 * split_count)
        return clone_count, split_count

    def _intercept_prune(
        self, prune: Callable[..., int], params: Any, optimizers: Any, state: Any, *args: Any, **kwargs: Any
    ) -> int:
        row_count = self.count
        state[_SOURCE_INDEX_KEY] = torch.arange(row_count, device=self.device)  # gsplat prunes every tensor in `state`
        try:
            # gsplat prunes large rows only after step `reset_every`. A hook that replaces densification splits them.
            reset_every = sys.maxsize if self.runner.densification.is_replaced else self._reset_every
            with override_attributes(self.strategy, reset_every=reset_every):
                pruned_count = prune(params, optimizers, state, *args, **kwargs)
        finally:
            kept_indices = state.pop(_SOURCE_INDEX_KEY)
        self.runner.run.rows.follow_prune(~convert_indices_to_mask(kept_indices, row_count))
        return pruned_count


class McmcStrategyHost(GsplatHost):
    @staticmethod
    def supports_model(model: Any) -> bool:
        return hasattr(model, "_relocate_gs") and hasattr(model, "step_post_backward")

    @property
    def noise_lr(self) -> float:  # type: ignore[override]
        return self.strategy.noise_lr

    def install(self, runner: IterationController) -> None:
        super().install(runner)
        self._sampler = McmcSampler(self)
        wrap_method(self.strategy, "_relocate_gs", self._intercept_relocate)
        wrap_method(self.strategy, "_add_new_gs", self._intercept_add)

    def _call_strategy(self, original: Callable[..., None], arguments: Dict[str, Any]) -> None:
        if not self.runner.adds_noise:
            with self.sync_rng():
                original(**arguments)
        elif arguments["step"] in self.runner.run.schedule.densifications:
            original(**{**arguments, "lr": 0.0})  # the strategy's noise is proportional to lr

    def _override_sampling(self, rows: Optional[Tensor]) -> contextlib.AbstractContextManager:
        from gsplat.strategy import ops

        sample, apply_weights = ops._multinomial_sample, self._sampler.apply_weights
        return override_attributes(
            ops, _multinomial_sample=lambda probs, *a, **k: sample(apply_weights(probs, rows), *a, **k)
        )

    def _intercept_relocate(self, relocate: Callable[..., int], *args: Any, **kwargs: Any) -> int:
        is_dead = self.get_primitives().opacities <= self.strategy.min_opacity

        def relocate_dead_rows() -> int:
            with self._override_sampling(~is_dead):
                return 0 if bool(is_dead.all()) else relocate(*args, **kwargs)

        return self._sampler.relocate_rows(is_dead, relocate_dead_rows)

    def _intercept_add(self, add: Callable[..., int], *args: Any, **kwargs: Any) -> int:
        def add_up_to(cap: int) -> int:
            with self._override_sampling(None), override_attributes(self.strategy, cap_max=cap):
                added_count = add(*args, **kwargs)
            self.runner.run.rows.follow_append(added_count)
            return added_count

        return self._sampler.add_rows(self.strategy.cap_max, add_up_to)
