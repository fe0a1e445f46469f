"""The interface to a trainer's model."""

import abc
from typing import Callable, ContextManager, List, Mapping, NamedTuple, Optional, Tuple

import torch
from torch import Tensor

from ..common.distributed import DistributedContext
from .primitives import Primitives


class Moments(NamedTuple):
    """The optimizer state of one field. The tensors are None before Adam's first step and for other optimizers."""

    momentum: Optional[Tensor]
    variance: Optional[Tensor]
    learning_rate: float
    decays: Tuple[float, float]
    eps: float


class Model(abc.ABC):
    """Read access to parameters, gradients and optimizer state."""

    @abc.abstractmethod
    def get_primitives(self) -> Primitives: ...

    @abc.abstractmethod
    def get_gradient(self, field: str) -> Optional[Tensor]: ...

    @abc.abstractmethod
    def get_moments(self, field: str) -> Moments: ...

    def get_trainable_parameters(self) -> Mapping[str, Tensor]:
        """The tensors that a render depends on, by field of `Primitives`."""
        return {}

    def decode_gradient(self, field: str, gradient: Tensor) -> Tensor:
        """Convert the gradient of a parameter from the stored layout to the layout of `field`."""
        return gradient


class RenderableModel(Model):
    """A model that can also be rendered with overridden parameter values."""

    ranks: DistributedContext

    @property
    @abc.abstractmethod
    def count(self) -> int: ...

    @property
    @abc.abstractmethod
    def device(self) -> torch.device: ...

    @abc.abstractmethod
    def get_parameter(self, field: str) -> Tensor: ...

    @abc.abstractmethod
    def override_parameters(self, values: Mapping[str, Tensor]) -> ContextManager[List[Tensor]]:
        """Temporarily override parameters with `values` of the same shape, wherever the model references them."""

    @abc.abstractmethod
    def plain_colors(self) -> ContextManager:
        """Within this context, a Gaussian's color depends only on its `colors` field."""

    def painter(self, render: Callable[[object], Tensor]) -> Optional[Callable[[object, Tensor], Tensor]]:
        """For a model without SH colors, return a function that renders a view with given colors [N,3]."""
        return None


def convert_to_dense(gradient: Tensor) -> Tensor:
    return gradient.to_dense() if gradient.is_sparse else gradient
