"""Raised learning rates on a scene in which each Gaussian is visible in few views."""

import pytest
import torch

pytest.importorskip("pycolmap")  # the `train` extra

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


def test_inherited_variance_stops_large_gaussians_from_multiplying(monkeypatch):
    default_psnr, default_count = train_indoors()
    raised_psnr, raised_count = train_indoors(*RAISED_RATES)
    monkeypatch.setattr(ga.ShortSchedule, "inherited_variances", ())
    reset_psnr, reset_count = train_indoors(*RAISED_RATES)
    assert reset_psnr + 2 < min(default_psnr, raised_psnr)
    assert default_count < 20 and raised_count < reset_count / 2
