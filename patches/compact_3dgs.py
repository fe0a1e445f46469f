"""maincold2/Compact-3DGS. It has two render calls; the first does not update its codebooks."""

from .profile import TrainerProfile

PROFILE = TrainerProfile(
    "Compact-3DGS", ("densify_and_prune", "mask_prune", "rvq_iter"), "GaussianRasterizer", takes_first_render=True
)
