"""Checks the hooks' assumptions about a trainer. Each `check_*` returns an error message, or None on success."""

from typing import Any, Callable, List, Optional

import torch
from torch import Tensor

from ..common.errors import AddonsError
from ..core import Hook, Run
from ..core.count_policy import CountPolicy
from ..core.renderer import resize_image
from ..core.training_state import get_hook_name
from ..rasterizer.function import find_raster_pass
from ..rasterizer.offsets import RENDER_OFFSETS
from .events import EventCode
from .hook_dispatcher import HookDispatcher
from .tensors import ModelTensors

_SOURCE = "Checks"  # stored in checkpoints, if a check runs out of memory
_RENDER_CHECK_PERIOD = 10  # in densification intervals
_REPLACEMENT_ITERATION_COUNT = 5  # by then, gs_addons' rasterizer may have replaced the trainer's
_OPACITY_ERROR = "the model's opacity is neither the sigmoid of its stored value nor that value itself"
_SCALE_ERROR = "the model's scales do not increase with their stored values, so the hooks cannot read or write them"
# By assumption: the advice if the run is rejected, and the fallback if no hook depends on the assumption.
_ADVICE = {
    "rows": "No add-on can edit this model; it needs an adapter that lists the tensor (docs/new-host.md)",
    "opacity": "--max_gaussians still works",
    "scales": "sharp, compact, fast and --max_gaussians still work",
    "render": "--max_gaussians and --final_gaussians still work",
    "paint": "denoise, --max_gaussians and --final_gaussians still work",
}
_FALLBACKS = {
    "render": "Gaussians are ranked without rendering",
    "scales": "Selected Gaussians are densified only if the trainer has 3DGS's clone and split",
}
_RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE = 0.25, 2e-3  # the first is relative to the L1 error against the ground truth
_LINEARITY_TOLERANCE, _PASS_TOLERANCE, _POOL_SIZE = 0.02, 1e-3, 4


class TrainerValidator:
    """An assumption that fails in the first iteration raises an error. Later, it disables the dependent hooks."""

    def __init__(self, dispatcher: HookDispatcher) -> None:
        self._dispatcher, self._state, self._model = dispatcher, dispatcher.state, dispatcher.model
        self._validated_count = 0  # iterations

    @property
    def _is_first_iteration(self) -> bool:
        return self._validated_count == 0

    def validate_after_backward(self) -> None:
        if self._is_first_iteration:
            self._check_encodings()
        period = _RENDER_CHECK_PERIOD * self._state.schedule.interval
        if self._is_first_iteration or self._state.iteration % period == 0:
            self._check_rendering()
        elif self._validated_count + 1 == _REPLACEMENT_ITERATION_COUNT:
            self._check_pass_reuse()
        self._validated_count += 1

    def validate_before_edits(self) -> None:
        state = self._state
        if state.densified or state.iteration % state.schedule.interval == 0 or self._model.has_detached_opacity:
            self._check_encodings()

    def _check_encodings(self) -> None:
        self._verify_assumption("opacity", lambda _: None if self._model.detect_opacity_encoding() else _OPACITY_ERROR)
        self._verify_assumption("scales", lambda _: None if self._model.detect_scale_encoding() else _SCALE_ERROR)

    def _check_rendering(self) -> None:
        model, frame, renderer = self._model, self._state.frame, self._dispatcher.run.renderer
        # Without a frame, as under `with_hooks`, the checks matter only if a hook renders.
        if not (renderer.can_render and (frame or (self._get_dependents("render") and renderer.views))):
            return
        view = frame[0] if frame else renderer.views[0]
        if view is None:
            return
        if frame:
            self._verify_assumption("render", check_render_parity)
        if renderer.can_render and model.ranks.size == 1 and model.count > 1 and not renderer.is_single_view:
            self._verify_assumption("rows", check_row_alignment, view, model)
        if renderer.can_render and self._get_dependents("paint"):
            renderer.reuses_passes = False
            self._verify_assumption("paint", check_color_linearity, view)
            self._check_pass_reuse()

    def _check_pass_reuse(self) -> None:
        run, frame = self._dispatcher.run, self._state.frame
        if run.renderer.can_render and self._model.ranks.size == 1 and self._get_dependents("paint"):
            view = frame[0] if frame else next(iter(run.renderer.views), None)
            if view is not None and (not frame or find_raster_pass(frame[1], self._model.count)):
                run.renderer.reuses_passes = bool(
                    self._dispatcher.call_with_oom_recovery(_SOURCE, can_reuse_pass, run, view)
                )

    def _get_dependents(self, assumption: str) -> List[Hook]:
        def depends_on_assumption(hook: Hook) -> bool:
            required = self._state.required_assumptions.get(get_hook_name(hook), ())
            return assumption in ("rows", "opacity", *required) or (assumption == "scales" and hook.reads_scales)

        return list(filter(depends_on_assumption, self._dispatcher.hooks))

    def _verify_assumption(self, assumption: str, check: Callable[..., Optional[str]], *arguments: Any) -> None:
        if assumption in self._state.failed_assumptions:
            return
        with self._dispatcher.gather_model() as model_view:
            cause = self._dispatcher.call_with_oom_recovery(_SOURCE, check, model_view.run, *arguments)
        if not self._model.ranks.is_true_on_all_ranks(cause is None):
            self._disable_dependents(assumption, cause or f"the {assumption} check failed on another rank")

    def _disable_dependents(self, assumption: str, cause: str) -> None:
        hooks, event_log = self._get_dependents(assumption), self._dispatcher.event_log
        names = list(dict.fromkeys([*map(get_hook_name, hooks), *CountPolicy(self._state).disable_limits(assumption)]))
        if names and self._is_first_iteration:
            lacks_model = assumption == "rows" and self._model.model is None and not self._state.reports_frames
            advice = "If the model holds it, pass model= to with_hooks" if lacks_model else _ADVICE[assumption]
            raise AddonsError(f"{cause}. Unsupported on this trainer: {', '.join(names)}. {advice}")
        self._state.failed_assumptions.add(assumption)
        self._dispatcher.disable_hooks(hooks)
        if assumption in ("render", "rows"):
            self._dispatcher.run.renderer.disable_rendering()
        if names:
            event_log.emit_event(EventCode.HOOKS_DISABLED, assumption=assumption, cause=cause, names=names)
        elif assumption in _FALLBACKS:
            fallback = _FALLBACKS[assumption]
            event_log.emit_event(EventCode.FALLBACK_USED, assumption=assumption, cause=cause, fallback=fallback)


