"""The adapter for SteepGS, which splits the rows that pass up to three tests. With `adc` it is vanilla 3DGS."""

from typing import Any, List, Optional

import torch
from torch import Tensor

from ..core.hook import Candidates
from ..engine.iteration_controller import IterationController
from .inria import InriaHost
from .wrapping import wrap_method

_MAX_BATCH_SIZE = 1 << 15  # cuSOLVER's batched eigensolver fails on very large batches


class SteepHost(InriaHost):
    @staticmethod
    def supports_model(model: Any) -> bool:
        return InriaHost.supports_model(model) and hasattr(model, "densify_and_split_steepest")

    def _supports_injection(self) -> bool:
        return True

    def install(self, runner: IterationController) -> None:
        super().install(runner)
        wrap_method(self.model, "densify_and_split_steepest", self._intercept_densify)
        self._may_bypass_selection = False  # that method takes the selection too

    def _densify_without_trainer(self, max_count: Optional[int] = None) -> None:
        """SteepGS divides its further sums by `denom`, so they are reset with it."""
        super()._densify_without_trainer(max_count)
        for name, values in vars(self.model).items():
            if name.endswith("_accum") and isinstance(values, Tensor):
                values.zero_()

    def _read_candidates(self, arguments: List[Any]) -> Candidates:
        if isinstance(arguments[0], Tensor):
            return super()._read_candidates(arguments)
        options, grad2d, grad3d, matrices, threshold, grad3d_limit, eigenvalue_limit = arguments[:7]
        uncertain, priority, gradient = super()._read_candidates([grad2d, threshold])
        picked = torch.ones_like(uncertain) if "no_uncertain" in options else uncertain
        if "no_saddle" not in options and "no_eig_cond" not in options:
            eigenvalues = torch.cat([torch.linalg.eigvalsh(batch)[:, 0] for batch in matrices.split(_MAX_BATCH_SIZE)])
            picked = picked & (eigenvalues < eigenvalue_limit)
        if "no_saddle" not in options and "stationary" in options:
            picked = picked & (grad3d.norm(dim=1) <= grad3d_limit) & (self.model.denom[:, 0] >= 1)
        return Candidates(picked, priority, gradient)

    def _inject_selection(self, arguments: List[Any], selection: Tensor) -> None:
        if isinstance(arguments[0], Tensor):
            super()._inject_selection(arguments, selection)
            return
        # Only the screen-space gradient test stays enabled. The options that position the children are kept.
        options = [option for option in arguments[0] if option != "no_uncertain"]
        arguments[0], arguments[1], arguments[4] = [*options, "no_saddle"], selection, 0.5
