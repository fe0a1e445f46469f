"""The base adapter, for a trainer that has only an optimizer and possibly a model with per-row buffers."""

import contextlib
from functools import partial
from typing import Any, Callable, Dict, Iterator, Mapping, Optional

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..common.errors import AddonsError
from ..core.hook import Candidates
from ..core.planning import read_schedule
from ..core.schedule import Schedule
from ..engine.iteration_controller import IterationController
from ..hooks.kernel_fusion import ADAM_STEPS, KernelFusion
from .densification_diff import ABSOLUTE_SUM_NAME, STATISTIC_NAMES, Snapshot
from .densification_tracker import DensificationTracker
from .fused_adam import fuse_adam_step
from .introspection import IntrospectedTensors
from .wrapping import wrap_method

_DEFAULT_GRADIENT_THRESHOLD = 2e-4
_SH_DEGREE_NAMES = "active_sh_degree", "max_sh_degree"


def find_visibility_mask(*args: Any, **kwargs: Any) -> Optional[Tensor]:
    """Sparse optimizers are called as step(visible, N) or step(visible)."""
    return next((argument for argument in (*args, *kwargs.values()) if isinstance(argument, Tensor)), None)


class Host(IntrospectedTensors):
    """Wraps a trainer's methods so that they call the stages of `runner`."""

    runner: IterationController  # set before `install`
    has_own_densification = False  # otherwise the hooks densify on the schedule
    skips_last_step = False
    wraps_every_edit = False  # otherwise a `DensificationTracker` detects the remaining edits
    limits_densification = False  # whether the adapter applies the budget during the trainer's densification
    noise_lr: Optional[float] = None  # set if the trainer delegates its position noise to a hook
    reports_frames = True  # false under `with_hooks`, where the optimizer step is the whole iteration
    fusion: Optional[KernelFusion] = None
    sh_interval: Optional[int] = None  # the hooks' SH warm-up

    @staticmethod
    def supports_model(model: Any) -> bool:
        return True

    def __init__(
        self,
        optimizer: Optimizer,
        model: Any = None,
        opt: Any = None,
        names: Optional[Mapping[str, str]] = None,
        distributed: Optional[str] = "independent",
    ) -> None:
        self.opt = opt
        self._tracker: Optional[DensificationTracker] = None
        self._lr_factors: Mapping[str, float] = {}
        super().__init__(optimizer, model, names, distributed)

    @property
    def has_screen_gradients(self) -> bool:
        return self.has_own_densification or all(hasattr(self.model, name) for name in STATISTIC_NAMES)

    @property
    def _gradient_threshold(self) -> float:
        return getattr(self.opt, "densify_grad_threshold", _DEFAULT_GRADIENT_THRESHOLD)

    def read_absolute_gradient(self) -> Optional[Tensor]:
        return Snapshot(self).compute_absolute_gradient()

    def schedule(self, iterations: Optional[int]) -> Schedule:
        iterations = getattr(self.opt, "iterations", None) if iterations is None else iterations
        if iterations is None:
            raise AddonsError("the iteration count is unknown; pass iterations=, or opt= with an `iterations` field")
        return read_schedule(self.opt, iterations)

    def install(self, runner: IterationController) -> None:
        """Wrap the trainer's methods."""
        self._wrap_optimizers()

    def sync_rng(self) -> contextlib.AbstractContextManager:
        """Enter this around the trainer's random splits, so that replicas stay identical."""
        run = self.runner.run
        return self.ranks.sync_rng(run.generator.initial_seed() + run.iteration)

    def adopt_optimizer_state(self, step_count: Optional[int] = None) -> None:
        self._tracker = None  # releases the old tensors, so that an edit can free them
        self.runner.adopt_optimizer_state(step_count)
        if not self.wraps_every_edit:
            self._tracker = DensificationTracker(self, self.runner, self._gradient_threshold, self.limits_densification)
            self._tracker.take_snapshot()

    def begin_iteration(self, iteration: int, frame: Any = None) -> None:
        self.sync_with_trainer()
        self.runner.begin_iteration(iteration, frame)

    def end_iteration(self, iteration: int) -> None:
        runner, densification, tracker = self.runner, self.runner.densification, self._tracker
        self.sync_with_trainer()
        if tracker is not None:
            tracker.end_iteration()
        if (densification.is_planned or not self.has_own_densification) and densification.is_due:
            was_densified = runner.run.densified
            runner.before_densify()
            if (densification.is_hook_driven or densification.is_planned) and not was_densified:
                self._densify_without_trainer()
        runner.end_iteration(iteration)
        self._advance_sh_degree(iteration + 1)
        if tracker is not None:
            tracker.take_snapshot()

    def sync_with_trainer(self) -> None:
        """Detect changes that the trainer made to its rows or its optimizer outside the wrapped methods."""
        optimizer = getattr(self.model, "optimizer", None)
        if self.reports_frames and isinstance(optimizer, Optimizer) and optimizer is not self.optimizer:
            self.optimizer = optimizer
            self._wrap_optimizers()
        if self._tracker is not None:
            self._tracker.sync_rows()

    def _densify_without_trainer(self, max_count: Optional[int] = None) -> None:
        """Select by screen-space gradient and reset the statistics."""
        zeros = torch.zeros(self.count, device=self.device)
        gradient = Snapshot(self).compute_gradient(self._gradient_threshold) if self.has_screen_gradients else None
        for name in (*STATISTIC_NAMES, ABSOLUTE_SUM_NAME):
            getattr(self.model, name, zeros).zero_()
        priority = zeros if gradient is None else gradient
        self.runner.densification.schedule_split(Candidates(priority >= 1, priority, gradient), 0, max_count)

    def _advance_sh_degree(self, iteration: int) -> None:
        """Raise 3DGS's `active_sh_degree` to the hooks' warm-up for `iteration`, if the trainer's is slower."""
        model = self.model
        if self.sh_interval and all(isinstance(getattr(model, name, None), int) for name in _SH_DEGREE_NAMES):
            degree = min(model.max_sh_degree, iteration // self.sh_interval)
            model.active_sh_degree = max(model.active_sh_degree, degree)

    def _ensure_iteration_begun(self) -> None:
        """Under `with_hooks` an iteration begins at its densification, or else at its optimizer step."""
        if not (self.reports_frames or self.runner.is_in_iteration):
            self.begin_iteration(self.runner.run.iteration + 1)

    def _wrap_optimizers(self) -> None:
        for other in self._get_optimizers():
            wrapper = self._intercept_step if other is self.optimizer else partial(self._intercept_other_step, other)
            wrap_method(other, "step", wrapper)
        self._wrap_state_dict()

    def _wrap_state_dict(self) -> None:
        wrap_method(self.optimizer, "state_dict", self._intercept_state_dict)
        wrap_method(self.optimizer, "load_state_dict", self._intercept_load_state_dict)

    def _intercept_step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        runner = self.runner
        self.sync_with_trainer()
        if self._tracker is not None:
            self._tracker.prepare_step()
        # A closure computes the gradients inside the step.
        if callable(kwargs.get("closure")):
            kwargs["closure"] = partial(self._call_closure, kwargs["closure"])
        elif args and callable(args[0]):
            args = partial(self._call_closure, args[0]), *args[1:]
        else:
            self._add_gradients(runner.collect_extra_gradients(), self.optimizer)
        self._lr_factors = runner.collect_lr_factors()
        result = self._run_step(self.optimizer, self._lr_factors, step, *args, **kwargs)
        self._ensure_iteration_begun()
        runner.after_update(find_visibility_mask(*args, **kwargs), getattr(self.optimizer, "found_inf", None))
        if not self.reports_frames:
            self.end_iteration(runner.run.iteration)
            if self.skips_last_step and runner.run.iteration == runner.run.schedule.iterations - 1:
                runner.finish_run()
        return result

    def _intercept_other_step(self, optimizer: Optimizer, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A secondary optimizer uses the learning rate factors of the main optimizer's latest step."""
        return self._run_step(optimizer, self._lr_factors, step, *args, **kwargs)

    def _run_step(
        self, optimizer: Optimizer, lr_factors: Mapping[str, float], step: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        """Call the optimizer's own `step` with the hooks' learning rates, on the fused kernel if requested."""
        with self._scale_learning_rates(lr_factors):
            if self.fusion is None or not self.fusion.adam or args or kwargs:  # a closure computes gradients later
                return step(*args, **kwargs)
            is_sparse = self.fusion.visible_only and optimizer is self.optimizer
            gradient = self.get_gradient("opacity_logits") if is_sparse else None
            row_mask = None if gradient is None or gradient.is_sparse else gradient.view(-1) != 0
            with fuse_adam_step(optimizer, row_mask) as is_fused:
                self.runner.run.count(self.fusion, ADAM_STEPS, is_fused and optimizer is self.optimizer)
                return step()

    def _call_closure(self, closure: Callable[[], Any]) -> Any:
        loss = closure()
        self._add_gradients(self.runner.collect_extra_gradients(), self.optimizer)
        return loss

    @torch.no_grad()
    def _add_gradients(self, extra_gradients: Mapping[str, Tensor], optimizer: Optimizer) -> None:
        """A parameter without a gradient has just been replaced, and is not stepped in this iteration."""
        scale = getattr(optimizer, "grad_scale", None)  # GradScaler lets a fused optimizer unscale the gradients
        for field, extra in extra_gradients.items():
            parameter = self.get_parameter(field)
            extra = self.select_stored_columns(field, extra)
            gradient, extra = parameter.grad, (extra if scale is None else extra * scale).reshape(parameter.shape)
            if gradient is not None and gradient.is_sparse:
                # coalesce() blocks on a GPU, so a row's extra gradient is divided among its duplicate entries.
                rows, values = gradient._indices()[0], gradient._values()
                entry_counts = torch.zeros_like(extra).index_add_(0, rows, torch.ones_like(values, dtype=extra.dtype))
                values.add_(extra[rows] / entry_counts[rows])
            elif gradient is not None:
                gradient.add_(extra)

    @contextlib.contextmanager
    def _scale_learning_rates(self, factors: Mapping[str, float]) -> Iterator[None]:
        """The factors apply to one step only, so that schedulers and checkpoints see the trainer's learning rates."""
        groups = [(self._find_group(field), factor) for field, factor in factors.items()]
        originals = [(group, group["lr"], factor) for group, factor in groups if group is not None]
        try:
            for group, lr, factor in originals:
                group["lr"] = lr * factor
            yield
        finally:
            for group, lr, _ in originals:
                group["lr"] = lr

    def _intercept_state_dict(self, get_state_dict: Callable[[], Dict[str, Any]]) -> Dict[str, Any]:
        state_dict = get_state_dict()
        self.runner.save_hook_state(state_dict)
        return state_dict

    def _intercept_load_state_dict(self, load: Callable[..., None], state_dict: Dict[str, Any]) -> None:
        load(state_dict)
        # Without hook state, Adam's step count is the only record of the iteration.
        self.adopt_optimizer_state(int(self._get_state(self.get_parameter("means")).get("step", 0)))
