"""The training loop's interface to the hooks."""

import functools
import inspect
from pathlib import Path
from typing import Any, Callable, Dict, Iterable, Iterator, Mapping, Optional, Sequence

import torch
from torch import Tensor

from ..common.errors import require
from ..common.exit_status import set_exit_status
from ..common.log import logger
from ..core import Hook, Renderer
from ..core.composition import sort_and_validate_hooks
from ..core.count_policy import validate_count_limits
from ..core.planning import get_sh_interval, get_step_count, plan_schedule
from ..core.training_state import TrainingState, get_hook_name
from ..engine.checkpoint_flags import serialize_flags
from ..engine.hook_dispatcher import HookDispatcher
from ..engine.iteration_controller import IterationController
from ..engine.iteration_selector import IterationSelector
from ..engine.run_record import DEGRADED_EXIT_STATUS, RunRecorder
from ..hooks import LongAxisSplitter, StagedPruner
from ..hooks.final_count import FinalCount
from ..hooks.kernel_fusion import PACKED_IMAGES, RENDERS, SSIM_CALLS, STATISTICS_UPDATES, KernelFusion
from ..ops import backend
from .base import Host
from .fused_ssim import FusedSsim
from .fused_statistics import UnindexedStatistics
from .options import RunOptions
from .packed_images import pack_images
from .rasterizer_replacement import replace_rasterizer, restore_rasterizer


