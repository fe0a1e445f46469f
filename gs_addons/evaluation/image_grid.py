"""Preview of a held-out view: the rendered image, the ground-truth image and the blur map side by side."""

from pathlib import Path
from typing import Any, Dict, Sequence

from matplotlib import colormaps
from PIL import Image, ImageDraw
from torch import Tensor

from ..common.files import open_atomic
from ..datasets.views import sample_evenly

BLUR_RANGE = 4.0
CAPTIONS = {"render": "render", "gt": "ground truth", "blur": f"blur map, 0 to {BLUR_RANGE:g} px"}
_CAPTION_HEIGHT = 16
PREVIEW_COUNT = 3


def select_preview_views(test_views: Sequence[Any]) -> Sequence[Any]:
    return sample_evenly(test_views, PREVIEW_COUNT)


def convert_to_pil_image(image: Tensor) -> Image.Image:
    return Image.fromarray(image.clamp(0, 1).mul(255).round().byte().permute(1, 2, 0).cpu().numpy())


def build_grid_images(image: Tensor, gt_image: Tensor, blur_map: Tensor) -> Dict[str, Image.Image]:
    colored = colormaps["magma"]((blur_map / BLUR_RANGE).cpu().numpy(), bytes=True)[..., :3]
    render, ground_truth = convert_to_pil_image(image), convert_to_pil_image(gt_image)
    return {"render": render, "gt": ground_truth, "blur": Image.fromarray(colored)}


def write_image_grid(path: Path, grid_images: Dict[str, Image.Image]) -> None:
    width, height = grid_images["gt"].size
    image_grid = Image.new("RGB", (width * len(grid_images), height + _CAPTION_HEIGHT), "white")
    for index, (name, image) in enumerate(grid_images.items()):
        image_grid.paste(image, (index * width, _CAPTION_HEIGHT))
        ImageDraw.Draw(image_grid).text((index * width + 4, 2), CAPTIONS[name], fill="black")
    with open_atomic(path) as file:
        image_grid.save(file, "PNG")


def read_image_grid(path: Path) -> Dict[str, Image.Image]:
    with Image.open(path) as image_grid:
        width = image_grid.width // len(CAPTIONS)
        boxes = ((i * width, _CAPTION_HEIGHT, (i + 1) * width, image_grid.height) for i in range(len(CAPTIONS)))
        return {name: image_grid.crop(box) for name, box in zip(CAPTIONS, boxes)}
