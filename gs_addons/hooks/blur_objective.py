"""SharpGS's objective: the loss between the render and a blurred target, plus a penalty on blur in flat regions."""

from __future__ import annotations

import contextlib
import math
from typing import Optional

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core import Frame
from ..core.renderer import resize_image
from ..ops import photometric_error, photometric_loss, variable_blur

MAX_BLUR = 20.0
DETAIL_RADIUS = 60  # of the kernel that measures detail, in pixels; it is 3σ
_DETAIL_SIGMA = 4  # the image is downscaled until that kernel has about this σ
_DETAIL_FLOOR = 0.05  # keeps rounding noise in a flat image from being normalized to full detail
# On a GPU, running the blur's backward pass on autograd's device thread costs more than the kernels. Not in torch 1.12.
_set_autograd_multithreading = getattr(torch.autograd, "set_multithreading_enabled", contextlib.nullcontext)


def compute_blur_map_gradient(
    frame: Frame, blur_map: Tensor, penalty: float, reference_pixels: int, detail_radius: int = DETAIL_RADIUS
) -> Tensor:
    """Return the objective's gradient with respect to `blur_map` [H,W], which holds σ/20.

    σ is in pixels, so larger images are downscaled to `reference_pixels` to make it independent of the resolution.
    """
    height, width = blur_map.shape
    scale = min(1, math.sqrt(reference_pixels / (height * width)))
    size = max(1, round(height * scale)), max(1, round(width * scale))
    _, image, target, mask = frame.resize_images(size)
    with torch.enable_grad():
        blur_map = blur_map.detach().requires_grad_()
        levels = resize_image(blur_map[None], size)[0]
        # Computed before the loss, so that their intermediate images are not in memory together.
        flatness = 1 - compute_detail_weight(target, mask, detail_radius) if penalty else None
        loss = (1 - penalty) * photometric_loss(variable_blur(target, levels * MAX_BLUR, mask), image, mask)
        if flatness is not None:
            loss = loss + penalty * (levels * (flatness if mask is None else flatness * mask)).mean()
    with _set_autograd_multithreading(False):
        return torch.autograd.grad(loss, blur_map)[0]


def compute_detail_weight(target: Tensor, mask: Optional[Tensor], radius: int = DETAIL_RADIUS) -> Tensor:
    """Return w_d [H,W] in [0, 1]: the error between `target` and `target` blurred at σ = `radius`/3, over its maximum.

    The blur runs on a downscaled copy. That is cheap enough to repeat, so no per-view cache is needed.
    """
    size, factor = target.shape[1:], max(1, radius // (3 * _DETAIL_SIGMA))
    downscaled_size = [-(-side // factor) for side in size]
    if mask is None:
        downscaled, coverage = resize_image(target, downscaled_size), None
    else:
        coverage = resize_image(mask[None].float(), downscaled_size)[0]
        downscaled = resize_image(target.masked_fill(~mask, 0), downscaled_size) / coverage.clamp(min=1e-6)
        coverage = coverage + 1e-6  # fills masked pixels with their neighbors' color before upscaling
    blurred = variable_blur(downscaled, torch.full_like(downscaled[0], radius / 3 / factor), coverage)
    upscaled = F.interpolate(blurred[None], size, mode="bilinear", align_corners=False)[0]
    error = photometric_error(target, upscaled, mask)
    return error / error.max().clamp(min=_DETAIL_FLOOR)
