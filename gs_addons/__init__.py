"""Better density control for an existing 3D Gaussian Splatting trainer."""

import os as _os

# In a source checkout, kernels/ and patches/ are siblings of this package directory.
if not _os.path.isdir(_os.path.join(__path__[0], "kernels")):
    __path__.append(_os.path.dirname(__path__[0]))

from . import ops
from .common.errors import AddonsError
from .core.edit import Change, Edit, Split
from .core.hook import Candidates, Hook
from .core.primitives import Primitives
from .core.run import Run
from .hooks import (
    Annealer,
    BlurDensifier,
    CoherenceSplitter,
    FewViewRegularizer,
    FisherPruner,
    GridDensifier,
    KernelFusion,
    LongAxisSplitter,
    MomentumSGLD,
    ShortSchedule,
    SizeLimiter,
    SoftOpacityAttenuator,
    StagedPruner,
)
from .hooks.presets import preset
from .hosts.attachment import attach, with_hooks
from .hosts.runner import Runner

__version__ = "0.4.0"

__all__ = [
    "AddonsError",
    "Annealer",
    "BlurDensifier",
    "Candidates",
    "Change",
    "CoherenceSplitter",
    "Edit",
    "FewViewRegularizer",
    "FisherPruner",
    "GridDensifier",
    "Hook",
    "KernelFusion",
    "LongAxisSplitter",
    "MomentumSGLD",
    "Primitives",
    "Run",
    "Runner",
    "ShortSchedule",
    "SizeLimiter",
    "SoftOpacityAttenuator",
    "Split",
    "StagedPruner",
    "attach",
    "ops",
    "preset",
    "with_hooks",
]
