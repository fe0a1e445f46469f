"""Writes the image that compares views of the input model with those of the written file."""

from __future__ import annotations

import contextlib
import itertools
from pathlib import Path
from typing import List, Sequence, Tuple

import torch
from PIL import Image, ImageDraw, PngImagePlugin

from ..datasets.views import View
from ..evaluation.image_grid import convert_to_pil_image
from ..trainer.job import evaluate_model
from ..trainer.model import Gaussians
from ..trainer.rendering import render_model

_MIN_WIDTH, _MAX_WIDTH, _CAPTION_HEIGHT = 320, 1600, 16  # of one render, in pixels
_DIFFERENCE_GAIN = 4
_SOFTWARE_TAG = "Software", "gs-addons prune"


@torch.no_grad()
def build_comparison_image(before: Gaussians, after: Gaussians, views: Sequence[View]) -> Image.Image:
    """One row per view, with the render before, the render after, and their difference."""
    psnrs = [[evaluate_model(model, [view], None)["psnr"] or 0.0 for model in (before, after)] for view in views]
    selection = _select_views(psnrs)
    width = min(_MAX_WIDTH, max(_MIN_WIDTH, views[0].image_width))
    heights = [max(1, round(width * views[index].image_height / views[index].image_width)) for index, _ in selection]
    grid, top = Image.new("RGB", (3 * width, sum(heights) + len(heights) * _CAPTION_HEIGHT), "white"), 0
    for (index, label), height in zip(selection, heights):
        images = [render_model(model, views[index]).image.clamp(0, 1) for model in (before, after)]
        images.append(_DIFFERENCE_GAIN * (images[1] - images[0]).abs())
        name = views[index].image_name.encode("ascii", "replace").decode()  # for Pillow's default font
        captions = f"before, {psnrs[index][0]:.2f} dB: {name}", f"after, {psnrs[index][1]:.2f} dB: {label}"
        for column, (image, caption) in enumerate(zip(images, (*captions, f"difference x {_DIFFERENCE_GAIN}"))):
            grid.paste(convert_to_pil_image(image).resize((width, height)), (column * width, top + _CAPTION_HEIGHT))
            ImageDraw.Draw(grid).text((column * width + 4, top + 2), caption, fill="black")
        top += height + _CAPTION_HEIGHT
    return grid


def _select_views(psnrs: Sequence[Sequence[float]]) -> List[Tuple[int, str]]:
    """`psnrs` has (before, after) for each view. Returns the index and label of up to four views."""
    order = sorted(range(len(psnrs)), key=lambda index: psnrs[index][1] - psnrs[index][0])
    lowest = min(order, key=lambda index: psnrs[index][1])
    indices = order[0], lowest, order[len(order) // 2], order[-1]
    labels = "worst change", "lowest PSNR", "median change", "best change"
    return [(i, ", ".join(label for j, label in zip(indices, labels) if i == j)) for i in dict.fromkeys(indices)]


def write_comparison_image(image: Image.Image, model_path: Path, overwrite: bool) -> Path:
    """Use the first unused name. With `overwrite`, replace an image that an earlier run wrote for `model_path`."""
    metadata = PngImagePlugin.PngInfo()
    metadata.add_text(*_SOFTWARE_TAG)
    for number in itertools.count(1):
        path = model_path.with_name(f"{model_path.name}.comparison{'' if number == 1 else f'_{number}'}.png")
        if overwrite and _has_software_tag(path):
            path.unlink()
        with contextlib.suppress(FileExistsError), open(path, "xb") as file:
            image.save(file, "PNG", pnginfo=metadata)
            break
    return path


def _has_software_tag(path: Path) -> bool:
    with contextlib.suppress(OSError), Image.open(path) as image:
        return _SOFTWARE_TAG in image.info.items()
    return False
