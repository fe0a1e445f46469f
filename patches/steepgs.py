"""facebookresearch/SteepGS."""

from .profile import TrainerProfile

PROFILE = TrainerProfile("SteepGS", ("densify_and_prune", "densify_and_split_steepest"), "SteepRasterizer")
