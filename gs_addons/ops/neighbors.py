"""Nearest-neighbor distances."""

import importlib.util
from typing import Iterator, Tuple, cast

import torch
from torch import Tensor

from ..common.errors import require
from ..kernels import neighbors as kernels
from ..kernels.constants import NEIGHBOR_COUNT
from .backend import Implementation, Operation, Sampler, has_driver, register_kernel

_QUERY_CHUNK = 1 << 18
_PAIR_CHUNK = 1 << 25


def _run_parity_test(implementation: Implementation, sample_uniform: Sampler) -> Iterator[Tuple[Tensor, float]]:
    yield implementation(sample_uniform(300, 3)), 1e-5


@register_kernel(kernels.find_squared_distances, _run_parity_test)
def find_squared_distances(points: Tensor) -> Tensor:
    """Return each point's ascending squared distances [N,3] to its nearest neighbors. The fallback takes O(N²) time."""
    # Subtract coordinates: a matrix product loses precision for close points far from the origin.
    chunks = ((chunk[:, None] - points).square_().sum(2) for chunk in points.split(1 + _PAIR_CHUNK // points.numel()))
    return torch.cat([squares.topk(NEIGHBOR_COUNT + 1, largest=False).values[:, 1:] for squares in chunks])


def require_neighbor_search(device: torch.device, neighbor_count: int) -> None:
    require(
        (has_driver(device) and neighbor_count == NEIGHBOR_COUNT) or importlib.util.find_spec("scipy"),
        f"the neighbor search requires SciPy, except for {NEIGHBOR_COUNT} neighbors on a GPU: pip install scipy",
    )


def compute_neighbor_distances(points: Tensor, neighbor_count: int = NEIGHBOR_COUNT, power: int = 1) -> Tensor:
    """For each finite point [N,3], return the mean distance**power to its nearest neighbors (0 if it has none)."""
    neighbor_count = min(neighbor_count, len(points) - 1)
    if neighbor_count < 1:
        return points.new_zeros(len(points))
    if neighbor_count == NEIGHBOR_COUNT and cast(Operation, find_squared_distances).uses_kernel(points):
        return find_squared_distances(points.detach()).pow_(power / 2).mean(1)
    from scipy.spatial import cKDTree

    coordinates = points.detach().cpu().double().numpy()
    tree = cKDTree(coordinates, balanced_tree=False, compact_nodes=False)
    means = torch.empty(len(points), dtype=points.dtype)
    # Query in tree order, so that consecutive queries visit the same leaves.
    for rows in torch.tensor(tree.indices).split(_QUERY_CHUNK):
        distances, _ = tree.query(coordinates[rows.numpy()], k=neighbor_count + 1, workers=torch.get_num_threads())
        means[rows] = torch.from_numpy((distances[:, 1:] ** power).mean(axis=1)).to(means.dtype)
    return means.to(points.device)


def select_most_isolated(points: Tensor, eligible: Tensor, count: int, neighbor_count: int = NEIGHBOR_COUNT) -> Tensor:
    """Return the `count` eligible rows with the largest mean neighbor distance, in descending order."""
    rows = eligible.nonzero()[:, 0]
    if not min(count, len(rows)):
        return rows[:0]
    distances = compute_neighbor_distances(points, neighbor_count)[rows]
    return rows[distances.sort(descending=True, stable=True).indices[:count]]
