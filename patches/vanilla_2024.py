"""graphdeco-inria/gaussian-splatting since 2024, with depth, exposure and sparse Adam."""

from .profile import TrainerProfile

PROFILE = TrainerProfile(
    "vanilla 3DGS (2024)",
    ("densify_and_prune", "antialiasing"),
    "DepthRasterizer",
    sparse_adam_rasterizer="AcceleratedRasterizer",
)
