"""The adapter for Mip-Splatting, whose clone and split also take an absolute gradient and its quantile."""

import inspect
from typing import Any, List

import torch
from torch import Tensor

from ..core.hook import Candidates
from .inria import InriaHost


class MipHost(InriaHost):
    @staticmethod
    def supports_model(model: Any) -> bool:
        if not (hasattr(model, "densify_and_clone") and hasattr(model, "xyz_gradient_accum_abs")):
            return False
        return len(inspect.signature(model.densify_and_clone).parameters) >= 5

    def _supports_injection(self) -> bool:
        return True

    def _read_candidates(self, arguments: List[Any]) -> Candidates:
        picked, priority, gradient = super()._read_candidates(arguments)
        absolute, quantile = self._compute_row_norms(arguments[2]), arguments[3]
        relative = (absolute / quantile).nan_to_num_(0, 1)
        return Candidates(picked | (absolute >= quantile), torch.maximum(priority, relative), gradient)

    def _inject_selection(self, arguments: List[Any], selection: Tensor) -> None:
        arguments[:4] = selection, 0.5, selection, 0.5
