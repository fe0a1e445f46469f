"""Posed images and the initial point cloud."""

from __future__ import annotations

import copy
import dataclasses
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable, List, Optional, Sequence, Tuple, TypeVar, Union

import torch
from torch import Tensor

from ..kernels.constants import NEAR_PLANE
from ..ops.geometry import compute_projection_matrix

HOLD_OUT_EVERY = 8

T = TypeVar("T")


class View:
    """A pinhole camera (x right, y down, z forward) and its ground-truth image, with 3DGS's attribute names."""

    def __init__(
        self,
        name: str,
        world_to_camera: Tensor,
        intrinsics: Tensor,
        pixels: Union[Tensor, Callable[[], Tensor]],
        size: Tuple[int, int],
    ) -> None:
        """`world_to_camera` is [4,4], `intrinsics` [3,3], and `pixels` uint8 [C,H,W] or a function that loads it.

        An optional fourth channel is a mask. An optional fifth is 1 - alpha, in which case RGB is premultiplied.
        """
        self.image_name = name
        self._pixels = pixels
        self.background: Optional[Tensor] = None  # [3]; None is black
        self.is_antialiased, self.near_plane = False, NEAR_PLANE
        self.kernel_size: Optional[float] = None  # the variance of Mip-Splatting's 2D filter, which replaces 3DGS's
        self.exposure: Optional[Tensor] = None  # [3,4], 3DGS's affine color transform of the render
        self.image_width, self.image_height = width, height = size
        self.world_to_camera, self.intrinsics = world_to_camera.float(), intrinsics.float()
        self.tan_x, self.tan_y = 0.5 * width / float(intrinsics[0, 0]), 0.5 * height / float(intrinsics[1, 1])
        projection = compute_projection_matrix(intrinsics, width, height)
        pose = world_to_camera.double().cpu()
        self.world_view_transform = pose.T.float().contiguous().to(world_to_camera.device)
        self.full_proj_transform = (projection @ pose).T.float().contiguous().to(world_to_camera.device)
        self.camera_center = pose.inverse()[:3, 3].float().contiguous().to(world_to_camera.device)

    @property
    def pixels(self) -> Tensor:
        return self._pixels if isinstance(self._pixels, Tensor) else self._pixels()

    def _get_channels(self, index: Union[int, slice]) -> Tensor:
        return self.pixels[index].to(self.camera_center.device) / 255

    @property
    def original_image(self) -> Tensor:
        if self.background is None or not self.has_transparency:
            return self._get_channels(slice(3))
        return self._get_channels(slice(3)) + self._get_channels(4) * self.background[:, None, None]

    @property
    def alpha_mask(self) -> Optional[Tensor]:
        return self._get_channels(3) if len(self.pixels) > 3 else None

    @property
    def has_transparency(self) -> bool:
        return len(self.pixels) == 5

    def replace_background(self, background: Tensor) -> View:
        """Return a copy that composites the render and a transparent image over `background` [3]."""
        view = copy.copy(self)
        view.background = background.to(self.camera_center.device)
        return view

    def replace_pose(self, world_to_camera: Tensor) -> View:
        return self.replace_camera(world_to_camera, self.intrinsics)

    def replace_camera(self, world_to_camera: Tensor, intrinsics: Tensor) -> View:
        view = View(self.image_name, world_to_camera, intrinsics, self._pixels, self.size)
        view.is_antialiased, view.kernel_size, view.near_plane = self.is_antialiased, self.kernel_size, self.near_plane
        view.exposure = None if self.exposure is None else self.exposure.to(world_to_camera.device)
        return view if self.background is None else view.replace_background(self.background)

    def replace_settings(self, **settings: Any) -> View:
        """Return a copy with another `is_antialiased`, `kernel_size`, `near_plane` or `exposure`."""
        view = copy.copy(self)
        vars(view).update(settings)
        return view

    def replace_pixels(self, pixels: Union[Tensor, Callable[[], Tensor]]) -> View:
        view = copy.copy(self)
        view._pixels = pixels
        return view

    def map_pixels(self, convert_pixels: Callable[[Tensor], Tensor]) -> View:
        """Return a copy with converted pixels. Pixels that are loaded on each use stay so."""
        pixels = self._pixels
        return self.replace_pixels(
            convert_pixels(pixels) if isinstance(pixels, Tensor) else lambda: convert_pixels(self.pixels)
        )

    def project_points(self, points: Tensor) -> Tuple[Tensor, Tensor]:
        """Return the indices [M] of the points inside the image, and their pixel coordinates [M,2]."""
        projected = (points @ self.world_to_camera[:3, :3].T + self.world_to_camera[:3, 3]) @ self.intrinsics.T
        coordinates = projected[:, :2] / projected[:, 2:]
        is_in_bounds = ((coordinates >= 0) & (coordinates < coordinates.new_tensor(self.size))).all(1)
        rows = ((projected[:, 2] > 0) & is_in_bounds).nonzero()[:, 0]
        return rows, coordinates[rows]

    @property
    def size(self) -> Tuple[int, int]:
        return self.image_width, self.image_height

    def to(self, device: torch.device) -> View:
        pixels = self._pixels.to(device) if isinstance(self._pixels, Tensor) else self._pixels
        return self.replace_pixels(pixels).replace_camera(self.world_to_camera.to(device), self.intrinsics.to(device))


def sample_evenly(views: Sequence[T], max_count: int) -> Sequence[T]:
    return views[:: math.ceil(len(views) / max_count)]


@dataclass(frozen=True)
class Scene:
    name: str
    views: List[View]  # sorted by name
    points: Tensor  # [P,3]
    colors: Tensor  # [P,3] in [0, 1]
    directory: Optional[Path] = None
    origin: Tuple[float, ...] = (0.0, 0.0, 0.0)  # of the points and cameras, in the source files' coordinates
    digest: str = ""  # of the images, cameras and points

    @property
    def test_views(self) -> List[View]:
        return self.views[::HOLD_OUT_EVERY]

    @property
    def train_views(self) -> List[View]:
        return [view for index, view in enumerate(self.views) if index % HOLD_OUT_EVERY]

    @property
    def extent(self) -> float:
        """3DGS's scene extent: 1.1 times the radius of the camera centers."""
        centers = torch.stack([view.camera_center for view in self.views]).cpu()
        radius = float((centers - centers.mean(0)).norm(dim=1).max())
        return 1.1 * radius or float((self.points - centers[0]).norm(dim=1).median())

    def to(self, device: torch.device) -> Scene:
        return dataclasses.replace(self, views=[view.to(device) for view in self.views])
