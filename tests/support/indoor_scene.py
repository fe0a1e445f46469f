"""A textured box seen from inside, in which each Gaussian is visible in few views."""

import torch
import torch.nn.functional as F
from oracles import compute_reference_rotations

from gs_addons.datasets.views import Scene, View

HALF_SIZE = torch.tensor([4.0, 1.5, 3.0])
WIDTH, HEIGHT, FOCAL_LENGTH = 32, 24, 30.0


def trace_rays(origins, directions):
    """Return the points at which the rays leave the box."""
    distances = (HALF_SIZE * directions.sign() - origins) / directions
    return origins + directions * distances.nan_to_num(1e9, 1e9, 1e9).amin(-1, keepdim=True)


def compute_colors(points):
    """Smooth walls, with patches of fine texture."""
    is_textured = (1.3 * points + 1).sin().prod(-1, keepdim=True) > 0.2
    return 0.5 + 0.2 * (0.7 * points).sin() + 0.3 * is_textured * (6 * points).sin().sum(-1, keepdim=True).sign()


def create_indoor_scene(view_count=120, point_count=1000):
    torch.manual_seed(0)
    intrinsics = torch.tensor([[FOCAL_LENGTH, 0, WIDTH / 2], [0, FOCAL_LENGTH, HEIGHT / 2], [0, 0, 1]])
    y, x = torch.meshgrid((torch.arange(2 * HEIGHT) + 0.5) / 2, (torch.arange(2 * WIDTH) + 0.5) / 2, indexing="ij")
    rays, views = torch.stack([x, y, torch.ones_like(x)], 2) @ intrinsics.inverse().T, []
    for index, rotation in enumerate(compute_reference_rotations(F.normalize(torch.randn(view_count, 4)))):
        center, pose = 0.6 * HALF_SIZE * (2 * torch.rand(3) - 1), torch.eye(4)
        pose[:3, :3], pose[:3, 3] = rotation, -rotation @ center
        image = F.avg_pool2d(compute_colors(trace_rays(center, rays @ rotation)).permute(2, 0, 1), 2)
        views.append(View(f"{index:03}", pose, intrinsics, (255 * image).round().byte(), (WIDTH, HEIGHT)))
    points = trace_rays(torch.zeros(3), torch.randn(point_count, 3) * HALF_SIZE)
    return Scene("indoor", views, points, compute_colors(points))
