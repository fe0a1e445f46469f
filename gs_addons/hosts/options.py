"""The keyword arguments of `attach`, `with_hooks` and `gs_addons.gsplat.attach`."""

from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Callable, Mapping, Optional, Sequence, Union

from torch import Tensor

from ..common.counts import Count


@dataclass
class RunOptions:
    opt: Any = None  # the trainer's settings, read for `iterations`, the `densify_*` schedule and `noise_lr`
    views: Optional[Sequence[Any]] = None  # the training views; a view's `alpha_mask` is applied
    render: Optional[Callable[[Any], Any]] = None  # from a view to an image [3,H,W], or to {"render": image}
    target: Optional[Callable[[Any], Tensor]] = None  # returns a view's ground truth, if not its `original_image`
    paint: Optional[Callable[[Any, Tensor], Any]] = None  # renders given colors [N,3], for a model without SH colors
    iterations: Optional[int] = None  # if `opt` does not have it
    max_gaussians: Count = None
    final_gaussians: Count = None
    names: Optional[Mapping[str, str]] = None  # group names that differ from 3DGS's, such as {"xyz": "means"}
    writer: Any = None  # a TensorBoard writer for the hooks' counters
    seed: Optional[int] = None  # of the hooks' generator; the default is `torch.initial_seed()`
    distributed: Optional[str] = None  # "sharded", "replicated" or "independent"
    output_directory: Union[str, Path, None] = None  # for the run record

    def __post_init__(self) -> None:
        self.opt = SimpleNamespace(**self.opt) if isinstance(self.opt, dict) else self.opt
