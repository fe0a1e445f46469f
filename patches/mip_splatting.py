"""autonomousvision/mip-splatting."""

from .profile import TrainerProfile

PROFILE = TrainerProfile(
    "Mip-Splatting", ("densify_and_prune", "compute_3D_filter"), "MipRasterizer", per_view_keywords=("subpixel_offset",)
)
