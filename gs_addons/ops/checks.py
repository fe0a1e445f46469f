"""Argument checks shared by the operations."""

from typing import Sequence

from torch import Tensor

from ..common.errors import AddonsError


def check_image(name: str, image: Tensor) -> None:
    if image.dim() != 3 or image.numel() == 0 or not image.is_floating_point():
        raise AddonsError(f"{name} must be a non-empty float tensor [C,H,W], not {image.dtype} {list(image.shape)}")


def check_shape_and_device(
    name: str, tensor: Tensor, shape: Sequence[int], reference: Tensor, reference_name: str = "image"
) -> None:
    if tensor.shape != shape:
        raise AddonsError(f"{name} must have shape {list(shape)} to match {reference_name}, not {list(tensor.shape)}")
    if tensor.device != reference.device:
        raise AddonsError(f"{name} must be on {reference.device} like {reference_name}, not on {tensor.device}")
