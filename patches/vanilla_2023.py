"""graphdeco-inria/gaussian-splatting as of 2023, which most forks descend from."""

from .profile import TrainerProfile

PROFILE = TrainerProfile("vanilla 3DGS (2023)", ("densify_and_prune",), "GaussianRasterizer")
