"""Reads ground-truth images and scales each camera to its image size."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Dict, Iterator, List, NamedTuple, Optional, Sequence, Tuple
from unittest import mock

import numpy as np
import torch
from PIL import Image, ImageChops, ImageOps
from torch import Tensor

from ..common.errors import AddonsError, require
from ..common.log import logger
from .lenses import Pinhole, undistort_image
from .views import View

MAX_VIEWS = 100_000
MAX_PIXELS = 500_000_000
MAX_CACHED_BYTES = 4e9  # above this, images are read from disk on every access
_ASPECT_TOLERANCE, _DEFAULT_MAX_WIDTH = 0.02, 1600
_SUFFIXES = ".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff", ".bmp"


def _disable_pixel_limit() -> Any:
    """Pillow's process-wide limit rejects aerial images. Not thread-safe: enter it before starting reader threads."""
    return mock.patch.object(Image, "MAX_IMAGE_PIXELS", None)


class CameraInfo(NamedTuple):
    name: str  # relative to the image directory
    world_to_camera: Tensor  # [4,4] float64, before the panorama face rotation
    pinhole: Pinhole
    mask: Optional[str] = None  # path of a mask image; black pixels are excluded
    has_transparency: bool = False  # alpha can mark empty space; otherwise it is a mask
    resolution: Optional[float] = None  # 3DGS's -r; if set, the image is resized as 3DGS does


class SceneInfo(NamedTuple):
    """The contents of a scene's files, in their original coordinate frame."""

    image_directory: Path
    cameras: List[CameraInfo]
    points: Optional[Tuple[Tensor, Tensor]]  # float64 positions and colors in [0, 1]


class ImageDirectory:
    """Resolves file names like Windows and macOS: ignoring case and Unicode normalization form."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._listings: Dict[Path, Dict[str, str]] = {}

    def find_image(self, name: str) -> Optional[Path]:
        """Blender scenes list names without an extension, and downscaled copies can have another extension."""
        stem, extension = os.path.splitext(name)
        stems = [name, stem] if extension.lower() in _SUFFIXES else [name]
        names = [name, *(stem + suffix for stem in stems for suffix in _SUFFIXES)]
        return next((path for path in map(self.resolve_path, names) if path.is_file()), None)

    def resolve_path(self, name: str) -> Path:
        path = self._directory
        for part in Path(name.replace("\\", "/")).parts:
            if not (path / part).exists() and path.is_dir():
                if path not in self._listings:
                    self._listings[path] = {_normalize_name(entry): entry for entry in os.listdir(path)}
                part = self._listings[path].get(_normalize_name(part), part)
            path /= part
        return path

    @contextlib.contextmanager
    def open_image(self, name: str) -> Iterator[Image.Image]:
        path = self.find_image(name)
        require(path, f"{self._directory / name} is missing; restore it")
        try:
            with _disable_pixel_limit(), Image.open(str(path)) as image:
                message = f"{path} is {image.width}×{image.height}, over the limit of {MAX_PIXELS:,} pixels"
                require(image.width * image.height <= MAX_PIXELS, f"{message}; downscale it")
                yield image
        except OSError as error:
            raise AddonsError(f"cannot read the image {path} ({error}); replace it") from error

    def read_size(self, name: str) -> Tuple[int, int]:
        with self.open_image(name) as image:
            return image.size


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def load_views(directory: Path, cameras: Sequence[CameraInfo], max_side: int) -> Tuple[List[View], bytes]:
    """Return the views sorted by name, and the digest input for their images and cameras."""
    view_count = len(cameras)
    require(view_count <= MAX_VIEWS, f"{directory} has {view_count:,} posed images, over the limit of {MAX_VIEWS:,}")
    images = ImageDirectory(directory)
    normalized = (camera._replace(name=Path(camera.name.replace("\\", "/")).as_posix()) for camera in cameras)
    ordered = _drop_missing_images(directory, images, sorted(normalized, key=lambda camera: camera.name))
    scales = [_compute_scale(camera, images.read_size(camera.name), max_side) for camera in ordered]
    sizes = [scale_size(camera.pinhole.size, scale) for camera, scale in zip(ordered, scales)]
    is_cached = 3 * sum(width * height for width, height in sizes) <= MAX_CACHED_BYTES
    read_pixels = functools.lru_cache(None if is_cached else 2)(lambda i: _read_pixels(images, ordered[i], scales[i]))
    with _disable_pixel_limit(), ThreadPoolExecutor(torch.get_num_threads()) as pool:
        # Read uncached images too, so that a corrupt file fails now rather than hours into training.
        digests = list(pool.map(lambda i: hashlib.sha256(read_pixels(i).numpy().data).digest(), range(len(ordered))))
    views = []
    for index, ((name, pose, pinhole, *_), size) in enumerate(zip(ordered, sizes)):
        pixels = read_pixels(index) if is_cached else functools.partial(read_pixels, index)
        view_name = f"{name} {pinhole.face}".strip()
        views.append(View(view_name, pinhole.face_rotation @ pose, pinhole.compute_intrinsics(size), pixels, size))
        digests.append(pose.numpy().tobytes() + _serialize_pinhole(pinhole))
    return views, b"".join(digests)


def _serialize_pinhole(pinhole: Pinhole) -> bytes:
    """Stored format: any change to this text changes the scene digest and invalidates users' checkpoints."""
    lens = pinhole.lens and "Lens(model={!r}, width={!r}, height={!r}, parameters={!r})".format(*pinhole.lens)
    template = "Pinhole(size={!r}, focal={!r}, centre={!r}, lens={}, face={!r})"
    return template.format(pinhole.size, pinhole.focal, pinhole.principal_point, lens, pinhole.face).encode()


