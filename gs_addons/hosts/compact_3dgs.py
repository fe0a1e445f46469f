"""The adapter for Compact-3DGS, whose colors come from a network."""

from typing import Any, Callable

from torch import Tensor

from ..ops.geometry import SH_DC
from .inria import InriaHost
from .wrapping import override_attributes


class CompactHost(InriaHost):
    @staticmethod
    def supports_model(model: Any) -> bool:
        return InriaHost.supports_model(model) and hasattr(model, "mlp_head") and hasattr(model, "recolor")

    def painter(self, render: Callable[[Any], Tensor]) -> Callable[[Any, Tensor], Tensor]:
        def render_colors(view: Any, colors: Tensor) -> Tensor:
            # Its render function ignores `override_color`. The hash grid, `recolor`, is skipped as well.
            overrides = {"mlp_head": lambda _: (colors - 0.5) / SH_DC, "recolor": lambda points: points[:, :0]}
            with override_attributes(self.model, **overrides):
                return render(view)

        return render_colors