class Runner:
    """Returned by `attach`. Its `events` is the list of this process's `engine.events.Event` records."""

    def __init__(
        self, create_host: Callable[[Optional[str]], Host], hooks: Sequence[Hook], options: RunOptions
    ) -> None:
        budget, final_count = validate_count_limits(options.max_gaussians, options.final_gaussians)
        hooks, self._is_active = sort_and_validate_hooks(hooks), bool(hooks or budget or final_count)
        host = create_host(options.distributed if self._is_active else "independent")  # without edits, ranks may differ
        schedule = plan_schedule(hooks, host.schedule(options.iterations))
        seed = torch.initial_seed() if options.seed is None else options.seed
        host.sh_interval = get_sh_interval(hooks, schedule.iterations)
        host.fusion = next((hook for hook in hooks if isinstance(hook, KernelFusion)), None)
        state = TrainingState(
            schedule=schedule.reserve_recovery_time() if hooks or final_count else schedule,
            extent=host.scene_extent(),
            generator=torch.Generator().manual_seed(host.ranks.gather_values(seed % 2**63)[0]),
            budget=budget,
            final_count=final_count,
            start_count=host.get_global_count(),
            reports_frames=host.reports_frames,
            has_screen_gradients=host.has_screen_gradients,
            position_decay_end=getattr(options.opt, "position_lr_max_steps", None),
            initial_position_lr=host.get_initial_lr("means"),
            noise_lr=host.noise_lr,
        )
        pruner = next((hook for hook in hooks if isinstance(hook, StagedPruner)), StagedPruner())
        renderer = Renderer(host, options.render, options.views, options.target, options.paint)
        dispatcher = HookDispatcher(hooks, state, host, renderer)
        scene = getattr(options.views, "__self__", None)  # a patched script passes `scene.getTrainCameras`
        self._test_views: Any = getattr(scene, "getTestCameras", list)()
        self._host, self._recorder, directory = host, RunRecorder(dispatcher, seed), options.output_directory
        self._recorder.output_directory = Path(directory) if directory and self._is_active else None
        self._controller = IterationController(
            dispatcher, self._recorder, FinalCount(pruner), LongAxisSplitter(), options.writer
        )
        self.hooks, self.run, self.events = dispatcher.hooks, dispatcher.run, dispatcher.event_log.events
        if self._is_active:
            self._controller.initialize_hooks()
            host.runner = self._controller
            host.install(self._controller)
            host.adopt_optimizer_state()
            if host.has_own_densification and self._controller.densification.is_replaced:
                name, count = get_hook_name(*dispatcher.get_hooks("plan_densification")), len(schedule.densifications)
                logger.info("%s replaces the trainer's densification, and densifies %d times", name, count)
        else:
            self._controller.discard_hook_state()
        restore_rasterizer()  # an earlier run may have stopped without `finish`
        if host.fusion is not None and backend.has_driver(host.device):
            self._install_fusion(host.fusion)

    def _install_fusion(self, fusion: KernelFusion) -> None:
        count_call = functools.partial(self.run.count, fusion)
        if fusion.rasterizer and backend.get_requested_backend() != "torch":
            replace_rasterizer(lambda: count_call(RENDERS))
            self._controller.finish_callbacks.append(restore_rasterizer)
        if fusion.statistics:
            UnindexedStatistics(self._host.model, lambda: count_call(STATISTICS_UPDATES))
        if fusion.images and isinstance(self.run.renderer.views, list):
            packed_count = pack_images([*self.run.renderer.views, *self._test_views], self._host.device)
            if packed_count:
                count_call(PACKED_IMAGES, packed_count)

    @property
    def adds_noise(self) -> bool:
        """Whether a hook adds the position noise, in which case the trainer must skip its own."""
        return self._controller.adds_noise

    @property
    def step_count(self) -> int:
        """How many of the trainer's iterations the hooks request."""
        view_count = len(self.run.renderer.source_views) + len(self._test_views or ())
        return get_step_count(self.hooks, self.run.schedule.iterations, view_count)

    def create_selector(self, named_iterations: Iterable[int] = ()) -> IterationSelector:
        message = "training for about %s steps, which skip through the trainer's %s iterations"
        logger.info(message, f"{self.step_count:,}", f"{self.run.schedule.iterations:,}")
        return self._controller.create_selector(self.step_count, named_iterations)

    def select_iterations(self, iterations: range, named_iterations: Iterable[int] = ()) -> Iterator[int]:
        """Yield the `iterations` to run: all, unless a hook shortens the run. `named_iterations` are never skipped."""
        if self.step_count == self.run.schedule.iterations:
            yield from iterations
            return
        selector, start = self.create_selector(named_iterations), self._controller.rescale_progress(iterations.start)
        while start < iterations.stop:
            iteration = selector.select_iteration(start)
            start = int(iteration) + 1
            if start <= iterations.stop:
                yield iteration

    def after_backward(self, iteration: int, view: Any, image: Tensor, target: Tensor) -> None:
        """Call right after `loss.backward()`, with the current view, its render and its ground-truth image."""
        if self._is_active:
            self._host.begin_iteration(iteration, (view, image, target))

    def after_step(self, iteration: int) -> None:
        """Call after the optimizer step and before saving a checkpoint."""
        if self._is_active:
            has_begun = iteration == self.run.iteration
            require(has_begun, f"after_step({iteration}) was called without after_backward({iteration}, ...)")
            self._host.end_iteration(iteration)

    def finish(self) -> None:
        """Call if the loop stops early. The last iteration does so automatically, and later calls do nothing."""
        if self._is_active:
            self._controller.finish_run()

    @property
    def status(self) -> str:
        """One of "running", "finished" and "degraded"."""
        return self._recorder.status if self._is_active else "finished"

    def build_record(self) -> Dict[str, Any]:
        """The contents of gs_addons_run.json."""
        return self._recorder.build_record()

    def register_script(self, flags: Dict[str, Any], get_variables: Callable[[], Mapping[str, Any]]) -> None:
        """For a patched script: store `flags` in checkpoints, and include the loop's per-row variables in edits."""
        self._host.register_loop_tensors(get_variables)
        self._controller.set_checkpoint_note(serialize_flags(flags))
        self._recorder.flags = flags

    def exit_if_degraded(self) -> None:
        """For a patched script: after a degraded run, exit with a nonzero status once the script has ended."""

        def check_status() -> None:
            if self.status == "degraded":
                set_exit_status(DEGRADED_EXIT_STATUS)

        self._controller.finish_callbacks.append(check_status)

    def fuse_ssim(self, script_globals: Dict[str, Any]) -> None:
        """For a patched script: replace its function `ssim`, if `KernelFusion` requests it."""
        fusion, ssim = self._host.fusion, script_globals.get("ssim")
        if fusion is not None and fusion.ssim and inspect.isfunction(ssim):
            script_globals["ssim"] = FusedSsim(ssim, lambda: self.run.count(fusion, SSIM_CALLS))

    def summary(self) -> str:
        """The Gaussian count and every hook's counters so far."""
        return self._controller.format_summary()
