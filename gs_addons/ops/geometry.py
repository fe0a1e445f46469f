"""Camera projections, rotations, and opacity correction for copies of a Gaussian."""

import math
from typing import Tuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .backend import convert_to_float64

SH_DC = 0.5 / math.sqrt(math.pi)  # color = 0.5 + SH_DC · coefficient
MAX_COPIES = 50
_NEAR, _FAR = 0.01, 100.0


def compute_projection_matrix(intrinsics: Tensor, width: int, height: int) -> Tensor:
    """Return the float64 matrix [4,4] from a pinhole camera's coordinates to clip space."""
    (fx, _, cx), (_, fy, cy), _ = intrinsics.tolist()
    rows = [
        [2 * fx / width, 0, 2 * cx / width - 1, 0],
        [0, 2 * fy / height, 2 * cy / height - 1, 0],
        [0, 0, _FAR / (_FAR - _NEAR), -_FAR * _NEAR / (_FAR - _NEAR)],
        [0, 0, 1, 0],
    ]
    return torch.tensor(rows, dtype=torch.float64)


def compute_world_to_clip(world_to_camera: Tensor, intrinsics: Tensor, image: Tensor) -> Tensor:
    """3DGS's `full_proj_transform` [4,4], for row vectors, of the pinhole camera of `image` [C,H,W]."""
    projection = compute_projection_matrix(intrinsics, image.shape[2], image.shape[1])
    return (projection.to(world_to_camera) @ world_to_camera).T


def rotate_vectors(quaternions: Tensor, vectors: Tensor, inverse: bool = False) -> Tensor:
    """Rotate [N,3] vectors by [N,4] quaternions (w first, any length) without forming matrices."""
    unit = F.normalize(quaternions, dim=1)
    axis = -unit[:, 1:] if inverse else unit[:, 1:]
    cross_term = 2 * torch.cross(axis, vectors, dim=1)
    return vectors + unit[:, :1] * cross_term + torch.cross(axis, cross_term, dim=1)


def compute_axes(quaternions: Tensor, scales: Tensor) -> Tensor:
    """Each Gaussian's three axes as world-space vectors [N,3,3], one standard deviation long."""
    unit_vectors = torch.eye(3, device=scales.device)
    return torch.stack([rotate_vectors(quaternions, scales * unit) for unit in unit_vectors], dim=1)


def project_axis_lengths(means: Tensor, axes: Tensor, world_to_clip: Tensor, width: int, height: int) -> Tensor:
    """The length [N,3] in pixels of `axes` [N,3,3] at `means`. `world_to_clip` is 3DGS's `full_proj_transform`."""
    clip, clip_axes = means @ world_to_clip[:3] + world_to_clip[3], axes @ world_to_clip[:3]
    depths = clip[:, 3:].clamp(min=1e-12)
    x, y = (clip_axes[..., index] - clip[:, index, None] / depths * clip_axes[..., 3] for index in range(2))
    return torch.hypot(x * (width / 2), y * (height / 2)) / depths


def divide_opacity(opacities: Tensor, copy_counts: Tensor) -> Tuple[Tensor, Tensor]:
    """Return the opacity and scale factor at which `copy_counts` copies match the original (3DGS-MCMC, eq. 9)."""
    original = convert_to_float64(opacities).clamp(min=1e-30)
    copy_counts = copy_counts.clamp(1, MAX_COPIES).to(original.device).double()
    divided = -torch.expm1(torch.log1p(-original) / copy_counts)  # 1 − (1 − o)^(1/n) underflows for a tiny o
    # The paper's double sum is Σ_k C(n,k)·(−1)^(k−1)·o′^k/√k for the new opacity o′; the terms form a recurrence.
    term, total = -torch.ones_like(original), torch.zeros_like(original)
    for k in range(1, int(copy_counts.max()) + 1 if len(copy_counts) else 1):
        term = -term * divided * (copy_counts - k + 1) / k
        total += term / math.sqrt(k)
    return divided.to(opacities), (original / total).to(opacities)


def divide_gaussians(opacities: Tensor, scales: Tensor, copy_counts: Tensor) -> Tuple[Tensor, Tensor]:
    divided, scale_factors = divide_opacity(opacities, copy_counts)
    return divided, scales * scale_factors[:, None]
