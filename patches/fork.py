"""Any other trainer with a 3DGS-style loop."""

from .profile import TrainerProfile

PROFILE = TrainerProfile("a fork with its own densification", (), "GaussianRasterizer")