def _drop_missing_images(directory: Path, images: ImageDirectory, cameras: List[CameraInfo]) -> List[CameraInfo]:
    """Published datasets list images that were later deleted for being blurry."""
    names = dict.fromkeys(camera.name for camera in cameras)
    missing = dict.fromkeys(name for name in names if not images.find_image(name))
    message = f"{len(missing)} of the {len(names)} posed images are missing, e.g. {directory / next(iter(missing), '')}"
    require(len(names) >= 2, f"{directory} has {len(names)} posed images; training needs at least 2")
    require(len(names) - len(missing) >= 2, f"{message}; restore them")
    if missing:
        logger.warning("%s; they are skipped", message)
    return [camera for camera in cameras if camera.name not in missing]


def _get_source_size(pinhole: Pinhole) -> Tuple[float, float]:
    return pinhole.size if pinhole.lens is None else (pinhole.lens.width, pinhole.lens.height)


def scale_size(size: Sequence[float], scale: Sequence[float]) -> Tuple[int, int]:
    return max(1, round(size[0] * scale[0])), max(1, round(size[1] * scale[1]))


def compute_3dgs_size(width: float, height: float, resolution: float) -> Tuple[int, int]:
    """`resolution` is a divisor, a width, or negative for a width of at most 1,600."""
    if resolution in (1, 2, 4, 8):
        return scale_size((width, height), (1 / resolution, 1 / resolution))
    divisor = max(1, width / _DEFAULT_MAX_WIDTH) if resolution < 0 else width / resolution
    return max(1, int(width / divisor)), max(1, int(height / divisor))


def _compute_scale(camera: CameraInfo, size: Tuple[int, int], max_side: int) -> Tuple[float, float]:
    """Return the x and y scale from camera pixels to training image pixels."""
    pinhole, (width, height) = camera.pinhole, size
    camera_width, camera_height = _get_source_size(pinhole)
    numbers = [*camera.world_to_camera.flatten().tolist(), *pinhole.size, *pinhole.focal, *pinhole.principal_point]
    require(
        np.isfinite(numbers).all() and min(*pinhole.size, *pinhole.focal) > 0,
        f"the camera of {camera.name} has a non-finite value, or a size or focal length of 0 or less",
    )
    require(
        abs(width * camera_height / camera_width - height) <= max(1, _ASPECT_TOLERANCE * height),
        f"{camera.name} is {width}×{height} but its camera is {camera_width:g}×{camera_height:g}; "
        "the aspect ratios must match, so use the unrotated images that the poses were computed from",
    )
    if camera.resolution is not None:
        width, height = compute_3dgs_size(width, height, camera.resolution)
        return width / camera_width, height / camera_height
    scale_x, scale_y = width / camera_width, height / camera_height
    downscale = min(1, max_side / max(pinhole.size[0] * scale_x, pinhole.size[1] * scale_y))
    return scale_x * downscale, scale_y * downscale


def _read_pixels(images: ImageDirectory, camera: CameraInfo, scale: Tuple[float, float]) -> Tensor:
    """Return uint8 pixels in the channel layout of `View`."""
    size, transparency = scale_size(_get_source_size(camera.pinhole), scale), None
    resampling = Image.Resampling.LANCZOS if camera.resolution is None else Image.Resampling.BICUBIC
    with images.open_image(camera.name) as file:
        image = _convert_to_8bit(file)
    if camera.has_transparency and image.mode == "RGBA":
        alpha = image.getchannel("A")
        transparency = ImageOps.invert(alpha).resize(size, resampling)
        image = ImageChops.multiply(image.convert("RGB"), alpha.convert("RGB"))
    image = image.resize(size, resampling)
    if camera.mask:
        with images.open_image(camera.mask) as file:
            mask = file.convert("L").point(lambda value: 255 * (value > 0))
        image.putalpha(mask.resize(size, Image.Resampling.BOX))
    layers = [image] if transparency is None else [image.convert("RGBA"), transparency]
    channels = np.dstack([np.array(layer) for layer in layers])
    pixels = torch.from_numpy(channels).permute(2, 0, 1).contiguous()
    pinhole = camera.pinhole
    return pixels if pinhole.lens is None else undistort_image(pixels, pinhole, scale_size(pinhole.size, scale))


def _convert_to_8bit(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # Pillow's conversion clips 16-bit grayscale
        image = Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8))
    if "A" in image.getbands() or "transparency" in image.info:
        image = image.convert("RGBA")
        if np.asarray(image.getchannel("A")).min() < 255:
            return image
    return image.convert("RGB")
