"""ubc-vision/3dgs-mcmc."""

from .profile import TrainerProfile

PROFILE = TrainerProfile("3DGS-MCMC", ("relocate_gs", "add_new_gs"), "McmcRasterizer", has_inline_noise=True)
