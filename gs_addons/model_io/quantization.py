"""Scalar and vector quantization by k-means, for SOG."""

from __future__ import annotations

import math
from typing import Tuple

import numpy as np
from scipy import sparse

_CODEBOOK_SIZE, _CODEBOOK_SAMPLE_SIZE, _CODEBOOK_ITERATIONS = 256, 1 << 18, 100
_SAMPLES_PER_CENTROID, _KMEANS_ITERATIONS = 16, 4
_PROBE_COUNT, _SEARCH_BLOCK_SIZE = 6, 1 << 14
_MAX_DISTANCE_COUNT = 1 << 17  # per matrix product, to stay in the CPU cache


class Codebook:
    """256 levels that approximate `values`."""

    def __init__(self, values: np.ndarray) -> None:
        flat = values.reshape(-1)
        # The sample of whole rows includes every channel.
        sample = np.sort(values[:: len(flat) // _CODEBOOK_SAMPLE_SIZE + 1], None).astype(np.float64)
        # Initial levels are half quantiles, half uniform, to preserve rare values.
        fractions = np.linspace(0, 1, _CODEBOOK_SIZE // 2)
        levels = np.sort(np.r_[np.quantile(sample, fractions), np.interp(fractions, [0, 1], [flat.min(), flat.max()])])
        sums = np.r_[0, sample.cumsum()]
        for _ in range(_CODEBOOK_ITERATIONS):
            edges = np.r_[0, sample.searchsorted((levels[1:] + levels[:-1]) / 2), len(sample)]
            counts = np.diff(edges)
            levels = np.sort(np.where(counts > 0, np.diff(sums[edges]) / np.maximum(counts, 1), levels))
        self.levels = levels.astype(np.float32)
        self._thresholds = (self.levels[1:] + self.levels[:-1]) / 2

    def find_indices(self, values: np.ndarray) -> np.ndarray:
        """A branchless binary search, which is several times faster than `searchsorted`."""
        indices = np.zeros(values.shape, np.uint8)
        for bit in reversed(range(8)):
            indices += (values > self._thresholds[2**bit - 1 :].take(indices)) * np.uint8(2**bit)
        return indices


def fit_palette(rows: np.ndarray, weights: np.ndarray, max_size: int) -> Tuple[np.ndarray, np.ndarray]:
    """Return up to `max_size` centroids of the [N,D] `rows`, and each row's label."""
    if len(rows) <= max_size:
        return rows, np.arange(len(rows))
    generator, weights = np.random.default_rng(0), np.maximum(weights, 1e-20)
    sample = np.sort(generator.permutation(len(rows))[: _SAMPLES_PER_CENTROID * max_size])
    # Weighted sampling without replacement. Rows far from zero are sparser, so they need more centroids.
    priorities = (weights * np.sqrt(np.einsum("ij,ij->i", rows, rows)))[sample] / generator.exponential(
        size=len(sample)
    )
    centroids = rows[sample[np.argsort(-priorities, kind="stable")[:max_size]]]
    for indices in [sample] * _KMEANS_ITERATIONS + [np.arange(len(rows))]:
        labels = _search_groups(rows, indices, centroids)
        membership = sparse.coo_matrix((weights[indices], (labels, indices)), (max_size, len(rows)))
        centroids = _update_centroids(centroids, rows, membership)
    return centroids, labels


def _update_centroids(centroids: np.ndarray, rows: np.ndarray, membership: sparse.spmatrix) -> np.ndarray:
    """`membership` [centroids, rows] holds each row's weight in its centroid."""
    totals = np.asarray(membership.sum(1))
    return np.where(totals > 0, membership.tocsc() @ rows / np.maximum(totals, 1e-30), centroids).astype(np.float32)


def _append_ones(rows: np.ndarray) -> np.ndarray:
    return np.hstack([rows, np.ones_like(rows[:, :1])])


def _build_distance_matrix(centroids: np.ndarray) -> np.ndarray:
    """`_append_ones(rows) @ result.T` is the squared distance to each centroid, minus a constant per row."""
    return np.hstack([-2 * centroids, np.square(centroids).sum(1, keepdims=True)])


def _find_nearest(points: np.ndarray, matrix: np.ndarray, count: int = 1) -> Tuple[np.ndarray, np.ndarray]:
    """Return the indices [N,count] of the smallest values per row of `points @ matrix.T`, and the last value [N]."""
    indices, minima = np.empty((len(points), count), np.int32), np.empty(len(points), np.float32)
    step = _MAX_DISTANCE_COUNT // len(matrix) + 1
    for start in range(0, len(points), step):
        block = slice(start, start + step)
        distances = points[block] @ matrix.T
        for rank in range(count):  # faster than `argpartition`
            nearest = np.arange(len(distances)), distances.argmin(1)
            indices[block, rank], minima[block], distances[nearest] = nearest[1], distances[nearest], np.inf
    return indices, minima


def _search_groups(rows: np.ndarray, row_indices: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    """Return the approximately nearest centroid of each indexed row, from only the nearest groups of centroids."""
    centers = centroids[:: math.ceil(math.sqrt(len(centroids)) / 2)]
    for _ in range(_KMEANS_ITERATIONS):
        groups = _find_nearest(_append_ones(centroids), _build_distance_matrix(centers))[0][:, 0]
        centers = _update_centroids(centers, centroids, sparse.eye(len(centers), format="csc")[:, groups])
    used_groups = np.unique(groups)
    members = [np.flatnonzero(groups == group) for group in used_groups]
    matrices = [_build_distance_matrix(centroids[indices]) for indices in members]
    center_matrix, probe_count = _build_distance_matrix(centers[used_groups]), min(_PROBE_COUNT, len(members))
    labels = np.zeros(len(row_indices), np.int32)
    for start in range(0, len(row_indices), _SEARCH_BLOCK_SIZE):
        points = _append_ones(rows.take(row_indices[start : start + _SEARCH_BLOCK_SIZE], 0))
        probes = _find_nearest(points, center_matrix, probe_count)[0].astype(np.int16).ravel()  # for a radix sort
        group_queries = np.split(probes.argsort(kind="stable") // probe_count, np.bincount(probes).cumsum()[:-1])
        best_distances = np.full(len(points), np.inf, np.float32)
        for queries, indices, matrix in zip(group_queries, members, matrices):
            nearest, distances = _find_nearest(points.take(queries, 0), matrix)
            is_closer = distances < best_distances[queries]
            improved = queries[is_closer]
            best_distances[improved], labels[start + improved] = distances[is_closer], indices[nearest[is_closer, 0]]
    return labels
