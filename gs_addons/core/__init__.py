"""The inputs and return types of hooks."""

from ..common.counts import parse_count
from ..common.errors import AddonsError, require, require_number
from .depth import DepthMap
from .edit import Change, Edit, Split
from .hook import Candidates, Hook
from .primitives import Primitives
from .renderer import Frame, Renderer
from .run import Run
from .schedule import Schedule

__all__ = [
    "AddonsError",
    "Candidates",
    "Change",
    "DepthMap",
    "Edit",
    "Frame",
    "Hook",
    "Primitives",
    "Renderer",
    "Run",
    "Schedule",
    "Split",
    "parse_count",
    "require",
    "require_number",
]