def check_render_parity(run: Run) -> Optional[str]:
    frame = run.frame()
    try:
        with torch.set_grad_enabled(bool(RENDER_OFFSETS)):  # only such a render has the training render's offsets
            hook_image = run.renderer.render(frame.view).detach()
    except (NameError, TypeError, KeyError) as failure:
        return f"the hooks cannot repeat the training loop's render call ({failure!r})"
    _, trainer_image, gt_image, mask = frame.resize_images(hook_image.shape[1:])
    valid = trainer_image.any(0) if mask is None else trainer_image.any(0) & mask  # trainers mask pixels to black
    differences, errors = (((trainer_image - other) * valid).nan_to_num(0) for other in (hook_image, gt_image))
    # Pooling cancels sub-pixel ray jitter, which the hooks' render omits.
    pooled = resize_image(differences, [-(-side // _POOL_SIZE) for side in hook_image.shape[1:]])
    difference, error = float(pooled.abs().mean()), float(errors.abs().mean())
    if difference <= _RELATIVE_TOLERANCE * error + _ABSOLUTE_TOLERANCE:
        return None
    return f"the hooks' render of the current view differs from the training loop's by {difference:.3f} per pixel"


def check_color_linearity(run: Run, view: Any) -> Optional[str]:
    """`paint` must be linear in its values, and its backprojection must be the transpose.

    The backprojected sum may be lower: the accelerated rasterizer's backward pass omits Gaussians in sparse tiles.
    """
    values = 0.1 + 0.4 * _sample_noise(run.primitives.opacity_logits)
    with run.renderer.paint(view, values) as (image, backproject):
        weights = _sample_noise(image)
        forward_sum, backward_sum = float((image * weights).sum()), float((backproject(weights) * values).sum())
    with run.renderer.paint(view, 2 * values) as (image, _):
        is_linear = abs(float((image * weights).sum()) - 2 * forward_sum) <= _LINEARITY_TOLERANCE * forward_sum
    is_transpose = 0 < backward_sum <= (1 + _LINEARITY_TOLERANCE) * forward_sum
    if is_linear and (is_transpose or (backward_sum == 0 and not has_opacity_gradient(run, view))):
        return None
    return "the trainer's render does not blend colors linearly, so per-Gaussian values cannot be rendered"


def can_reuse_pass(run: Run, view: Any) -> bool:
    """A pass must blend like the trainer's render, which may reorder the rows or warp the image."""
    renderer, values, maps = run.renderer, 0.1 + 0.4 * _sample_noise(run.primitives.opacity_logits), []
    with torch.enable_grad():
        if find_raster_pass(renderer.render(view), len(values)) is None:
            return False
    for reuses_passes in (True, False):
        renderer.reuses_passes = reuses_passes
        with renderer.paint(view, values) as (image, _):
            maps.append(image)
    return bool((maps[0] - maps[1]).abs().sum() <= _PASS_TOLERANCE * maps[1].sum())


def has_opacity_gradient(run: Run, view: Any) -> bool:
    logits = run.primitives.opacity_logits.clamp(-2, 2)
    with run.renderer.differentiate(view, opacity_logits=logits) as (image, compute_vjp):
        return bool(compute_vjp(_sample_noise(image))[0].any())


def check_row_alignment(run: Run, view: Any, model: ModelTensors) -> Optional[str]:
    """The model must still render while the last row of every known per-row tensor is hidden."""
    originals = [(tensor, tensor.data) for tensor, _ in model.columns()]
    try:
        for tensor, data in originals:
            tensor.data = data[:-1]
        run.renderer.render(view)
    except (RuntimeError, IndexError, ValueError, AssertionError) as error:
        return f"the trainer's render uses a per-Gaussian tensor outside the model ({' '.join(str(error).split())})"
    finally:
        for tensor, data in originals:
            tensor.data = data
    return None


def _sample_noise(like: Tensor) -> Tensor:
    """Uses a private generator, so that the checks do not affect the run."""
    return torch.rand(like.shape, generator=torch.Generator(like.device).manual_seed(0), device=like.device)
