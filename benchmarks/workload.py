"""Synthetic workloads: the demo scene's surfaces at any image size and Gaussian count."""

import functools
import math

import torch
import torch.nn.functional as F

from gs_addons.datasets.demo import demo_scene
from gs_addons.datasets.views import View
from gs_addons.trainer.model import ClassicGaussians, create_initial_values

VIEW_COUNT = 8


@functools.lru_cache(maxsize=None)
def _load_demo():
    demo = demo_scene(128)
    return demo, create_initial_values(demo.points, demo.colors, sh_degree=3, opacity=0.3, size=0.5)


def create_views(width, height, device):
    demo, views = _load_demo()[0], []
    for view in demo.views[:: len(demo.views) // VIEW_COUNT]:
        pixels = F.interpolate(view.pixels[None], (height, width))[0]
        scaling = torch.tensor([[width / view.image_width], [height / view.image_height], [1]])
        views.append(View(view.image_name, view.world_to_camera, view.intrinsics * scaling, pixels, (width, height)))
    return [view.to(device) for view in views]


def create_model(gaussian_count, device):
    demo, initial_tensors = _load_demo()
    generator = torch.Generator().manual_seed(0)
    indices = torch.randint(len(demo.points), (gaussian_count,), generator=generator)
    values = {name: tensor[indices] for name, tensor in initial_tensors.items()}
    values["xyz"] += values["scaling"].exp() * torch.randn(gaussian_count, 3, generator=generator)
    values["scaling"] += 0.5 * math.log(len(demo.points) / gaussian_count)  # keeps the covered area constant
    model = ClassicGaussians(values, demo.extent, device)
    model.active_sh_degree = 3
    return model
