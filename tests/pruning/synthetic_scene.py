"""A small random model, and a scene of its exact renders."""

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from gs_addons.datasets.views import Scene, View
from gs_addons.pruning.targets import render_targets
from gs_addons.trainer.model import create_initial_values, create_trained_model

CPU = torch.device("cpu")
POINTS = (torch.rand(150, 3, generator=torch.Generator().manual_seed(0)) - 0.4) * torch.tensor([2.5, 1.8, 1.0])


def create_values(rotation=None, scale=1.0, translation=0.0):
    values = create_initial_values(POINTS, 0.5 + 0.5 * (9 * POINTS).sin(), 0, opacity=0.9, size=0.25)
    positions = scale * POINTS.double().numpy() @ (np.eye(3) if rotation is None else rotation).T + translation
    return {**values, "xyz": torch.tensor(positions), "scaling": values["scaling"] + float(np.log(scale))}


def create_model(values):
    return create_trained_model({**values, "xyz": values["xyz"].float()}, 1.0, CPU)


def create_scene(scale=1.0, view_count=4, **settings):
    """Cameras at a distance of 4 * `scale` from the origin."""
    views, intrinsics = [], torch.tensor([[36.0, 0, 16], [0, 36, 16], [0, 0, 1]])
    for index in range(view_count):
        pose = torch.eye(4)
        pose[:3, :3] = torch.tensor(Rotation.from_euler("yx", [1.3 * index, 0.4]).as_matrix())
        pose[2, 3] = 4 * scale
        views.append(View(str(index), pose, intrinsics, torch.zeros(3, 0, 0), (32, 32)).replace_settings(**settings))
    views = render_targets(create_model(create_values(scale=scale)), views)
    return Scene(
        "scene",
        [view.replace_settings(is_antialiased=False, kernel_size=None) for view in views],
        scale * POINTS,
        POINTS,
    )
