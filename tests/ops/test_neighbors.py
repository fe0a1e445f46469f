import pytest
import torch

from gs_addons.ops.neighbors import compute_neighbor_distances, select_most_isolated


def compute_reference_distances(points, power=1):
    distances = (points[:, None].double() - points.double()).norm(dim=2).sort(1).values[:, 1:4]
    return (distances**power).mean(1).nan_to_num(0)


CLOUDS = {
    "plain": lambda: torch.randn(500, 3),
    "far": lambda: torch.randn(500, 3) + 1e5,
    "duplicates": lambda: torch.randn(100, 3).repeat_interleave(torch.randint(1, 7, (100,)), 0),
    "all but one the same": lambda: torch.ones(50, 3).index_fill_(0, torch.tensor([9]), 2),
    **{f"{count} points": lambda count=count: torch.randn(count, 3) for count in (1, 2, 3, 4)},
}


@pytest.mark.parametrize("cloud", CLOUDS)
def test_neighbor_distances_match_brute_force(device, backend, cloud):
    points = CLOUDS[cloud]().to(device)
    expected, eligible = compute_reference_distances(points), torch.arange(len(points), device=device) % 5 != 1
    largest = expected[eligible].sort(descending=True).values[:10]
    assert torch.allclose(compute_neighbor_distances(points).double(), expected, atol=1e-6)
    assert torch.allclose(expected[select_most_isolated(points, eligible, 10)], largest, atol=1e-6)


def test_kernel_ignores_non_finite_points(device, kernels):
    points = torch.randn(400, 3, device=device)
    points[:3], points[3:6, 0], points[6:9, 2] = torch.nan, torch.inf, -torch.inf
    expected = compute_reference_distances(points[9:], power=2)
    assert torch.allclose(compute_neighbor_distances(points, power=2)[9:].double(), expected, atol=1e-6)
