"""nerfstudio's commands, such as ns-train. They need no patch; the profile is for CUDA emulation."""

from .profile import TrainerProfile

PROFILE = TrainerProfile("nerfstudio", ("nerfstudio", "scripts", "entrypoint"), "gsplat", integration_type="plug-in")
