"""Results that must not depend on the order or the number of the views."""

from types import SimpleNamespace

import pytest
import torch
from harness import TrainerHarness

from gs_addons.hooks.grid_split import _select_view_indices


@pytest.mark.parametrize("index", [0, 1])
def test_pixel_count_is_independent_of_view_order(monkeypatch, index):
    harness = TrainerHarness(monkeypatch)
    harness.views[index].image_width, harness.views[index].image_height = 32, 24
    assert harness.attach_hooks("sharp").run.renderer.count_pixels() == (len(harness.views) - 0.75) * 64 * 48


@pytest.mark.parametrize("is_lazy", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_every_region_of_two_thousand_views_is_sampled(is_lazy, seed):
    """Each of 200 regions has ten views. Trainers shuffle a list, and a lazy dataset is in capture order."""
    generator = torch.Generator().manual_seed(seed)
    regions = (torch.arange(2000) if is_lazy else torch.randperm(2000, generator=generator)) // 10
    centers = torch.stack([regions % 20, regions // 20, 0 * regions], 1) + 0.1 * torch.rand(
        2000, 3, generator=generator
    )
    renderer = SimpleNamespace(views=regions, get_camera_centers=lambda: centers[:: 7 if is_lazy else 1])
    run = SimpleNamespace(renderer=renderer, schedule=SimpleNamespace(step_count=20_000), generator=generator)
    indices = _select_view_indices(run)
    assert len(regions[indices].unique()) == 200 and len(indices) <= 330
