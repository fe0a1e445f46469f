"""The built-in hooks, one per module."""

from .annealer import Annealer
from .blur_densifier import BlurDensifier
from .coherence_splitter import CoherenceSplitter
from .few_view_regularizer import FewViewRegularizer
from .fisher_pruner import FisherPruner
from .grid_densifier import GridDensifier
from .kernel_fusion import KernelFusion
from .long_axis_splitter import LongAxisSplitter
from .momentum_sgld import MomentumSGLD
from .opacity_attenuator import SoftOpacityAttenuator
from .short_schedule import ShortSchedule
from .size_limiter import SizeLimiter
from .staged_pruner import StagedPruner

__all__ = [
    "Annealer",
    "BlurDensifier",
    "CoherenceSplitter",
    "FewViewRegularizer",
    "FisherPruner",
    "GridDensifier",
    "KernelFusion",
    "LongAxisSplitter",
    "MomentumSGLD",
    "ShortSchedule",
    "SizeLimiter",
    "SoftOpacityAttenuator",
    "StagedPruner",
]
