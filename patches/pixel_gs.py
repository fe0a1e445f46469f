"""zhengzhang01/Pixel-GS."""

from .profile import TrainerProfile

PROFILE = TrainerProfile("Pixel-GS", ("densify_and_prune", "depth_threshold"), "PixelRasterizer")
