"""The entry points: `attach` for a trainer, and `with_hooks` for an optimizer alone."""

import functools
from typing import Any, Callable, Optional, Type, TypeVar, Union, cast

from torch.optim import Optimizer

from ..common.errors import require
from ..core import Hook
from ..hooks.presets import Hooks, resolve_hooks
from .base import Host
from .options import RunOptions
from .resuming import resolve_run
from .runner import Runner
from .table import find_adapter
from .wrapping import wrap_method

Decorated = TypeVar("Decorated")


def attach(
    model: Any,
    hooks: Optional[Hooks] = None,
    *,
    delegate_noise: bool = False,
    adapter: Optional[Type[Host]] = None,
    **keywords: Any,
) -> Runner:
    """Attach hooks, or a preset by name, to a model like Inria's `GaussianModel`. Call it after any `restore`.

    Args:
        model: has `optimizer`, and the methods of 3DGS's `GaussianModel` if it has its own densification.
        hooks: if omitted, those of the checkpoint that the optimizer has loaded.
        delegate_noise: declares that an MCMC trainer skips its own noise while the runner's `adds_noise` is true.
        adapter: a subclass of `gs_addons.hosts.Host`, for a model that no built-in adapter supports.
        keywords: the fields of `RunOptions`.
    """
    optimizer = getattr(model, "optimizer", None)
    require(not isinstance(model, Optimizer), f"attach needs a model, not {type(model).__name__}; use with_hooks")
    require(isinstance(optimizer, Optimizer), "the model has no optimizer; call its training_setup before attach")
    options = RunOptions(**keywords)
    opt = options.opt
    require(not delegate_noise or hasattr(opt, "noise_lr"), "delegate_noise needs opt= with the trainer's noise_lr")

    def create_host(layout: Optional[str]) -> Host:
        host = (adapter or find_adapter(model))(cast(Optimizer, optimizer), model, opt, options.names, layout)
        if delegate_noise:
            host.noise_lr = opt.noise_lr
        return host

    return Runner(create_host, *resolve_run(cast(Optimizer, optimizer), hooks, options))


def with_hooks(
    *hooks: Union[str, Hook], model: Any = None, adapter: Optional[Type[Host]] = None, **keywords: Any
) -> Callable[[Decorated], Decorated]:
    """Decorate an optimizer class, an optimizer factory, or an instance. Each `step` is one iteration.

    Each resulting optimizer has its runner in `addons`. Parameters keep their identity when rows change.
    `model` supplies per-row buffers and screen-space gradients. The other arguments are those of `attach`.
    """
    given_hooks, options = resolve_hooks(hooks) if hooks else None, RunOptions(**keywords)

    def install_hooks(optimizer: Any) -> Any:
        require(isinstance(optimizer, Optimizer), f"with_hooks needs a torch optimizer, not {type(optimizer).__name__}")
        require(not hasattr(optimizer, "addons"), "this optimizer already has hooks; pass all hooks to one with_hooks")

        def create_host(layout: Optional[str]) -> Host:
            host = (adapter or find_adapter(model))(optimizer, model, options.opt, options.names, layout)
            host.reports_frames = False
            return host

        def create_runner() -> None:
            optimizer.addons = Runner(create_host, *resolve_run(optimizer, given_hooks, options))

        def restore_runner(load_state_dict: Callable[..., None], state_dict: Any) -> None:
            load_state_dict(state_dict)
            create_runner()

        create_runner()
        if not (optimizer.addons.hooks or hooks or options.max_gaussians or options.final_gaussians):
            wrap_method(optimizer, "load_state_dict", restore_runner)  # a checkpoint may be loaded later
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
