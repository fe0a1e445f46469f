"""The split criterion of AbsGS (Ye et al., ACM MM 2024), on gs_addons' rasterizer or one with that gradient.

From this directory: gs-addons run TRAIN.py -s SCENE --addons abs_gs:AbsoluteGradientSelector
"""

from dataclasses import dataclass

import torch

import gs_addons as ga


@dataclass(frozen=True)
class AbsoluteGradientSelector(ga.Hook):
    """Selects large Gaussians by the absolute gradient, in which opposite per-pixel gradients do not cancel."""

    threshold: float = 0.0008
    min_scale: float = 0.001  # as a fraction of the scene extent; smaller Gaussians keep the signed criterion

    def setup(self, run):
        run.require(self, absolute_gradient=True)

    def select(self, run, candidates):
        is_large = run.primitives.scales.amax(1) > self.min_scale * run.extent
        priority = torch.where(is_large, run.absolute_gradient / self.threshold, candidates.gradient)
        return candidates._replace(picked=priority >= 1, priority=priority)
