"""Raised learning rates on a scene in which each Gaussian is visible in few views."""

import pytest
import torch

pytest.importorskip("pycolmap")  # the `train` extra

from harness import TrainerHarness
from indoor_scene import create_indoor_scene

import gs_addons as ga
from gs_addons.trainer.job import evaluate_model
from gs_addons.trainer.loop import Trainer
from gs_addons.trainer.settings import TrainerConfig

ITERATION_COUNT = 600
# The run is twelve times as short as a real one, so a higher rate gives the same growth between two splits.
RAISED_RATES = "schedule.size=20", "schedule.view_dependent_color=12"


def train_indoors(*settings):
    """Return the held-out PSNR, and the number of Gaussians that are as large as the box is high."""
    scene = create_indoor_scene()
    config = TrainerConfig("fast", settings, ITERATION_COUNT, max_gaussians=4000)
    trainer = Trainer(scene, config, torch.device("cpu"))
    for _ in range(ITERATION_COUNT):
        trainer.step()
    return evaluate_model(trainer.model, scene.test_views, None)["psnr"], int((trainer.model.scales > 1).any(1).sum())


def test_size_limit_stops_large_gaussians_from_multiplying():
    psnr, large_count = train_indoors()
    raised_psnr, raised_count = train_indoors(*RAISED_RATES)
    unlimited_psnr, unlimited_count = train_indoors(*RAISED_RATES, "size.ratio=1e9")
    assert unlimited_psnr + 3 < min(psnr, raised_psnr)
    assert large_count < 20 and raised_count < unlimited_count / 5


@pytest.mark.parametrize("family", ["vanilla_2023", "mip_splatting", "mcmc"])
def test_scales_are_limited_by_distance_to_nearest_camera(monkeypatch, family):
    harness = TrainerHarness(monkeypatch, family)
    model = harness.model
    model._xyz.data[0], model._xyz.data[1] = torch.tensor([0.0, 0, 30]), torch.nan
    model._scaling.data[:3, 0] = 5
    harness.attach_hooks([ga.SizeLimiter()])
    scales = harness.train_iterations(range(1, 5)).model._scaling.detach().exp()
    centers = torch.stack([view.camera_center for view in harness.views])
    expected = (model._xyz.detach()[:, None] - centers).norm(dim=2).amin(1) / 3
    torch.testing.assert_close(scales[[0, 2], 0], expected[[0, 2]], atol=0, rtol=1e-3)
    assert scales[1].isfinite().all() and scales[3:].max() < 0.2 and scales[:, 1:].max() < 0.2


def test_views_without_camera_centers_are_not_limited(monkeypatch):
    harness = TrainerHarness(monkeypatch)
    harness.model._scaling.data[0] = 5
    harness.attach_hooks([ga.SizeLimiter()], views=None)
    assert harness.train_iterations(range(1, 5)).model._scaling[0].min() > 4.9
