"""Nearest-neighbor distances."""

import importlib.util
from typing import Tuple

import torch
from torch import Tensor

from ..common.errors import require

_QUERY_CHUNK = 1 << 18
_PAIR_CHUNK = 1 << 25
_SIMPLE_KNN_K = 3


def _uses_simple_knn(device: torch.device, neighbor_count: int) -> bool:
    if device.type != "cuda" or neighbor_count != _SIMPLE_KNN_K or importlib.util.find_spec("simple_knn") is None:
        return False
    return importlib.util.find_spec("simple_knn._C") is not None  # PyPI has an unrelated package of this name


def require_neighbor_search(device: torch.device, neighbor_count: int) -> None:
    require(
        _uses_simple_knn(device, neighbor_count) or importlib.util.find_spec("scipy"),
        "the neighbor search requires SciPy, or simple-knn on a GPU: pip install scipy",
    )


def compute_neighbor_distances(points: Tensor, neighbor_count: int = 3, power: int = 1) -> Tensor:
    """For each finite point [N,3], return the mean distance**power to its nearest neighbors (0 if it has none)."""
    from scipy.spatial import cKDTree

    neighbor_count = min(neighbor_count, len(points) - 1)
    if neighbor_count < 1:
        return points.new_zeros(len(points))
    coordinates = points.detach().cpu().double().numpy()
    tree = cKDTree(coordinates, balanced_tree=False, compact_nodes=False)
    means = torch.empty(len(points), dtype=points.dtype)
    # Query in tree order, so that consecutive queries visit the same leaves.
    for rows in torch.tensor(tree.indices).split(_QUERY_CHUNK):
        distances, _ = tree.query(coordinates[rows.numpy()], k=neighbor_count + 1, workers=torch.get_num_threads())
        means[rows] = torch.from_numpy((distances[:, 1:] ** power).mean(axis=1)).to(means.dtype)
    return means.to(points.device)


def select_most_isolated(points: Tensor, eligible: Tensor, count: int, neighbor_count: int = 3) -> Tensor:
    """Return the `count` eligible rows with the largest mean neighbor distance, in descending order."""
    rows = eligible.nonzero()[:, 0]
    count = min(count, len(rows))
    if count == 0:
        return rows[:0]
    if len(points) > neighbor_count and _uses_simple_knn(points.device, neighbor_count):
        from simple_knn._C import distCUDA2

        with torch.cuda.device_of(points):
            rows, distances = filter_candidates(points, rows, distCUDA2(points.contiguous())[rows].sqrt(), count)
    else:
        distances = compute_neighbor_distances(points, neighbor_count)[rows]
    return rows[distances.sort(descending=True, stable=True).indices[:count]]


def filter_candidates(points: Tensor, rows: Tensor, rms_distances: Tensor, count: int) -> Tuple[Tensor, Tensor]:
    """Return the `rows` that may be among the `count` most isolated, and their exact mean neighbor distances.

    A mean never exceeds the RMS of the same distances, so a row is excluded if its RMS is below the exact means of
    all `count` rows with the largest RMS.
    """
    threshold = _compute_mean_distances(points, rows[rms_distances.topk(count).indices]).min()
    if threshold == 0:  # rows with an RMS of 0 are exact duplicates and tie
        is_positive = rms_distances > 0
        return rows, rms_distances.masked_scatter(is_positive, _compute_mean_distances(points, rows[is_positive]))
    rows = rows[rms_distances >= threshold * (1 - 1e-5)]
    return rows, _compute_mean_distances(points, rows)


def _compute_mean_distances(points: Tensor, rows: Tensor) -> Tensor:
    columns = points.t().contiguous()
    means = [points.new_zeros(0)]
    for chunk in rows.split(max(1, _PAIR_CHUNK // len(points))):
        # Subtract coordinates: a matrix product loses precision for close points far from the origin.
        squared = (columns[0] - columns[0, chunk, None]).square_()
        for axis in (1, 2):
            difference = columns[axis] - columns[axis, chunk, None]
            squared.addcmul_(difference, difference)
        means.append(squared.topk(_SIMPLE_KNN_K + 1, dim=1, largest=False).values[:, 1:].sqrt().mean(1))
    return torch.cat(means)
