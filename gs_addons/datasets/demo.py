"""The ray-cast demo scene: striped balls on a finely textured mat under a gradient sky."""

from __future__ import annotations

import math
from typing import Tuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .views import Scene, View

_VIEW_COUNT = 48
_POINTS_PER_VIEW = 80
_SKY_RADIUS = 14.0
_MAT_RADIUS = 2.6
_SUPERSAMPLING = 2  # rays per pixel along each axis
# x, y, radius, stripes per unit, and two colors
_BALLS = (
    (0.0, 0.0, 0.7, 34.0, (0.85, 0.25, 0.15), (0.95, 0.85, 0.65)),
    (1.25, 0.55, 0.42, 46.0, (0.1, 0.3, 0.7), (0.85, 0.9, 0.95)),
    (-0.85, 1.05, 0.36, 52.0, (0.1, 0.45, 0.25), (0.9, 0.85, 0.3)),
    (-0.55, -1.2, 0.45, 40.0, (0.25, 0.15, 0.3), (0.9, 0.6, 0.7)),
)


def demo_scene(max_side: int) -> Scene:
    width, height = max_side, max(1, max_side * 3 // 4)
    focal = 0.95 * width
    intrinsics = torch.tensor([[focal, 0, width / 2], [0, focal, height / 2], [0, 0, 1]])
    xs, ys = ((torch.arange(side * _SUPERSAMPLING) + 0.5) / _SUPERSAMPLING for side in (width, height))
    y, x = torch.meshgrid(ys, xs, indexing="ij")
    rays = F.normalize(torch.stack([x, y, torch.ones_like(x)], -1).view(-1, 3) @ intrinsics.inverse().T, dim=1)
    generator = torch.Generator().manual_seed(0)
    views, points, colors = [], [], []
    for index in range(_VIEW_COUNT):
        eye, rotation = _compute_camera_pose(index)
        hit_points, hit_colors = _cast_rays(eye, rays @ rotation)
        pixels = F.avg_pool2d(hit_colors.T.reshape(3, len(ys), len(xs)), _SUPERSAMPLING).mul(255).round().byte()
        pose = torch.eye(4)
        pose[:3, :3], pose[:3, 3] = rotation, -rotation @ eye
        views.append(View(f"view_{index:02}", pose, intrinsics, pixels, (width, height)))
        sample = torch.randint(len(hit_points), (_POINTS_PER_VIEW,), generator=generator)
        points.append(hit_points[sample])
        colors.append(hit_colors[sample])
    return Scene("demo", views, torch.cat(points), torch.cat(colors))


def _compute_camera_pose(index: int) -> Tuple[Tensor, Tensor]:
    angle = 2 * math.pi * index / _VIEW_COUNT
    eye = torch.tensor([4.2 * math.cos(angle), 4.2 * math.sin(angle), 1.7 + 0.45 * math.sin(5 * angle)])
    forward = F.normalize(torch.tensor([0, 0, 0.55]) - eye, dim=0)
    right = F.normalize(torch.cross(forward, torch.tensor([0.0, 0, 1]), dim=0), dim=0)
    return eye, torch.stack([right, torch.cross(forward, right, dim=0), forward])


def _intersect_sphere(eye: Tensor, rays: Tensor, center: Tensor, radius: float) -> Tuple[Tensor, Tensor]:
    """Return each ray's entry and exit distances, or NaN if it misses the sphere."""
    closest = rays @ (center - eye)
    half_chord = (closest**2 - (center - eye).square().sum() + radius**2).sqrt()
    return closest - half_chord, closest + half_chord


def _blend_colors(color_a: tuple, color_b: tuple, weight: Tensor) -> Tensor:
    return torch.lerp(torch.tensor(color_a), torch.tensor(color_b), weight.clamp(0, 1)[:, None])


def _cast_rays(eye: Tensor, rays: Tensor) -> Tuple[Tensor, Tensor]:
    """Return each ray's hit point and color."""
    distance = _intersect_sphere(eye, rays, torch.zeros(3), _SKY_RADIUS)[1]
    hit_colors = _blend_colors((0.86, 0.89, 0.92), (0.35, 0.58, 0.9), (eye[2] + distance * rays[:, 2] + 3) / 7)

    floor_distance = -eye[2] / rays[:, 2]
    x, y = (eye[:2] + floor_distance[:, None] * rays[:, :2]).unbind(1)
    on_mat = (floor_distance > 0) & (x * x + y * y < _MAT_RADIUS**2)
    x, y = x[on_mat], y[on_mat]
    weave = torch.where((2 * x).floor() % 2 == (2 * y).floor() % 2, (38 * x).sin(), (38 * y).sin())
    distance[on_mat] = floor_distance[on_mat]
    brightness = 0.5 + 0.45 * weave + 0.15 * (3 * x + 2 * y).sin()
    hit_colors[on_mat] = _blend_colors((0.35, 0.24, 0.14), (0.85, 0.72, 0.5), brightness)

    for ball_x, ball_y, radius, frequency, color_a, color_b in _BALLS:
        center = torch.tensor([ball_x, ball_y, radius])
        ball_distance = _intersect_sphere(eye, rays, center, radius)[0]
        on_ball = (ball_distance > 0) & (ball_distance < distance)
        offset = eye + ball_distance[on_ball, None] * rays[on_ball] - center
        stripes = (frequency * offset[:, 2] + 3 * (9 * offset[:, 0]).sin() + 3 * (9 * offset[:, 1]).cos()).sin()
        light = 0.75 + 0.25 * (offset / radius) @ torch.tensor([0.4, 0.3, 0.85])
        distance[on_ball] = ball_distance[on_ball]
        hit_colors[on_ball] = _blend_colors(color_a, color_b, 0.5 + stripes) * light[:, None]
    return eye + distance[:, None] * rays, hit_colors.clamp(0, 1)
