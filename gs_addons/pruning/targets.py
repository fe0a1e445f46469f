"""Builds fine-tuning targets from the renders of the input model."""

from __future__ import annotations

import functools
from typing import Callable, List, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..datasets import images
from ..datasets.views import View
from ..trainer.model import Gaussians
from ..trainer.rendering import render_model

BACKGROUNDS = {"black": torch.zeros(3), "white": torch.ones(3)}
_GRID_SIDE = 96  # cells along the longer image side; averaging over a cell suppresses noise and fine detail
_MIN_EDIT_ERROR = 0.1  # in any color channel
_EDIT_MARGIN = 2  # in cells


def render_targets(model: Gaussians, views: Sequence[View]) -> List[View]:
    """Return `views` with the model's renders as ground truth."""
    return _replace_pixels(views, functools.partial(_render_pixels, model))


def preserve_edits(model: Gaussians, views: Sequence[View]) -> List[View]:
    """Replace the image regions that contradict `model` with its render, so that a deleted object is not relearned."""

    def blend_pixels(view: View) -> Tensor:
        rendered, pixels = _render_pixels(model, view), view.pixels.clone()
        channels = [0, 1, 2, 4] if view.has_transparency else [0, 1, 2]
        rendered = rendered[channels].to(pixels.device)
        error = (rendered.float() - pixels[channels]) / 255 * (pixels[3] / 255 if len(pixels) > 3 else 1)
        cell_size = max(1, round(max(view.size) / _GRID_SIDE))
        cell_errors = F.avg_pool2d(error, cell_size, ceil_mode=True).abs().amax(0, keepdim=True)
        is_edited = F.max_pool2d(cell_errors, 2 * _EDIT_MARGIN + 1, 1, _EDIT_MARGIN)[0] > _MIN_EDIT_ERROR
        is_edited = is_edited.repeat_interleave(cell_size, 0).repeat_interleave(cell_size, 1)
        pixels[channels] = rendered.where(is_edited[: view.image_height, : view.image_width], pixels[channels])
        return pixels

    return _replace_pixels(views, blend_pixels)


@torch.no_grad()
def _render_pixels(model: Gaussians, view: View) -> Tensor:
    if view.has_transparency:  # the five-channel layout of `View`
        black, white = (render_model(model, view.replace_background(color)).image for color in BACKGROUNDS.values())
        image = torch.cat([black, torch.ones_like(black[:1]), (white - black)[:1]])
    else:
        image = render_model(model, view).image
    return image.clamp(0, 1).mul(255).round().byte()


def _replace_pixels(views: Sequence[View], compute_pixels: Callable[[View], Tensor]) -> List[View]:
    """The pixels are computed lazily above MAX_CACHED_BYTES."""
    if 3 * sum(view.image_width * view.image_height for view in views) <= images.MAX_CACHED_BYTES:
        return [view.replace_pixels(compute_pixels(view)) for view in views]
    cached = functools.lru_cache(maxsize=2)(compute_pixels)
    return [view.replace_pixels(functools.partial(cached, view)) for view in views]
