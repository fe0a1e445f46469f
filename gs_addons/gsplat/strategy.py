"""Extends a DefaultStrategy or an MCMCStrategy with hooks."""

import copy
from pathlib import Path
from typing import Any, Callable, Mapping, Optional, Sequence, TypeVar, Union

from torch import Tensor
from torch.optim import Optimizer

from ..common.counts import Count
from ..common.errors import require
from ..hooks.presets import Hooks, resolve_hooks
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
    views: Optional[Sequence[Any]] = None,
    render: Optional[Callable[[Any], Any]] = None,
    target: Optional[Callable[[Any], Tensor]] = None,
    paint: Optional[Callable[[Any, Tensor], Any]] = None,
    max_gaussians: Count = None,
    final_gaussians: Count = None,
    scene_scale: Optional[float] = None,
    names: Optional[Mapping[str, str]] = None,
    distributed: Optional[str] = None,
    writer: Any = None,
    seed: Optional[int] = None,
    output_directory: Union[str, Path, None] = None,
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
    rendering, limits = (render, views, target, paint), (max_gaussians, final_gaussians)

    def create_host(layout: Optional[str]) -> Any:
        return find_adapter(strategy)(extended, params, optimizers, names, layout, scene_scale)

    options = iterations, distributed, writer, seed, output_directory
    extended.addons = Runner(create_host, resolve_hooks(hooks), rendering, limits, *options)
    return extended
