"""Stores the float32 images of a trainer's views as uint8 on the GPU, where that changes no value."""

import inspect
from typing import Any, Iterable, Optional, Tuple

import torch
from torch import Tensor

_ATTRIBUTES = "original_image", "alpha_mask"


class _PackedImage:
    def __init__(self, image: Tensor) -> None:
        self.pixels = (image * 255).round_().byte()
        # On a GPU, dividing by a Python number multiplies by its reciprocal, which rounds differently.
        self.divisor = image.new_full((), 255)

    def decode(self) -> Tensor:
        return self.pixels / self.divisor


class _ImageAttribute:
    """A descriptor on the views' class. It keeps the latest decoded image, so that an in-place edit is not lost."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._latest: Optional[Tuple[dict, _PackedImage, Tensor]] = None

    def __get__(self, view: Any, _: type) -> Any:
        if view is None or self._name not in vars(view):
            raise AttributeError(self._name)
        value = vars(view)[self._name]
        if not isinstance(value, _PackedImage):
            return value
        if self._latest is not None:
            attributes, packed, image = self._latest
            if packed is value:
                return image
            if image._version and attributes.get(self._name) is packed:
                attributes[self._name] = image
        with torch.inference_mode(False):  # an inference tensor has no version counter
            self._latest = vars(view), value, value.decode()
        return self._latest[2]

    def __set__(self, view: Any, value: Any) -> None:
        vars(view)[self._name] = value

    def __delete__(self, view: Any) -> None:
        del vars(view)[self._name]


def pack_images(views: Iterable[Any], device: torch.device) -> int:
    """Pack the images that are on `device`, and return their number."""
    packed_count = 0
    for view, name in ((view, name) for view in views for name in _ATTRIBUTES):
        image: Any = getattr(view, "__dict__", {}).get(name)
        is_plain = (
            type(image) is Tensor
            and image.device == device
            and image.dtype == torch.float32
            and not image.requires_grad
        )
        attribute = inspect.getattr_static(type(view), name, None)
        if not (is_plain and isinstance(attribute, (_ImageAttribute, type(None)))):
            continue
        packed = _PackedImage(image)
        if torch.equal(packed.decode(), image):
            try:
                setattr(type(view), name, attribute or _ImageAttribute(name))
            except TypeError:  # a built-in class, such as SimpleNamespace
                continue
            vars(view)[name] = packed
            packed_count += 1
    return packed_count
