"""Extends a DefaultStrategy or an MCMCStrategy with hooks."""

import copy
from typing import Any, Mapping, Optional, TypeVar

from torch import Tensor
from torch.optim import Optimizer

from ..common.errors import require
from ..hooks.presets import Hooks, resolve_hooks
from ..hosts.options import RunOptions
from ..hosts.runner import Runner
from ..hosts.table import find_adapter

Strategy = TypeVar("Strategy")


def attach(
    strategy: Strategy,
    hooks: Hooks,
    params: Mapping[str, Tensor],
    optimizers: Mapping[str, Optimizer],
    *,
    iterations: int,
    scene_scale: Optional[float] = None,
    **keywords: Any,
) -> Strategy:
    """Return a copy of `strategy`, of the same class, that also runs the hooks. Its `addons` attribute is the `Runner`.

        strategy = attach(DefaultStrategy(), "sharp", splats, optimizers, iterations=30_000, views=views, render=render)

    `scene_scale` is the radius of the camera positions. The other arguments are those of `gs_addons.attach`.
    """
    from gsplat.strategy import DefaultStrategy, MCMCStrategy

    require(
        isinstance(strategy, (DefaultStrategy, MCMCStrategy)),
        f"{type(strategy).__name__} is neither a DefaultStrategy nor an MCMCStrategy of gsplat",
    )
    require(not hasattr(strategy, "addons"), "this strategy already has hooks; pass all hooks in one attach() call")
    extended: Any = copy.copy(strategy)
    options = RunOptions(iterations=iterations, **keywords)

    def create_host(layout: Optional[str]) -> Any:
        return find_adapter(strategy)(extended, params, optimizers, options.names, layout, scene_scale)

    extended.addons = Runner(create_host, resolve_hooks(hooks), options)
    return extended
