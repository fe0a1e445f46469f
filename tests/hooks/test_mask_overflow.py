"""Gaussians that have grown into the masked area. The left half of each view is unmasked."""

import pytest
import torch
from harness import TrainerHarness

import gs_addons as ga
from gs_addons.hooks.mask_overflow import find_mask_overflow

SCHEDULE = {"iterations": 40, "densify_from_iter": 5, "densify_until_iter": 25, "densification_interval": 2}
LEFT_HALF = (torch.arange(64) < 32).float().expand(1, 48, 64)


@pytest.fixture
def harness(monkeypatch):
    harness = TrainerHarness(monkeypatch, **SCHEDULE)
    model = harness.model
    model.prune_points(model._xyz[:, 0] > -0.1)
    # A large Gaussian in the masked half, a large one on the border, and a thin one in the masked half.
    model._xyz.data[:3] = torch.tensor([[0.4, 0.4, -0.1], [0, -0.4, -0.1], [0.8, -0.6, -0.1]])
    model._scaling.data[:3] = torch.tensor([[0.2], [0.2], [0.005]]).log()
    model._opacity.data[:3] = 2
    for view in harness.views:
        view.alpha_mask = LEFT_HALF
    return harness


@torch.no_grad()
def find_marked_rows(harness, **options):
    return find_mask_overflow(harness.attach_hooks([ga.GridDensifier()], **options).run).nonzero()[:, 0].tolist()


def test_only_large_and_mostly_masked_gaussian_is_marked(harness):
    assert find_marked_rows(harness) == [0]


@pytest.mark.parametrize("mask", [None, torch.ones_like(LEFT_HALF)])
def test_one_unmasked_view_exempts_a_gaussian(harness, mask):
    harness.views[3].alpha_mask = mask
    assert find_marked_rows(harness) == []


def test_at_most_a_tenth_of_the_model_is_marked(harness):
    harness.model._xyz.data[:, 0] += 1.1
    assert len(find_marked_rows(harness)) == len(harness.model._xyz) // 10


def test_unmasked_views_are_not_rendered(harness):
    for view in harness.views:
        view.alpha_mask = torch.ones_like(LEFT_HALF)
    assert find_marked_rows(harness, render=lambda view: pytest.fail("rendered a view")) == []


@pytest.mark.parametrize("addons", ["sharp", "fast"])
def test_overflowing_gaussians_are_replaced_under_a_budget(harness, addons):
    budget = len(harness.model._xyz)
    hooks = ga.preset(addons, ["grid.recycle=0"])  # recycling could prune the same Gaussian
    run = harness.attach_hooks(hooks, max_gaussians=budget).run
    assert len(harness.train_iterations(range(1, 41), densify=True).model._xyz) == budget
    with torch.no_grad(), run.renderer.paint(harness.views[0], torch.ones(budget)) as (alpha, _):
        assert alpha[30:44, 42:52].mean() < 0.05
