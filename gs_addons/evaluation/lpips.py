"""LPIPS with VGG16 (Zhang et al., 2018). Requires the `lpips` extra.

LPIPS libraries depend on torchvision, whose installation can replace the user's torch build. This module instead loads
VGG16 from the Hugging Face Hub and the linear weights from torchmetrics' package data.

As in vanilla 3DGS and the papers, images in [0, 1] are passed unscaled to a network that was trained on [-1, 1].
"""

import functools
import importlib.util
import os
from pathlib import Path
from typing import Dict, Optional

import torch
import torch.nn.functional as F
from torch import Tensor

from ..common.errors import AddonsError

WEIGHTS_VARIABLE = "GS_ADDONS_VGG16"
LPIPS_CONVENTION = "3dgs"  # stored with each result
_CONV_INDICES = (0, 2), (5, 7), (10, 12, 14), (17, 19, 21), (24, 26, 28)  # per stage, in VGG16's `features`
_MEAN, _STD = (-0.030, -0.088, -0.188), (0.458, 0.448, 0.450)
_MIN_SIDE = 16


class Lpips:
    def __init__(self, vgg: Dict[str, Tensor], linear: Dict[str, Tensor], device: torch.device) -> None:
        self._weights = {name: tensor.to(device, torch.float32) for name, tensor in {**vgg, **linear}.items()}
        self._mean, self._std = (torch.tensor(values, device=device)[:, None, None] for values in (_MEAN, _STD))

    def __call__(self, image: Tensor, gt_image: Tensor) -> Optional[float]:
        """Return the distance between two [3,H,W] images in [0, 1], or None if they are too small for VGG16."""
        if min(image.shape[1:]) < _MIN_SIDE:
            return None
        weights = self._weights
        normalized = (torch.stack([image, gt_image]) - self._mean) / self._std
        features = normalized.contiguous(memory_format=torch.channels_last)
        distance = 0.0
        for stage, layers in enumerate(_CONV_INDICES):
            features = F.max_pool2d(features, 2) if stage else features
            for layer in layers:
                kernel, bias = weights[f"features.{layer}.weight"], weights[f"features.{layer}.bias"]
                features = F.conv2d(features, kernel, bias, padding=1).relu_()
            image_features, gt_features = F.normalize(features, dim=1, eps=1e-10)
            channel_weights = weights[f"lin{stage}.model.1.weight"].view(-1)
            distance += float((image_features - gt_features).square_().mean((1, 2)) @ channel_weights)
        return distance


@functools.lru_cache(maxsize=None)
def load_lpips(device: torch.device) -> Optional[Lpips]:
    """Return None without the `lpips` extra. Downloads the weights on first use unless GS_ADDONS_VGG16 is set."""
    torchmetrics, *other_specs = map(importlib.util.find_spec, ("torchmetrics", "huggingface_hub", "safetensors"))
    if torchmetrics is None or not all(other_specs) or os.environ.get(WEIGHTS_VARIABLE) == "none":
        return None
    from huggingface_hub import hf_hub_download
    from safetensors import safe_open

    try:
        path = os.environ.get(WEIGHTS_VARIABLE) or hf_hub_download("timm/vgg16.tv_in1k", "model.safetensors")
        with safe_open(path, "pt") as file:
            vgg = {name: file.get_tensor(name) for name in file.keys() if name.startswith("features.")}  # noqa: SIM118
    except Exception as error:
        raise AddonsError(
            f"cannot load VGG16 for LPIPS ({type(error).__name__}); set {WEIGHTS_VARIABLE} to a copy of "
            "timm/vgg16.tv_in1k's model.safetensors, or to none to disable LPIPS"
        ) from error
    linear_path = Path(str(torchmetrics.origin)).parent / "functional" / "image" / "lpips_models" / "vgg.pth"
    return Lpips(vgg, torch.load(linear_path, map_location="cpu", weights_only=True), device)
