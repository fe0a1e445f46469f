"""Public import path of the demo scene."""

from ..datasets.demo import demo_scene

__all__ = ["demo_scene"]
