"""Small scenes that train with the full 3DGS schedule in minutes on one core.

Downscaling the images is not sufficient, because the trainer's constants assume a width of about 1,300 pixels.
"""

import dataclasses
from typing import NamedTuple, Optional

import torch
import torch.nn.functional as F
from scipy.spatial.transform import Rotation

from gs_addons.datasets.loading import load_scene
from gs_addons.datasets.views import Scene, View

GRAD_THRESHOLD = 2e-4
DOWNSCALE_FACTOR, REDUCED_SIDE, PIXELS_PER_POINT = 8, 160, 8
WINDOW_SIDE = 96
INDOOR_MAX_GAUSSIANS = 100_000
FEW_VIEW_COUNT, NARROW_VIEW_COUNT = 24, 32
_UNLIMITED_SIDE = 1_000_000


class BenchmarkScene(NamedTuple):
    """Has the attributes of `Scene`, with its own split into training and test views and its own extent."""

    train_views: list
    test_views: list
    points: torch.Tensor
    colors: torch.Tensor
    extent: float  # scales the position learning rate and the size threshold between cloning and splitting
    grad_threshold: float = GRAD_THRESHOLD
    extent_scale: int = 1  # factor applied to `extent`; the size threshold for pruning must be divided by it
    sh_degree: int = 1
    max_gaussians: Optional[int] = None
    name: str = ""
    digest: str = ""
    directory: None = None
    origin: tuple = (0.0, 0.0, 0.0)

    @property
    def views(self):
        return [*self.train_views, *self.test_views]

    def to(self, device):
        return self  # the loaders take the device


def load_indoor(directory, device):
    """Small images with every initial point, SH degree 3 and unscaled constants. It reproduces fog in a room."""
    scene = load_scene(directory, REDUCED_SIDE).to(device)
    max_gaussians = max(INDOOR_MAX_GAUSSIANS, len(scene.points))
    return BenchmarkScene(
        scene.train_views, scene.test_views, scene.points, scene.colors, scene.extent, sh_degree=3,
        max_gaussians=max_gaussians,
    )  # fmt: skip


def load_reduced(directory, device, select_views=list):
    """The whole scene, downscaled. Its images have little noise, so few Gaussians are redundant."""
    scene = load_scene(directory, REDUCED_SIDE).to(device)
    extent, scene = scene.extent, dataclasses.replace(scene, views=select_views(scene.views))
    point_count = scene.views[0].image_width * scene.views[0].image_height // PIXELS_PER_POINT
    indices = torch.randperm(len(scene.points), generator=torch.Generator().manual_seed(0))[:point_count]
    return BenchmarkScene(
        scene.train_views, scene.test_views, scene.points[indices], scene.colors[indices],
        extent * DOWNSCALE_FACTOR, GRAD_THRESHOLD * DOWNSCALE_FACTOR, DOWNSCALE_FACTOR,
    )  # fmt: skip


def load_few_views(directory, device):
    """Subsample the training views, and keep all test views."""
    scene = load_reduced(directory, device)
    return scene._replace(train_views=select_evenly_spaced(scene.train_views))


def select_evenly_spaced(views):
    return [views[index] for index in torch.linspace(0, len(views) - 1, FEW_VIEW_COUNT).round().long().unique()]


def load_narrow_baseline(directory, device):
    def select_nearest_to_middle(views):
        centers = torch.stack([view.camera_center for view in views])
        distances = (centers - centers[len(views) // 2]).norm(dim=1)
        return [views[index] for index in sorted(distances.argsort()[:NARROW_VIEW_COUNT])]

    return load_reduced(directory, device, select_nearest_to_middle)


def load_window(directory, device, center_pixel=None):
    """Rotate each camera with an unoccluded view of one point toward it, and crop. This preserves resolution and noise.

    `center_pixel` is (image name, x, y). The default is the point closest to the image center in most views.
    """
    scene = load_scene(directory, _UNLIMITED_SIDE)
    center_point = _find_center_point(scene, center_pixel)
    views, visibility_counts = [], torch.zeros(len(scene.points))
    for cropped_view in filter(None, (_crop_view(view, center_point) for view in scene.views)):
        pixels, depths = _project_points(cropped_view, scene.points)
        is_inside = (pixels - WINDOW_SIDE / 2).abs().amax(1) < WINDOW_SIDE / 2
        is_occluder = depths[is_inside] < 0.75 * _project_points(cropped_view, center_point[None])[1]
        if is_occluder.sum() <= 0.02 * is_inside.sum():
            views.append(cropped_view)
            visibility_counts += is_inside
    crop = Scene(scene.name, views, scene.points[visibility_counts >= 3], scene.colors[visibility_counts >= 3])
    crop = crop.to(device)
    # The loss is a mean over fewer pixels, so the gradient of each Gaussian is larger.
    grad_threshold = GRAD_THRESHOLD * (scene.views[0].image_width * scene.views[0].image_height) ** 0.5 / WINDOW_SIDE
    return BenchmarkScene(crop.train_views, crop.test_views, crop.points, crop.colors, crop.extent, grad_threshold)


def _project_points(view, points):
    """Returns pixel coordinates (infinite behind the camera) and depths."""
    projected = (points @ view.world_to_camera[:3, :3].T + view.world_to_camera[:3, 3]) @ view.intrinsics.T
    return (projected[:, :2] / projected[:, 2:]).masked_fill(projected[:, 2:] <= 0, torch.inf), projected[:, 2]


def _find_center_point(scene, center_pixel):
    if center_pixel is None:
        sizes = (torch.tensor([view.image_width, view.image_height]) for view in scene.views)
        offsets = ((_project_points(v, scene.points)[0] / s - 0.5).abs().amax(1) for v, s in zip(scene.views, sizes))
        return scene.points[sum(offset.clamp(max=0.5) for offset in offsets).argmin()]
    view = next(view for view in scene.views if view.image_name == center_pixel[0])
    pixels, depths = _project_points(view, scene.points)
    nearest = (pixels - torch.tensor(center_pixel[1:])).norm(dim=1).argsort()[:9]
    return scene.points[nearest[depths[nearest].argsort()[2]]]  # third nearest: on the front surface, skipping outliers


def _crop_view(view, center_point):
    """Returns None if the crop extends outside the image."""
    pose, focal = view.world_to_camera.double(), float(view.intrinsics.diagonal()[:2].mean())
    direction = pose[:3, :3] @ center_point.double() + pose[:3, 3]
    rotation = torch.eye(4, dtype=torch.float64)
    rotation[:3, :3] = torch.from_numpy(Rotation.align_vectors([[0, 0, 1]], direction[None].numpy())[0].as_matrix())
    intrinsics = torch.tensor([[focal, 0, WINDOW_SIDE / 2], [0, focal, WINDOW_SIDE / 2], [0, 0, 1]]).double()
    centers = torch.arange(WINDOW_SIDE).double() + 0.5
    pixels = F.pad(torch.stack(torch.meshgrid(centers, centers, indexing="xy"), dim=2), (0, 1), value=1.0)
    rays = pixels @ (view.intrinsics.double() @ rotation[:3, :3].T @ intrinsics.inverse()).T
    grid = 2 * rays[..., :2] / rays[..., 2:] / torch.tensor([view.image_width, view.image_height]) - 1
    if (rays[..., 2] <= 0).any() or (grid.abs() > 1).any():
        return None
    crop = F.grid_sample(view.pixels[None].float(), grid[None].float(), "bicubic", "border", align_corners=False)[0]
    return View(view.image_name, rotation @ pose, intrinsics, crop.round().clamp(0, 255).byte(), (WINDOW_SIDE,) * 2)
