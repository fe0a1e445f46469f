"""Runs the stages of an iteration as the trainer reaches them."""

import dataclasses
from typing import Any, Callable, Dict, Iterable, List, Optional, Sequence, Set

from torch import Tensor
from torch.optim import SparseAdam

from ..common.errors import AddonsError, require
from ..core import Candidates, Hook, Primitives, Run
from ..rasterizer.offsets import RENDER_OFFSETS, wrap_imported_rasterizers
from .checkpoint import HookCheckpoint
from .count_enforcer import CountEnforcer
from .densification import Densification
from .divergence import DivergenceMonitor
from .events import Event, EventCode, format_event
from .hook_dispatcher import HookDispatcher
from .iteration_selector import IterationSelector
from .row_state import RowState
from .run_record import RunRecorder
from .tensors import GROUP_NAMES
from .trainer_checks import TrainerValidator


class AdapterRun(Run):
    rows: RowState  # adds the `follow_*` methods


class IterationController:
    """An adapter's `runner`. Adapters use only the public members of this class and of `Densification`."""

    def __init__(
        self, dispatcher: HookDispatcher, recorder: RunRecorder, final_count_hook: Hook, splitter: Hook, writer: Any
    ) -> None:
        self._dispatcher, self._recorder, self._writer = dispatcher, recorder, writer
        self._state, self._model, self._log = dispatcher.state, dispatcher.model, dispatcher.event_log
        self._enforcer = CountEnforcer(dispatcher, final_count_hook)
        self._validator, self._checkpoint = TrainerValidator(dispatcher), HookCheckpoint(dispatcher, recorder)
        self._divergence_monitor = DivergenceMonitor(dispatcher)
        self.densification = Densification(dispatcher, splitter)
        self.run = AdapterRun(self._state, self._model, dispatcher.run.renderer, dispatcher.rows)
        self.is_in_iteration = False
        self.finish_callbacks: List[Callable[[], None]] = [self.densification.absolute_gradient.stop_recording]
        self._is_budget_unchecked = True
        self._active_hook_names: Set[str] = set()  # the hooks that affect the current optimizer step

    @property
    def adds_noise(self) -> bool:
        return self._state.noise_lr is not None and any(hook.replaces_noise for hook in self._dispatcher.hooks)

    @property
    def chosen(self) -> Tensor:
        """[N] bool, the rows that the trainer must densify now."""
        return self.densification.get_trainer_selection()

    def stop_noise(self) -> None:
        self._state.noise_lr = self._state.noise_lr and 0.0

    def initialize_hooks(self) -> None:
        self.densification.absolute_gradient.declare_rows()
        self._dispatcher.initialize_hooks()
        self.densification.declare_rows()
        self.densification.absolute_gradient.start_recording()
        if self._dispatcher.get_hooks("render_offsets"):
            wrap_imported_rasterizers()

    def create_selector(self, step_count: int, named_iterations: Iterable[int]) -> IterationSelector:
        """Shorten the run to `step_count` steps, at the iterations that the result selects."""
        state = self._state
        state.schedule = dataclasses.replace(state.schedule, stride=state.schedule.iterations / step_count)
        return IterationSelector(state.schedule, named_iterations)

    def rescale_progress(self, start: int) -> int:
        return self._checkpoint.rescale_progress(start)

    def adopt_optimizer_state(self, step_count: Optional[int] = None) -> None:
        """Call after the model and its optimizer are built or restored."""
        self.run.rows.reinitialize_rows(self._model.count)
        self._state.start_count = self._model.get_global_count()
        self._checkpoint.read_state(self._model.optimizer, step_count)
        self._recorder.is_finished, self._is_budget_unchecked = False, True
        if not self._enforcer.can_score:  # scoring waits for the first step, when the trainer can render
            self._enforcer.enforce_budget()
        self._update_render_offsets()

    def save_hook_state(self, optimizer_state: Dict[str, Any]) -> None:
        self._checkpoint.write_state(optimizer_state)
        self._recorder.record_checkpoint()

    def discard_hook_state(self) -> None:
        self._checkpoint.discard_state(self._model.optimizer)

    def set_checkpoint_note(self, note: str) -> None:
        self._checkpoint.note = note

    def begin_iteration(self, iteration: int, frame: Any = None) -> None:
        self._checkpoint.resume_run(iteration)
        has_rows = self._model.count or self._model.ranks.sharded
        require(has_rows, "the model has no Gaussians left; check the scene's scale, poses and masks")
        self.run.rows.check_row_count(self._model.count)
        self._state.iteration, self._state.frame, self.is_in_iteration = iteration, frame, True
        self._recorder.start_timer()
        if iteration == self._state.schedule.iterations:
            self._recorder.stop_timer()  # before the trainer evaluates and saves the model
        if frame and iteration % self._state.schedule.interval == 0:
            self.run.renderer.refresh_views(frame[0])
        try:
            self._validator.validate_after_backward()
            self.run.renderer.current_frame = frame
            self.densification.absolute_gradient.record_frame(frame)
            self._dispatcher.call_hooks("after_backward")
        finally:
            self._state.frame = self.run.renderer.current_frame = None
            RENDER_OFFSETS.pop(self, None)

    def before_densify(self, absolute_gradient: Optional[Tensor] = None) -> None:
        """Pass `absolute_gradient` [N] if the trainer has already reset its statistics."""
        self.densification.begin_densification(absolute_gradient)

    def choose(self, candidates: Candidates) -> None:
        """Set `chosen` from the trainer's `candidates`, the hooks' selections and the count limits."""
        self.densification.select_rows(candidates)

    def collect_extra_gradients(self) -> Dict[str, Tensor]:
        sums: Dict[str, Tensor] = {}
        for hook_name, gradients in self._dispatcher.call_hooks("extra_gradients"):
            for field, gradient in gradients.items():
                _require_field(hook_name, "extra_gradients", field, Primitives._fields)
                shape = list(getattr(self._model.get_primitives(), field).shape)
                message = f"{hook_name}'s gradient of {field} must have shape {shape}, not {list(gradient.shape)}"
                require(list(gradient.shape) == shape, message)
                self._active_hook_names.add(hook_name)
                sums[field] = sums.get(field, 0) + gradient.nan_to_num(0, 0, 0)
        return sums

    def collect_lr_factors(self) -> Dict[str, float]:
        products: Dict[str, float] = {}
        for hook_name, factors in self._dispatcher.call_hooks("learning_rates"):
            for field, factor in factors.items():
                _require_field(hook_name, "learning_rates", field, list(GROUP_NAMES))
                self._active_hook_names.add(hook_name)
                products[field] = products.get(field, 1.0) * factor
        return products

    def after_update(self, stepped_rows: Optional[Tensor], found_inf: Optional[Tensor]) -> None:
        """`found_inf` is GradScaler's device tensor, which is nonzero if a fused optimizer skipped this step."""
        is_aligned = stepped_rows is not None and len(stepped_rows) == self._model.count
        self._state.stepped_rows = stepped_rows if is_aligned else None
        self._state.is_bias_corrected = not is_aligned or isinstance(self._model.optimizer, SparseAdam)
        for hook_name, offsets in self._dispatcher.call_hooks("after_update"):
            for field, offset in ({"means": offsets} if isinstance(offsets, Tensor) else offsets).items():
                _require_field(hook_name, "after_update", field, ("means", "log_scales"))
                self._model.add_offsets(field, offset if found_inf is None else offset * (found_inf == 0))
            self._active_hook_names.add(hook_name)
        while self._active_hook_names:
            self._state.increment_counter(self._active_hook_names.pop(), "steps", 1)

    def end_iteration(self, iteration: int) -> None:
        state, schedule = self._state, self._state.schedule
        self.run.rows.check_row_count(self._model.count)
        self._record_count()  # the peak is often just before a hook prunes
        commit_count = self._dispatcher.commit_count
        self.densification.detect_missed_densification()
        if iteration < schedule.iterations:
            # Not in the last iteration, where a trainer such as Compact-3DGS re-encodes its model for saving.
            self._validator.validate_before_edits()
            self.densification.apply_pending_split()
            self._run_edit_stage("after_step")
        if iteration == schedule.iterations - 1:
            self._run_edit_stage("final_edit")
        # Counting a sharded model synchronizes all ranks, so it is skipped where the count is unlikely to have grown.
        is_interval_end = iteration % schedule.interval == 0
        if self._is_budget_unchecked or state.densified or is_interval_end or not self._model.ranks.sharded:
            self._enforcer.enforce_budget()
            self._is_budget_unchecked = False
        if self._dispatcher.commit_count != commit_count:
            self._record_count()
        self.densification.end_densification(iteration)
        self._divergence_monitor.check_iteration(iteration)
        self.is_in_iteration = False
        if iteration < schedule.iterations:
            self._update_render_offsets()
        if iteration == schedule.iterations and not self._recorder.is_finished:
            self.finish_run()
        elif is_interval_end:
            self._write_scalars()

    def _update_render_offsets(self) -> None:
        results = self._dispatcher.call_hooks("render_offsets")
        self._active_hook_names.update(hook_name for hook_name, _ in results)
        if results:
            RENDER_OFFSETS[self] = self._model.get_parameter("means"), sum(offsets for _, offsets in results)

    def finish_run(self) -> None:
        RENDER_OFFSETS.pop(self, None)
        if self._recorder.is_finished:
            return
        for hook_name, _ in self._dispatcher.collect_edits("finish"):
            self._log.emit_event(EventCode.LATE_EDIT_IGNORED, hook_name)
        self._write_scalars()
        self._enforcer.report_missed_final_count()
        for hook_name, counters in self._state.counters.items():
            if not counters:
                self._log.emit_event(EventCode.HOOK_NEVER_FIRED, hook_name)
        self._log.emit_event(EventCode.RUN_FINISHED, **self._get_summary_details())
        self._recorder.finish_record()
        for callback in self.finish_callbacks:
            callback()

    def format_summary(self) -> str:
        return format_event(Event(EventCode.RUN_FINISHED, None, self._state.iteration, self._get_summary_details()))

    def _get_summary_details(self) -> Dict[str, Any]:
        rank = self._model.ranks.rank if self._model.ranks.sharded else None
        return {"row_count": self._model.count, "rank": rank, "counters": self._state.counters}

    def _run_edit_stage(self, stage: str) -> None:
        self._dispatcher.try_commit_edits(self._dispatcher.collect_edits(stage))
        self._enforcer.enforce_final_count(stage)

    def _record_count(self) -> None:
        if self._state.densified or not self._model.ranks.sharded:
            self._recorder.record_count(self._state.iteration, self._model.get_global_count())

    def _write_scalars(self) -> None:
        row_count, iteration = self._model.get_global_count(), self._state.iteration  # a collective: all ranks call it
        self._recorder.record_count(iteration, row_count)
        if self._writer is not None:
            self._writer.add_scalar("gs_addons/primitives", row_count, iteration)
            for source, counters in self._state.counters.items():
                for name, amount in counters.items():
                    self._writer.add_scalar(f"gs_addons/{source}/{name.replace(' ', '_')}", amount, iteration)


def _require_field(hook_name: str, stage: str, field: str, fields: Sequence[str]) -> None:
    if field not in fields:
        raise AddonsError(f"{hook_name}.{stage} returned the unknown field {field!r}; use {', '.join(fields)}")
