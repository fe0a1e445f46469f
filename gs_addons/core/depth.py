"""A rendered depth map, and its conversion to world-space points."""

from typing import NamedTuple

import torch
from torch import Tensor


class DepthMap(NamedTuple):
    """`depth` and `alpha` are 0 at masked pixels, and at pixels that no Gaussian covers."""

    depth: Tensor  # [H,W], the camera-space z of the Gaussians' means, averaged with their blending weights
    alpha: Tensor  # [H,W], the sum of the blending weights
    world_to_clip: Tensor  # [4,4], the view's `full_proj_transform`

    def compute_points(self) -> Tensor:
        """Return the world-space position [H,W,3] of each pixel center at its depth."""
        depth, matrix = self.depth, self.world_to_clip[:, [0, 1, 3]]
        y, x = ((2 * torch.arange(size, device=depth.device) + 1) / size - 1 for size in depth.shape)
        clip = torch.stack([x * depth, y[:, None] * depth, depth], dim=2)
        return (clip - matrix[3]) @ matrix[:3].inverse()
