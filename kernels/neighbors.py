"""The launcher of neighbors.cu."""

import torch
from torch import Tensor

from .constants import ELEMENTWISE_BLOCK_SIZE, NEIGHBOR_COUNT
from .launcher import count_blocks, launch_kernel


def find_squared_distances(points: Tensor) -> Tensor:
    # Sweep along the axis with the largest spread, on which the fewest points are near each other.
    spread = (points - points.nanmedian(0).values).abs().nanmedian(0).values
    columns = points.T[spread.argsort(descending=True)]
    order, distances = columns[0].argsort(), points.new_empty(len(points), NEIGHBOR_COUNT)
    grid = count_blocks(len(points), ELEMENTWISE_BLOCK_SIZE), 1
    launch_kernel("neighbors", "find_neighbors", grid, columns[:, order].contiguous(), distances, len(points))
    return torch.empty_like(distances).index_copy_(0, order, distances)
