"""Undistorts images from any COLMAP camera model to pinhole cameras."""

from __future__ import annotations

import functools
from typing import Any, List, NamedTuple, Optional, Tuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..common.errors import require

PANORAMA = "EQUIRECTANGULAR"
# Cube map faces: the right, down and forward axes of each, in the panorama's frame.
_FACES = {
    "front": ((1, 0, 0), (0, 1, 0), (0, 0, 1)),
    "right": ((0, 0, -1), (0, 1, 0), (1, 0, 0)),
    "back": ((-1, 0, 0), (0, 1, 0), (0, 0, -1)),
    "left": ((0, 0, 1), (0, 1, 0), (-1, 0, 0)),
    "up": ((1, 0, 0), (0, 0, 1), (0, -1, 0)),
    "down": ((1, 0, 0), (0, 0, -1), (0, 1, 0)),
}
_POLYNOMIAL_MODELS = "SIMPLE_PINHOLE", "PINHOLE", "SIMPLE_RADIAL", "RADIAL", "OPENCV", "FULL_OPENCV"


class Lens(NamedTuple):
    """A COLMAP camera as a hashable value."""

    model: str
    width: int
    height: int
    parameters: Tuple[float, ...]

    def create_camera(self) -> Any:
        import pycolmap

        require(self.model in pycolmap.CameraModelId.__members__, f"unknown camera model {self.model}")
        camera = pycolmap.Camera(model=self.model, width=self.width, height=self.height, params=list(self.parameters))
        require(camera.verify_params(), f"{self.model} does not have {len(self.parameters)} parameters")
        return camera


class Pinhole(NamedTuple):
    size: Tuple[float, float]
    focal: Tuple[float, float]
    principal_point: Tuple[float, float]
    lens: Optional[Lens] = None  # the source camera, if the image needs undistortion
    face: str = ""  # cube map face, for panoramas

    @property
    def face_rotation(self) -> Tensor:
        """[4,4] rotation from the source camera's frame to this camera's."""
        face_rotation = torch.eye(4, dtype=torch.float64)
        face_rotation[:3, :3] = torch.tensor(_FACES[self.face or "front"])
        return face_rotation

    def compute_intrinsics(self, size: Tuple[int, int]) -> Tensor:
        """Return the [3,3] intrinsics for an image of `size`."""
        rows = [[self.focal[0], 0, self.principal_point[0]], [0, self.focal[1], self.principal_point[1]], [0, 0, 1]]
        scaling = [[size[0] / self.size[0]], [size[1] / self.size[1]], [1]]
        return torch.tensor(rows, dtype=torch.float64) * torch.tensor(scaling, dtype=torch.float64)


@functools.lru_cache(maxsize=64)
def compute_pinholes(lens: Lens) -> List[Pinhole]:
    """Return the widest pinhole camera without blank pixels, or six cube map faces for a panorama."""
    import pycolmap

    camera = lens.create_camera()
    if lens.model == PANORAMA:
        half = lens.width / 8
        return [Pinhole((2 * half, 2 * half), (half, half), (half, half), lens, face) for face in _FACES]
    has_distortion = lens.model not in _POLYNOMIAL_MODELS or any(lens.parameters[i] for i in camera.extra_params_idxs())
    if has_distortion:
        is_valid = np.isfinite(lens.parameters).all() and min(lens.width, lens.height, camera.mean_focal_length()) > 0
        require(is_valid, f"a {lens.model} camera has a non-finite value, or a size or focal length of 0")
        camera = pycolmap.undistort_camera(pycolmap.UndistortCameraOptions(), camera)
    (fx, _, cx), (_, fy, cy), _ = camera.calibration_matrix().tolist()
    return [Pinhole((camera.width, camera.height), (fx, fy), (cx, cy), lens if has_distortion else None)]


def undistort_image(pixels: Tensor, pinhole: Pinhole, size: Tuple[int, int]) -> Tensor:
    """Resample `pixels` [C,H,W], whose optional fourth channel is a mask. Pixels outside the source are masked."""
    grid, outside = _compute_sampling_grid(pinhole, size)
    result = F.grid_sample(pixels[None].float(), grid[None], "bicubic", "border", align_corners=False)[0]
    result = result.round_().clamp_(0, 255).byte()
    if outside.any():
        result = F.pad(result, (0, 0, 0, 0, 0, int(len(result) == 3)), value=255)
        result[3].masked_fill_(outside, 0)
    return result


@functools.lru_cache(maxsize=len(_FACES))
def _compute_sampling_grid(pinhole: Pinhole, size: Tuple[int, int]) -> Tuple[Tensor, Tensor]:
    """Return source coordinates [H,W,2] in [-1, 1], and a mask of those more than one pixel outside the source."""
    lens: Any = pinhole.lens
    x, y = torch.meshgrid(*(torch.arange(side, dtype=torch.float64) + 0.5 for side in size), indexing="xy")
    pixels = torch.stack([x, y, torch.ones_like(x)], dim=2)
    rays = pixels @ pinhole.compute_intrinsics(size).inverse().T @ pinhole.face_rotation[:3, :3]
    coordinates = torch.from_numpy(lens.create_camera().img_from_cam(rays.view(-1, 3).numpy())).view(*x.shape, 2)
    grid = (2 * coordinates / torch.tensor([lens.width, lens.height]) - 1).float().nan_to_num_(2, 2, -2)
    return grid, (grid.abs() > 1 + 2 / min(size)).any(2)
