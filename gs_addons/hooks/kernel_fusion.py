from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from ..core import Hook, Run, require

ADAM_STEPS, SSIM_CALLS = "Adam steps", "SSIM calls"  # counter names


@dataclass(frozen=True)
class KernelFusion(Hook):
    """Runs the trainer's Adam step and SSIM loss as fused kernels. Each is compared with the original at first use.

        addons = attach(gaussians, [KernelFusion()], opt=opt)

    Attributes:
        adam: replace the step of a plain `torch.optim.Adam` on an NVIDIA GPU.
        ssim: replace the function `ssim` of a patched training script.
    """

    key: ClassVar[str] = "fusion"
    reads_scales: ClassVar[bool] = False

    adam: bool = True
    ssim: bool = True

    def __post_init__(self) -> None:
        for name in ("adam", "ssim"):
            require(isinstance(getattr(self, name), bool), f"fusion.{name} must be true or false")

    def setup(self, run: Run) -> None:
        run.count(self, ADAM_STEPS, 0)  # registers the counter, so that having nothing to fuse is not a failure
