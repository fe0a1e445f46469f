"""Fails a steady-state iteration in which gs_addons makes a device-to-host read, which forces a synchronization."""

import sys
import traceback
from pathlib import Path

import torch

from gs_addons.engine.hook_dispatcher import HookDispatcher
from gs_addons.engine.iteration_controller import IterationController
from gs_addons.engine.trainer_checks import TrainerValidator

_PACKAGE_DIRECTORY = str(Path(sys.modules["gs_addons"].__file__).parent)
_SKIPPED_DIRECTORIES = str(Path(torch.__file__).parent), str(Path(__file__).parent)
# The emulated extensions and the optimizer step belong to the trainer.
_TRAINER_DIRECTORIES = (
    str(Path(_PACKAGE_DIRECTORY, "cuda_emulation")),
    str(Path(torch.optim.__file__).parent),
)
_EXEMPT_FUNCTIONS = {
    "_run_parity_test",  # once per kernel
    "_start_readback",  # once per render
    "_compare_rasterizers",  # at growing intervals
    "_measure_psnrs",  # six times per run
    "_check_encodings",  # once per densification interval
    "_show_loss",  # on progress bar updates
}


class DeviceReadDetector:
    """Steady-state iterations exclude the first, and any that densifies, applies an edit or checks render parity."""

    def __init__(self, monkeypatch):
        self.steady_iteration_count, self._reads, self._is_exempt = 0, [], True
        for owner, name in (
            (IterationController, "adopt_optimizer_state"),
            (IterationController, "before_densify"),
            (HookDispatcher, "commit_edits"),
            (TrainerValidator, "_check_rendering"),
            (TrainerValidator, "_check_pass_reuse"),
        ):
            monkeypatch.setattr(owner, name, self._wrap_as_exempt(getattr(owner, name)))
        end_iteration = IterationController.end_iteration

        def end_iteration_and_check(runner, iteration):
            end_iteration(runner, iteration)
            reads, is_exempt, self._reads, self._is_exempt = self._reads, self._is_exempt, [], False
            # Shards exchange counts at interval boundaries, for the summary, and to reach `final_count`.
            schedule = runner.run.schedule
            is_interval_boundary = (iteration + 1) % schedule.interval < 2 or iteration == schedule.iterations
            is_resizing = runner.run.final_count is not None and iteration >= schedule.growth_end
            is_exempt |= (is_interval_boundary or is_resizing) and torch.distributed.is_initialized()
            self.steady_iteration_count += not is_exempt
            assert is_exempt or not reads, f"iteration {iteration} read from the GPU: {', '.join(reads)}"

        monkeypatch.setattr(IterationController, "end_iteration", end_iteration_and_check)

    def _wrap_as_exempt(self, method):
        def call_and_exempt(*args, **kwargs):
            self._is_exempt = True
            return method(*args, **kwargs)

        return call_and_exempt

    def record_read(self, name):
        stack = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
        if any(
            f.f_code.co_name in _EXEMPT_FUNCTIONS or f.f_code.co_filename.startswith(_TRAINER_DIRECTORIES)
            for f in stack
        ):
            return
        if any(
            f.f_code.co_name == "_render_background" and f.f_locals["self"]._black_background is None for f in stack
        ):
            return  # once per run
        frame = next(frame for frame in stack if not frame.f_code.co_filename.startswith(_SKIPPED_DIRECTORIES))
        path = frame.f_code.co_filename
        if path.startswith(_PACKAGE_DIRECTORY):
            self._reads.append(f"{name} at {Path(path).name}:{frame.f_lineno}")
