"""Emulates a fork's custom rasterizer: renders like 3DGS, and returns placeholders for any additional outputs."""

from __future__ import annotations

import functools
import re
import sys
from types import FrameType, SimpleNamespace
from typing import Any, Callable, Dict, Iterator, List, Sequence, Tuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..common.errors import require
from ..common.log import logger
from ..patching.call_sites import OutputTarget, find_output_targets
from ..rasterizer import GaussianRasterizer
from ..rasterizer.function import rasterize_gaussians
from ..rasterizer.inputs import RasterOptions
from ..rasterizer.variants import INPUTS
from .contracts import SparseGaussianAdam, require_float32

_IMAGE_PATTERN = re.compile(r"image|img|picture|color|render$")
_PER_PIXEL_PATTERN = re.compile(r"^render|image|img|map|(depth|alpha|normal|opacity|opac|feature|feats)$")
_THREE_CHANNEL_PATTERN = re.compile("normal|coord|flow")
_ONE_CHANNEL_PATTERN = re.compile("depth|alpha|opac|dist")
_PER_GAUSSIAN_PATTERN = re.compile("count|sum|score|weight")
_DEFAULT_TARGETS = OutputTarget("image", 0), OutputTarget("radii", 0)
_SURFEL_THICKNESS = 1e-3  # a surfel's third scale, as a fraction of its smaller scale


def build_generic_members(image_channels: int) -> Dict[str, Any]:
    class GenericRasterizer:
        takes_logits = False  # some rasterizers apply the opacity sigmoid themselves

        def __init__(self, raster_settings: Any) -> None:
            self.raster_settings = raster_settings

        def __call__(self, *args: Any, **kwargs: Any) -> _Outputs:
            arguments = {**dict(zip(INPUTS, args)), **kwargs}
            if self.takes_logits or bool((arguments["opacities"] < 0).any()):
                type(self).takes_logits, arguments["opacities"] = True, arguments["opacities"].sigmoid()
            return _Outputs(self.raster_settings, arguments, image_channels)

        def __getattr__(self, name: str) -> Callable[..., Any]:
            """Treat any other method as a forward pass with different outputs."""
            return self.__call__

        markVisible = GaussianRasterizer.markVisible

    return {
        "GaussianRasterizer": GenericRasterizer,
        "GaussianRasterizationSettings": SimpleNamespace,
        "SparseGaussianAdam": SparseGaussianAdam,
    }


class _Outputs:
    """Infers the number and meaning of the outputs from the variable names that the caller unpacks them into."""

    def __init__(self, settings: Any, arguments: Dict[str, Any], image_channels: int) -> None:
        tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
        inputs = {name: tensor for name, tensor in tensors.items() if name in (*INPUTS, "dc")}
        extras = {name: tensor for name, tensor in tensors.items() if name not in inputs}
        require_float32(**inputs)
        screens = [tensor for name, tensor in tensors.items() if name.startswith("means2D")]
        inputs["means2D"] = sum(map(_convert_screen_points, screens), torch.zeros_like(inputs["means3D"]))
        if "scales" in inputs and inputs["scales"].shape[1] == 2:
            thickness = _SURFEL_THICKNESS * inputs["scales"].detach().amin(1, True)
            inputs["scales"] = torch.cat([inputs["scales"], thickness], 1)
        inputs["opacities"] = inputs["opacities"].unsqueeze(-1).flatten(1).mean(1, True)
        if not hasattr(settings, "bg"):  # some forks pass a background image as an input instead
            settings.bg = next((t[:3, 0, 0].detach() for name, t in extras.items() if "bg" in name), torch.zeros(3))
        absolute = hasattr(settings, "kernel_size") or any(screen.shape[1] > 3 for screen in screens)
        options = RasterOptions(counts_pixels=True, has_absolute_gradient=absolute, is_opaque=True)
        self._raster = rasterize_gaussians(settings, options, **inputs)
        # The fork may read the gradients of its additional inputs, so connect them to the graph.
        image = sum((0 * tensor.sum() for tensor in extras.values() if tensor.requires_grad), self._raster.image)
        for tensor in extras.values():  # a temporary zero tensor collects a score in its gradient
            if type(tensor) is Tensor and tensor.is_leaf and tensor.requires_grad and not tensor.any():
                is_per_row = tensor.numel() == len(self._raster.radii)
                image = image + (tensor.view(-1, 1) * self._raster.pixel_counts).sum() if is_per_row else image
        self._image = F.pad(image, (0, 0, 0, 0, 0, image_channels - 3), value=1.0)
        self._features = [t for name, t in extras.items() if t.dim() > 1 and not name.startswith("means2D")]

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self._build_outputs(_get_frame_targets(sys._getframe(1)) or _DEFAULT_TARGETS))

    def __getitem__(self, index: int) -> Tensor:
        require(
            isinstance(index, int), f"the trainer reads its rasterizer's output {index!r}, which --cpu cannot emulate"
        )
        extra_targets = [*_get_frame_targets(sys._getframe(1)), OutputTarget("_", 0)][: index >= len(_DEFAULT_TARGETS)]
        return self._build_outputs([*_DEFAULT_TARGETS, *extra_targets])[min(index, len(_DEFAULT_TARGETS))]

    def _build_outputs(self, targets: Sequence[OutputTarget]) -> List[Tensor]:
        image_indices = [index for index, target in enumerate(targets) if _IMAGE_PATTERN.search(target.name)]
        is_first_image = not _PER_GAUSSIAN_PATTERN.search(targets[0].name)
        radii_index = next((index for index, target in enumerate(targets) if "radii" in target.name), 1)
        images = dict.fromkeys(image_indices[:1] or [0] * is_first_image, self._image)
        outputs = {radii_index: self._raster.radii, **images}
        placeholder_names = [target.name for i, target in enumerate(targets) if i not in outputs and target.name != "_"]
        _warn_once(tuple(placeholder_names + ["image channels after the third"] * (len(self._image) > 3)))
        return [outputs[i] if i in outputs else self._create_placeholder(target) for i, target in enumerate(targets)]

    def _create_placeholder(self, target: OutputTarget) -> Tensor:
        """Return ones for a per-pixel output, else pixel coverage, so that densifying by that score still works."""
        name, features = target.name.lower(), self._features
        if not _PER_PIXEL_PATTERN.search(name):
            return self._raster.pixel_counts[:, 0].clone()
        default_count = 1 if _ONE_CHANNEL_PATTERN.search(name) or not features else features[0].shape[-1]
        channel_count = 3 if _THREE_CHANNEL_PATTERN.search(name) else default_count
        return torch.ones(max(channel_count, target.channels), *self._raster.image.shape[1:])


def _get_frame_targets(frame: FrameType) -> List[OutputTarget]:
    return find_output_targets(frame.f_code.co_filename, frame.f_lineno)


def _convert_screen_points(screen: Tensor) -> Tensor:
    """Convert `screen` to [N,3]. Columns after the second split the absolute gradient evenly."""
    return F.pad(screen, (0, 1)) if screen.shape[1] == 2 else torch.cat([screen[:, :2], screen[:, 2:].mean(1, True)], 1)


@functools.lru_cache(maxsize=None)
def _warn_once(placeholders: Tuple[str, ...]) -> None:
    suffix = f"; these outputs are only placeholders: {', '.join(placeholders)}" if placeholders else ""
    logger.warning("this fork's custom rasterizer is replaced by a standard 3DGS rasterizer%s", suffix)
