"""Maintains `Run.absolute_gradient`, from the trainer's statistics or else from gs_addons' rasterizer."""

from typing import Any, Optional

from torch import Tensor

from ..common.errors import require
from ..core.rows import ABSOLUTE_GRADIENT_KEY
from ..core.training_state import get_hook_name
from ..rasterizer.function import ABSOLUTE_GRADIENT_READERS, find_raster_pass
from .events import EventCode
from .hook_dispatcher import HookDispatcher

_SUM_KEY, _COUNT_KEY = "runner.absolute_sum", "runner.absolute_count"
_MAX_MISSED_FRAME_COUNT = 10  # the trainer's rasterizer is replaced only after a few comparisons


class AbsoluteGradient:
    def __init__(self, dispatcher: HookDispatcher) -> None:
        self._dispatcher, self._model, self._rows = dispatcher, dispatcher.model, dispatcher.rows
        self._missed_frame_count, self._has_recorded = 0, False

    def declare_rows(self) -> None:
        """Call before the hooks' `setup`."""
        if self._dispatcher.hooks and self._model.read_absolute_gradient() is not None:
            self._rows.declare(ABSOLUTE_GRADIENT_KEY, 0.0)

    def start_recording(self) -> None:
        """Call after the hooks' `setup`, where they require the gradient."""
        state = self._dispatcher.state
        if state.absolute_gradient_readers and ABSOLUTE_GRADIENT_KEY not in self._rows:
            self._require_source(state.reports_frames and not self._model.ranks.sharded)
            for key in (ABSOLUTE_GRADIENT_KEY, _SUM_KEY, _COUNT_KEY):
                self._rows.declare(key, 0.0)
            ABSOLUTE_GRADIENT_READERS.add(self)

    def record_frame(self, frame: Any) -> None:
        if _SUM_KEY not in self._rows:
            return
        raster_pass = find_raster_pass(frame[1], self._model.count)
        if raster_pass is not None and raster_pass.absolute_gradient is not None:
            self._missed_frame_count, self._has_recorded = 0, True
            self._rows[_SUM_KEY].add_(raster_pass.absolute_gradient.nan_to_num(0, 0))
            self._rows[_COUNT_KEY].add_(raster_pass.radii > 0)
        else:
            self._missed_frame_count += 1
            if self._missed_frame_count == _MAX_MISSED_FRAME_COUNT:
                self._require_source(self._has_recorded)
                self._disable_readers()

    def stop_recording(self) -> None:
        ABSOLUTE_GRADIENT_READERS.discard(self)

    def close_interval(self, gradient: Optional[Tensor]) -> None:
        """Copy the mean since the last densification, because the trainer resets it before the later stages."""
        if _SUM_KEY in self._rows:
            gradient = self._rows[_SUM_KEY] / self._rows[_COUNT_KEY].clamp(min=1)
            self._rows.reset(_SUM_KEY, _COUNT_KEY)
        elif gradient is None and ABSOLUTE_GRADIENT_KEY in self._rows:
            gradient = self._model.read_absolute_gradient()
        if gradient is not None and ABSOLUTE_GRADIENT_KEY in self._rows:
            ranks = self._model.ranks
            self._rows[ABSOLUTE_GRADIENT_KEY].copy_(ranks.reduce_mean(gradient) if ranks.replicated else gradient)

    def _disable_readers(self) -> None:
        dispatcher, names = self._dispatcher, self._dispatcher.state.absolute_gradient_readers
        dispatcher.disable_hooks([hook for hook in dispatcher.hooks if get_hook_name(hook) in names])
        cause = "the rasterizer no longer gives an absolute screen gradient"
        dispatcher.event_log.emit_event(EventCode.HOOKS_DISABLED, assumption="gradient", cause=cause, names=names)

    def _require_source(self, has_source: bool) -> None:
        names = " and ".join(self._dispatcher.state.absolute_gradient_readers)
        require(has_source, f"{names} needs a trainer with an absolute screen gradient, or gs_addons' rasterizer")
