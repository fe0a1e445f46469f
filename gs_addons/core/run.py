"""A hook's interface to the training run."""

from __future__ import annotations

from typing import Any, Callable, Dict, Generic, Mapping, Optional, TypeVar

import torch
from torch import Tensor

from ..common.errors import AddonsError, require
from .model import Model, Moments, convert_to_dense
from .primitives import Primitives
from .renderer import Frame, Renderer, UnrenderableViews, extract_rgb
from .rows import ABSOLUTE_GRADIENT_KEY, Rows
from .schedule import POSITION_DECAY, Schedule
from .training_state import TrainingState, get_hook_name

Value = TypeVar("Value")
_INITIAL_LR_KEY = "schedule.initial_position_lr"


class _ReadOnlyField(Generic[Value]):
    def __init__(self, get_value: Callable[[Run], Value]) -> None:
        self._get_value = get_value

    def __set_name__(self, _: type, name: str) -> None:
        self._name = name

    def __get__(self, run: Optional[Run], _: type) -> Value:
        return self if run is None else self._get_value(run)  # type: ignore[return-value]

    def __set__(self, run: Run, _: Value) -> None:
        raise AttributeError(f"a hook cannot set run.{self._name}; store hook state in run.rows or run.numbers")


class Run:
    """The schedule, the Gaussians, the renderer and the hook state. The interface is the same on every trainer.

    Attributes:
        densified: whether the current iteration has densified.
        stepped_rows: [N] bool, the rows that a sparse optimizer has just updated.
        has_scales: whether the trainer's scale activation is known. If not, `primitives.log_scales` is unreliable.
        noise_rate: the trainer's `noise_lr`, if it delegates its position noise to a hook.
        numbers: scalar hook state, saved in checkpoints.
        counts: the summary's counters, by hook name and counter name.
    """

    _state: TrainingState
    iteration = _ReadOnlyField[int](lambda run: run._state.iteration)
    schedule = _ReadOnlyField[Schedule](lambda run: run._state.schedule)
    budget = _ReadOnlyField[Optional[int]](lambda run: run._state.budget)
    final_count = _ReadOnlyField[Optional[int]](lambda run: run._state.final_count)
    extent = _ReadOnlyField[float](lambda run: run._state.extent)
    start_count = _ReadOnlyField[int](lambda run: run._state.start_count)
    densified = _ReadOnlyField[bool](lambda run: run._state.densified)
    previous_densification = _ReadOnlyField[int](lambda run: run._state.previous_densification)
    stepped_rows = _ReadOnlyField[Optional[Tensor]](lambda run: run._state.stepped_rows)
    is_bias_corrected = _ReadOnlyField[bool](lambda run: run._state.is_bias_corrected)
    noise_rate = _ReadOnlyField[Optional[float]](lambda run: run._state.noise_lr)
    has_scales = _ReadOnlyField[bool](lambda run: "scales" not in run._state.failed_assumptions)
    generator = _ReadOnlyField[torch.Generator](lambda run: run._state.generator)
    numbers = _ReadOnlyField[Dict[str, float]](lambda run: run._state.numbers)
    counts = _ReadOnlyField[Mapping[str, Mapping[str, int]]](lambda run: run._state.counters)

    def __init__(self, state: TrainingState, model: Model, renderer: Renderer, rows: Rows) -> None:
        self._state, self._model = state, model
        self.renderer, self.rows = renderer, rows

    @property
    def primitives(self) -> Primitives:
        return self._model.get_primitives()

    @property
    def absolute_gradient(self) -> Optional[Tensor]:
        """[N], the mean absolute screen gradient (NDC) at the latest densification.

        It is None if the trainer has none, unless a hook passes `absolute_gradient=True` to `require`.
        """
        if ABSOLUTE_GRADIENT_KEY not in self.rows:
            return None
        return self.rows[ABSOLUTE_GRADIENT_KEY]

    def get_position_decay(self) -> float:
        """The fraction of its initial position learning rate to which the trainer has decayed it."""
        state, lr = self._state, self.moments("means").learning_rate
        if state.initial_position_lr:
            state.numbers.setdefault(_INITIAL_LR_KEY, state.initial_position_lr)
        if lr and _INITIAL_LR_KEY in state.numbers and not state.position_decay_end:
            return lr / state.numbers[_INITIAL_LR_KEY]
        return POSITION_DECAY ** min(1.0, state.iteration / (state.position_decay_end or state.schedule.iterations))

    def gradient(self, field: str) -> Optional[Tensor]:
        """The current gradient of a field of `Primitives`. None after a densification or `zero_grad`."""
        return self._model.get_gradient(field)

    def moments(self, field: str) -> Moments:
        return self._model.get_moments(field)

    def gradients_of(self, penalty: Callable[[Primitives], Tensor]) -> Dict[str, Tensor]:
        """The gradients of the scalar `penalty(primitives)` by field, as `extra_gradients` returns them."""
        leaves = Primitives(*(values.detach().requires_grad_() for values in self.primitives))
        # A penalty on a render depends on the model's parameters, not on the leaves.
        parameters = self._model.get_trainable_parameters()
        with torch.enable_grad():
            value = penalty(leaves)
        require(value.requires_grad, "the penalty has no gradient; compute it from its argument or from a render")
        found = torch.autograd.grad(value, [*leaves, *parameters.values()], allow_unused=True)
        gradients = {field: g for field, g in zip(Primitives._fields, found) if g is not None}
        for field, gradient in zip(parameters, found[len(leaves) :]):
            if gradient is not None:
                gradient = self._model.decode_gradient(field, convert_to_dense(gradient))
                gradients[field] = gradients.get(field, 0) + gradient.reshape(getattr(leaves, field).shape)
        return gradients

    def frame(self, view: Any = None) -> Frame:
        """The images of `view`, or of the current view. If the trainer reports no view, a random one is rendered."""
        if view is None and self._state.frame is None:
            self._state.frame = self.frame(self.renderer.views[self.next_seed() % len(self.renderer.views)])[:3]
        if view is None and self._state.frame is not None:
            view, image, target = self._state.frame
        else:
            image, target = self.renderer.render(view), self.renderer.get_target_image(view)
        image, target = extract_rgb(image.detach()), extract_rgb(target.to(image.device))
        frame = Frame(view, image, target, self.renderer.get_mask(view))
        return frame.resize_images(image.shape[-2:])

    def is_due(self, every: int) -> bool:
        """Whether this iteration has the first densification at or after a multiple of `every`."""
        previous = max(self.previous_densification, self.schedule.growth_start)
        return self.densified and self.iteration // every > previous // every

    def next_seed(self) -> int:
        return int(torch.randint(1 << 32, 1 << 62, (), generator=self.generator, device="cpu"))

    def rand(self, *shape: int) -> Tensor:
        """Uniform random numbers on the model's device, seeded from `generator`."""
        device = self.renderer.device
        return torch.rand(shape, generator=torch.Generator(device).manual_seed(self.next_seed()), device=device)

    def count(self, hook: Any, event: str, amount: int = 1) -> None:
        """Add `amount` to the hook's counter `event` in the end-of-run summary."""
        self._state.increment_counter(get_hook_name(hook), event, amount)

    def require(
        self,
        hook: Any,
        *,
        render: bool = False,
        views: bool = False,
        frames: bool = False,
        gradients: bool = False,
        paint: bool = False,
        absolute_gradient: bool = False,
    ) -> None:
        """Declare a hook's requirements in `setup`. Raises an `AddonsError` that names every missing argument."""
        name, renderer = get_hook_name(hook), self.renderer
        if views and isinstance(renderer.views, UnrenderableViews):
            raise AddonsError(f"{name} renders other views, but {renderer.views.cause}. The presets still work")
        assumptions = ["render"] * (render or frames or paint) + ["paint"] * (frames or paint)
        self._state.required_assumptions.setdefault(name, set()).update(assumptions)
        self._state.absolute_gradient_readers += [name] * absolute_gradient
        renders_frames = frames and not self._state.reports_frames
        is_missing = {
            "render=": (render or renders_frames) and not renderer.can_render,
            "views=": (views or renders_frames) and not renderer.views,
        }
        arguments = " and ".join(argument for argument in is_missing if is_missing[argument])
        causes = [f"{arguments}; pass it to attach or with_hooks"] * bool(arguments)
        if gradients and not self._state.has_screen_gradients:
            causes.append("a model with the attributes xyz_gradient_accum and denom (in with_hooks, its `model=`)")
        require(not causes, f"{name} needs {'. It also needs '.join(causes)}")
        if frames or paint:
            renderer.require_paint()
        if renders_frames:
            renderer.get_target_image(renderer.views[0])
