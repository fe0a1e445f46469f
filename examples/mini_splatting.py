"""Depth reinitialization from Mini-Splatting (Fang and Wang, ECCV 2024), with the expected depth and a constant count.

From this directory: gs-addons run TRAIN.py -s SCENE --addons mini_splatting:DepthReinitializer
"""

from dataclasses import dataclass

import torch

import gs_addons as ga
from gs_addons.ops.neighbors import compute_neighbor_distances


@dataclass(frozen=True)
class DepthReinitializer(ga.Hook):
    every: int = 5000  # iterations, during the densification phase

    def setup(self, run):
        run.require(self, render=True, views=True, paint=True)

    def after_step(self, run):
        if not run.is_due(self.every):
            return None
        row_count, views, samples = len(run.primitives.means), run.renderer.views, []
        for view in views:
            depth_map, target = run.renderer.render_depth(view), run.frame(view).target
            is_surface = depth_map.alpha > 0.5 * depth_map.alpha.max()  # relative, because of opacity resets
            pixels = torch.cat([depth_map.compute_points(), target.permute(1, 2, 0)], dim=2)[is_surface]
            samples.append(pixels[run.rand(len(pixels)).argsort()[: row_count // len(views) + 1]])
        means, colors = torch.cat(samples)[:row_count].split(3, dim=1)
        rows = torch.arange(row_count, device=means.device)
        scales = compute_neighbor_distances(means, power=2).sqrt().clamp(min=1e-6 * run.extent)
        values = {"means": means, "colors": colors, "log_scales": scales.log()[:, None].repeat(1, 3)}
        values["opacity_logits"] = torch.full_like(scales, 0.1).logit()
        return ga.Edit(ga.Change(rows[: len(means)], values), prune=rows >= len(means))
