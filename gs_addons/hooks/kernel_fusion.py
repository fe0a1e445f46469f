from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import ClassVar

from ..core import Hook, Run, require

# Counter names.
ADAM_STEPS, SSIM_CALLS, RENDERS = "Adam steps", "SSIM calls", "renders"
STATISTICS_UPDATES, PACKED_IMAGES = "statistics updates", "packed images"


@dataclass(frozen=True)
class KernelFusion(Hook):
    """Replaces parts of the trainer's iteration by faster ones. Each is compared with the original at first use.

        addons = attach(gaussians, [KernelFusion()], opt=opt)

    Attributes:
        adam: replace the step of a plain `torch.optim.Adam` on an NVIDIA GPU.
        visible_only: in that step, skip the Gaussians that have no opacity gradient, which the view did not see.
        ssim: replace the function `ssim` of a patched training script.
        rasterizer: replace the trainer's diff_gaussian_rasterization, if it gives the same results more slowly.
        statistics: run the model's `add_densification_stats` without synchronizing the GPU.
        images: store the views' images and masks on the GPU as uint8, where that changes no value.
    """

    key: ClassVar[str] = "fusion"
    reads_scales: ClassVar[bool] = False

    adam: bool = True
    visible_only: bool = False
    ssim: bool = True
    rasterizer: bool = True
    statistics: bool = True
    images: bool = True

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            require(isinstance(value, bool), f"fusion.{name} must be true or false")
        require(self.adam or not self.visible_only, "fusion.visible_only has no effect with fusion.adam=false")

    def setup(self, run: Run) -> None:
        run.count(self, ADAM_STEPS, 0)  # registers the counter, so that having nothing to fuse is not a failure
