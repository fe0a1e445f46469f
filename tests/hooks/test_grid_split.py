"""The parts of the grid split: frequency maps, projected sizes, and splits into more than two children."""

import math

import pytest
import torch
import torch.nn.functional as F
from harness import ScriptedEditHook, TrainerHarness
from hypothesis import given
from hypothesis import strategies as st
from oracles import compute_reference_rotations

import gs_addons as ga
from gs_addons.hooks.grid_split import measure_views, split_on_grid
from gs_addons.ops.frequency import compute_frequency_map
from gs_addons.ops.geometry import compute_axes, project_axis_lengths


def draw_stripes(period):
    return (0.5 + 0.3 * (torch.arange(96) * 2 * math.pi / period).cos()).expand(3, 48, 96).contiguous()


def test_frequency_rises_with_detail_and_is_zero_on_a_flat_image():
    fine, medium, coarse = (compute_frequency_map(draw_stripes(p))[:, 24:72].mean() for p in (3, 10, 30))
    assert 1 >= fine > medium > coarse > 0
    assert compute_frequency_map(torch.full((3, 20, 20), 0.7)).max() < 1e-3


def test_masked_pixels_have_zero_frequency_and_do_not_affect_neighbors():
    image, mask = draw_stripes(10), (torch.arange(96) < 40).expand(48, 96)
    expected = compute_frequency_map(image, mask)
    actual = compute_frequency_map(torch.where(mask, image, torch.rand_like(image)), mask)
    assert torch.equal(actual, expected) and not actual[~mask].any() and actual[mask].all()


@pytest.mark.parametrize("is_masked", [False, True])
def test_frequency_map_uses_the_same_blur_as_variable_blur(monkeypatch, is_masked):
    image, mask = torch.rand(3, 30, 50), torch.rand(30, 50) > 0.3 * is_masked
    expected = compute_frequency_map(image, mask)

    def compute_reference_means(stack, sigma, _):
        return ga.ops.variable_blur(stack, torch.full_like(stack[0], sigma))

    monkeypatch.setattr("gs_addons.ops.frequency.compute_window_means", compute_reference_means)
    torch.testing.assert_close(compute_frequency_map(image, mask), expected, atol=1e-4, rtol=0)


def test_projected_axis_lengths_match_finite_differences(monkeypatch):
    world_to_clip = TrainerHarness(monkeypatch).views[1].full_proj_transform.double()
    means, axes = torch.rand(9, 3).double(), compute_axes(torch.randn(9, 4), 1e-5 * torch.rand(9, 3)).double()

    def project_points(points):
        clip = F.pad(points, (0, 1), value=1.0) @ world_to_clip
        return clip[..., :2] / clip[..., 3:] * torch.tensor([32, 24])

    expected = (project_points(means[:, None] + axes) - project_points(means)[:, None]).norm(dim=2)
    torch.testing.assert_close(project_axis_lengths(means, axes, world_to_clip, 64, 48), expected, rtol=1e-3, atol=0)


@given(st.lists(st.booleans(), min_size=3, max_size=3).filter(any))
def test_children_preserve_the_mean_and_covariance_of_their_parent(long_axes):
    parent = ga.Primitives(torch.randn(1, 3), torch.randn(1, 3) / 2, torch.randn(1, 4), torch.zeros(1))
    split = split_on_grid(parent, torch.tensor([0]), torch.tensor([long_axes]), 1.0)
    means, log_scales = (torch.cat([split.first[name][:1], split.second[name]]) for name in ("means", "log_scales"))
    offsets = (means - parent.means) @ compute_reference_rotations(F.normalize(parent.quaternions))[0]
    covariance = offsets.T @ offsets / len(means) + torch.diag((2 * log_scales).exp().mean(0))
    assert len(means) == 2 ** sum(long_axes) and offsets.mean(0).abs().max() < 1e-5
    torch.testing.assert_close(covariance, torch.diag(parent.scales[0] ** 2), atol=1e-4, rtol=1e-4)


def test_only_axes_that_are_long_on_screen_and_lie_on_texture_are_marked(monkeypatch):
    harness = TrainerHarness(monkeypatch)
    harness.model._scaling.data[:] = torch.tensor([0.15, 0.01, 0.01]).log()
    run = harness.attach_hooks([ga.GridDensifier()]).run
    with torch.no_grad():
        long_axes, errors = measure_views(run, 1.0, 0.64)
    x, y, _ = run.primitives.means.T
    on_texture, on_sky = ((x.abs() < 0.8) & (sign * y > 0.45) & (y.abs() < 0.7) for sign in (1, -1))
    assert long_axes[on_texture, 0].all() and not long_axes[:, 1:].any() and not long_axes[on_sky].any()
    assert errors[on_texture].min() > 0


@pytest.mark.parametrize(("max_gaussians", "expected_count"), [(None, 330), (329, 327), (326, 320)])
def test_budget_drops_all_children_of_a_parent_together(monkeypatch, max_gaussians, expected_count):
    positions = torch.arange(12.0)[:, None].expand(12, 3) + 100
    split = ga.Split.from_children(torch.tensor([5] * 8 + [2] * 4), {"means": positions})
    harness = TrainerHarness(monkeypatch)
    harness.attach_hooks([ScriptedEditHook([1], lambda run: ga.Edit(split=split))], max_gaussians=max_gaussians)
    x = harness.train_iterations([1]).model._xyz[:, 0]
    assert len(x) == expected_count
    assert sorted(x[x >= 100].tolist()) == positions[: {330: 12, 327: 8, 320: 0}[expected_count], 0].tolist()


@pytest.mark.parametrize("parents", [[1], [1, 1, 2], [1, 1, 2, 2, 1, 1]])
def test_from_children_rejects_single_or_nonadjacent_children(parents):
    with pytest.raises(ga.AddonsError, match="two or more times"):
        ga.Split.from_children(torch.tensor(parents), {})
