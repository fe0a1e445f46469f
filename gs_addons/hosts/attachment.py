"""The entry points: `attach` for a trainer, and `with_hooks` for an optimizer alone."""

import functools
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Callable, Mapping, Optional, Sequence, Type, TypeVar, Union, cast

from torch import Tensor
from torch.optim import Optimizer

from ..common.counts import Count
from ..common.errors import require
from ..core import Hook
from ..hooks.presets import Hooks, resolve_hooks
from .base import Host
from .resuming import resolve_run
from .runner import Runner
from .table import find_adapter
from .wrapping import wrap_method

Decorated = TypeVar("Decorated")


def attach(
    model: Any,
    hooks: Optional[Hooks] = None,
    *,
    opt: Any = None,
    views: Optional[Sequence[Any]] = None,
    render: Optional[Callable[[Any], Any]] = None,
    target: Optional[Callable[[Any], Tensor]] = None,
    iterations: Optional[int] = None,
    max_gaussians: Count = None,
    final_gaussians: Count = None,
    names: Optional[Mapping[str, str]] = None,
    delegate_noise: bool = False,
    writer: Any = None,
    seed: Optional[int] = None,
    paint: Optional[Callable[[Any, Tensor], Any]] = None,
    distributed: Optional[str] = None,
    adapter: Optional[Type[Host]] = None,
    output_directory: Union[str, Path, None] = None,
) -> Runner:
    """Attach hooks, or a preset by name, to a model like Inria's `GaussianModel`. Call it after any `restore`.

    Args:
        model: has `optimizer`, and the methods of 3DGS's `GaussianModel` if it has its own densification.
        hooks: if omitted, those of the checkpoint that the optimizer has loaded.
        opt: the trainer's settings, read for `iterations`, the `densify_*` schedule and `noise_lr`.
        views: the training views. A view's `alpha_mask` is applied.
        render: renders one view of the model, as an image [3,H,W] or a dict with one under "render".
        target: returns a view's ground-truth image, if that is not its `original_image`.
        iterations: the iteration count, if `opt` does not have it.
        max_gaussians: a hard limit on the number of Gaussians.
        final_gaussians: the exact number of Gaussians at the end of the run.
        names: the optimizer's group names where they differ from 3DGS's, such as `{"xyz": "means"}`.
        delegate_noise: declares that an MCMC trainer skips its own noise while the runner's `adds_noise` is true.
        writer: a TensorBoard writer for the hooks' counters.
        seed: the seed of the hooks' generator. The default is `torch.initial_seed()`.
        paint: renders a view with given colors [N,3], for a model whose colors are not spherical harmonics.
        distributed: how several processes hold the Gaussians: "sharded", "replicated" or "independent".
        adapter: a subclass of `gs_addons.hosts.Host`, for a model that no built-in adapter supports.
        output_directory: where to write the run record.
    """
    optimizer = getattr(model, "optimizer", None)
    require(not isinstance(model, Optimizer), f"attach needs a model, not {type(model).__name__}; use with_hooks")
    require(isinstance(optimizer, Optimizer), "the model has no optimizer; call its training_setup before attach")
    opt = _convert_to_namespace(opt)
    require(not delegate_noise or hasattr(opt, "noise_lr"), "delegate_noise needs opt= with the trainer's noise_lr")

    def create_host(layout: Optional[str]) -> Host:
        host = (adapter or find_adapter(model))(cast(Optimizer, optimizer), model, opt, names, layout)
        if delegate_noise:
            host.noise_lr = opt.noise_lr
        return host

    resolved, limits = resolve_run(cast(Optimizer, optimizer), hooks, (max_gaussians, final_gaussians))
    rendering = render, views, target, paint
    return Runner(create_host, resolved, rendering, limits, iterations, distributed, writer, seed, output_directory)


def with_hooks(
    *hooks: Union[str, Hook],
    iterations: Optional[int] = None,
    model: Any = None,
    opt: Any = None,
    views: Optional[Sequence[Any]] = None,
    render: Optional[Callable[[Any], Any]] = None,
    target: Optional[Callable[[Any], Tensor]] = None,
    max_gaussians: Count = None,
    final_gaussians: Count = None,
    names: Optional[Mapping[str, str]] = None,
    writer: Any = None,
    seed: Optional[int] = None,
    paint: Optional[Callable[[Any, Tensor], Any]] = None,
    distributed: Optional[str] = None,
    adapter: Optional[Type[Host]] = None,
    output_directory: Union[str, Path, None] = None,
) -> Callable[[Decorated], Decorated]:
    """Decorate an optimizer class, an optimizer factory, or an instance. Each `step` is one iteration.

    Each resulting optimizer has its runner in `addons`. Parameters keep their identity when rows change.
    `model` supplies per-row buffers and screen-space gradients. The other arguments are those of `attach`.
    """
    given_hooks, rendering = resolve_hooks(hooks) if hooks else None, (render, views, target, paint)

    def install_hooks(optimizer: Any) -> Any:
        require(isinstance(optimizer, Optimizer), f"with_hooks needs a torch optimizer, not {type(optimizer).__name__}")
        require(not hasattr(optimizer, "addons"), "this optimizer already has hooks; pass all hooks to one with_hooks")

        def create_host(layout: Optional[str]) -> Host:
            host = (adapter or find_adapter(model))(optimizer, model, _convert_to_namespace(opt), names, layout)
            host.reports_frames = False
            return host

        def create_runner() -> None:
            resolved, limits = resolve_run(optimizer, given_hooks, (max_gaussians, final_gaussians))
            options = iterations, distributed, writer, seed, output_directory
            optimizer.addons = Runner(create_host, resolved, rendering, limits, *options)

        def restore_runner(load_state_dict: Callable[..., None], state_dict: Any) -> None:
            load_state_dict(state_dict)
            create_runner()

        create_runner()
        if not (
            hooks or max_gaussians or final_gaussians or optimizer.addons.hooks
        ):  # a checkpoint may be loaded later
            wrap_method(optimizer, "load_state_dict", restore_runner)
        return optimizer

    def decorate_optimizer(decorated: Any) -> Any:
        if isinstance(decorated, type) and issubclass(decorated, Optimizer):

            @functools.wraps(decorated.__init__)
            def init_optimizer(self: Optimizer, *args: Any, **kwargs: Any) -> None:
                decorated.__init__(self, *args, **kwargs)
                install_hooks(self)

            members = {"__init__": init_optimizer, "__module__": decorated.__module__, "__doc__": decorated.__doc__}
            return type(decorated.__name__, (decorated,), members)
        if callable(decorated) and not isinstance(decorated, Optimizer):
            return functools.wraps(decorated)(lambda *args, **kwargs: install_hooks(decorated(*args, **kwargs)))
        return install_hooks(decorated)

    return decorate_optimizer


def _convert_to_namespace(opt: Any) -> Any:
    return SimpleNamespace(**opt) if isinstance(opt, dict) else opt
