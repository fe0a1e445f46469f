"""Small inputs for the rasterizer."""

from types import SimpleNamespace

import torch
import torch.nn.functional as F
from oracles import compute_reference_rotations

from gs_addons.datasets.views import View


def create_settings(width=45, height=37, **overrides):
    pose = torch.eye(4)
    pose[:3, :3] = compute_reference_rotations(F.normalize(torch.tensor([[1.0, 0.1, -0.2, 0.3]])))[0]
    pose[:3, 3] = torch.tensor([0.1, -0.2, 3.0])
    intrinsics = torch.tensor([[50.0, 0, width / 2 + 2], [0, 45, height / 2 - 1], [0, 0, 1]])
    view = View("", pose, intrinsics, torch.zeros(3, height, width, dtype=torch.uint8), (width, height))
    fields = {"image_height": height, "image_width": width, "tanfovx": view.tan_x, "tanfovy": view.tan_y}
    fields.update(viewmatrix=view.world_view_transform, projmatrix=view.full_proj_transform, campos=view.camera_center)
    fields.update(bg=torch.tensor([0.2, 0.9, 0.5]), scale_modifier=1.0, sh_degree=3, prefiltered=False, debug=False)
    return SimpleNamespace(**{**fields, **overrides})


def create_gaussians(count=150, spread=1.2):
    """Includes Gaussians behind the camera, outside the view, and opaque enough for MAX_ALPHA and early termination."""
    return {
        "means3D": spread * torch.randn(count, 3),
        "means2D": torch.zeros(count, 3),
        "opacities": (4 * torch.randn(count, 1) + 1).sigmoid(),
        "shs": 0.6 * torch.randn(count, 16, 3),
        "scales": (0.8 * torch.randn(count, 3) - 2).exp(),
        "rotations": F.normalize(torch.randn(count, 4)),
    }


def clone_as_leaves(inputs, dtype=torch.float32, device="cpu"):
    """The clones are only 4-byte aligned, like slices of a larger buffer."""
    padded = {name: F.pad(tensor.detach().flatten(), (1, 0)).to(device, dtype) for name, tensor in inputs.items()}
    return {name: padded[name][1:].view(tensor.shape).requires_grad_() for name, tensor in inputs.items()}


def move_settings(settings, device):
    return SimpleNamespace(**{k: v.to(device) if torch.is_tensor(v) else v for k, v in vars(settings).items()})
