"""examples/simple_trainer.py of nerfstudio-project/gsplat."""

from .profile import TrainerProfile

PROFILE = TrainerProfile(
    "gsplat's example trainer",
    ("step_post_backward", "rasterize_splats", "trainset"),
    "gsplat",
    integration_type="strategy",
)
