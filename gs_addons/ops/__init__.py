"""Tensor operations. Each uses its CUDA kernel where one is available, and a PyTorch fallback otherwise."""

from .blur import variable_blur
from .photometric import photometric_error, photometric_loss

__all__ = ["photometric_error", "photometric_loss", "variable_blur"]
