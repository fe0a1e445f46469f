"""PyTorch fallback of the variable blur.

Each pixel's weights are separable, so a tile needs one matrix product with its surrounding window (along x)
and one weighted sum (along y). Tiles are batched by window radius.
"""

from typing import Callable, Iterator, NamedTuple, Optional, Tuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels import blur as kernels
from ..kernels.constants import MIN_LOG_WEIGHT, MIN_SIGMA
from .backend import Implementation, Sampler, convert_to_float64, register_kernel

TILE_SIZE = 8
_BATCH_ELEMENTS = {"cpu": 1 << 19, "cuda": 3 << 22}  # a CPU batch fits in the cache


class _Axis(NamedTuple):
    """Filter weights of a batch of tiles along one axis."""

    positions: Tensor  # [tiles, window]
    weights: Tensor  # [tiles, window, TILE_SIZE²]
    squared_distances: Tensor  # the same shape


def _sample_sigma(sample_uniform: Sampler) -> Tensor:
    """Return a σ map that ranges from no blur on the left to windows wider than a tile on the right."""
    return 12 * sample_uniform(19, 37) * sample_uniform(1, 37).sort().values ** 4


def _run_gather_test(implementation: Implementation, sample_uniform: Sampler) -> Iterator[Tuple[Tensor, float]]:
    for mask in (None, (sample_uniform(19, 37) - 0.2).clamp(min=0)):
        for result in implementation(sample_uniform(3, 19, 37), _sample_sigma(sample_uniform), mask, True, True):
            yield result, 1e-3


@register_kernel(kernels.gather_blur, _run_gather_test)
def gather_blur(
    image: Tensor, sigma: Tensor, mask: Optional[Tensor], with_derivative: bool, with_weights: bool
) -> Tuple[Tensor, Optional[Tensor], Optional[Tensor]]:
    """Return the blurred image and, optionally, ∂blur/∂σ and each pixel's weight sum (0 if it is not blurred)."""
    active = sigma >= MIN_SIGMA
    if mask is None:
        planes = F.pad(image, (0, 0, 0, 0, 0, 1), value=1.0)
    else:
        active &= mask > 0
        planes = torch.cat([image * mask, mask[None]]).masked_fill_(~(mask > 0), 0)
    tile_sigma = _split_tiles(sigma.masked_fill(~active, 0)[None])[:, 0]
    sums = _confine_nan(lambda finite: _sum_windows(finite, tile_sigma, with_derivative), planes)
    weight_sum = sums[0, -1].contiguous().masked_fill_(~active, 0)
    blurred, sigma_derivative = torch.where(active, sums[0, :-1] / weight_sum, image), None
    if with_derivative:
        sigma_derivative = ((sums[1, :-1] - blurred * sums[1, -1]) / (weight_sum * sigma**3)).masked_fill_(~active, 0)
    return blurred, sigma_derivative, weight_sum if with_weights else None


def _sum_windows(planes: Tensor, tile_sigma: Tensor, with_moments: bool) -> Tensor:
    """Return Σ w·v and, if `with_moments`, Σ w·d²·v, as [1 or 2, planes, H, W]."""
    sums = planes.new_zeros(len(tile_sigma), 1 + with_moments, len(planes), TILE_SIZE**2)
    for tiles, pixel_index, y, x in _iterate_batches(tile_sigma, planes.shape):
        windows = planes.view(-1).index_select(0, pixel_index.view(-1)).view(len(tiles), -1, pixel_index.shape[-1])
        shape = (*pixel_index.shape[:3], TILE_SIZE**2)
        rows = torch.bmm(windows, x.weights).view(shape).mul_(y.weights[:, None])
        sums[tiles, 0] = rows.sum(2)
        if with_moments:
            moments = torch.bmm(windows, x.weights * x.squared_distances).view(shape).mul_(y.weights[:, None])
            sums[tiles, 1] = moments.addcmul_(rows, y.squared_distances[:, None]).sum(2)
    return _merge_tiles(sums.flatten(1, 2), planes.shape[1:]).unflatten(0, sums.shape[1:3])


def _confine_nan(sum_windows: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
    """Return `sum_windows(values)` with NaN only where a window has a non-finite value; 0·NaN would fill tiles."""
    if bool(values.sum().isfinite()):
        return sum_windows(values)
    non_finite = ~values.isfinite()
    affected = sum_windows(non_finite.to(values.dtype)) > 0
    return sum_windows(values.masked_fill(non_finite, 0)).masked_fill(affected, float("nan"))


@register_kernel(kernels.compute_sigma_gradient, lambda run, sample: [(run(*sample(2, 4, 19, 37)), 1e-5)])
def compute_sigma_gradient(grad_output: Tensor, sigma_derivative: Tensor) -> Tensor:
    return (grad_output * sigma_derivative).sum(0)


@register_kernel(kernels.scatter_blur, lambda run, sample: [(run(sample(2, 19, 37), _sample_sigma(sample)), 1e-4)])
def scatter_blur(values: Tensor, sigma: Tensor) -> Tensor:
    """The transpose of the blur: distribute each pixel of `values` over its unnormalized window."""
    unblurred = ~(sigma >= MIN_SIGMA)
    tile_sigma = _split_tiles(sigma.masked_fill(unblurred, 0)[None])[:, 0]

    def scatter_values(finite: Tensor) -> Tensor:
        tile_values, scattered = _split_tiles(finite), torch.zeros_like(finite)
        for tiles, pixel_index, y, x in _iterate_batches(tile_sigma, finite.shape):
            rows = (tile_values[tiles][:, :, None] * y.weights[:, None]).flatten(1, 2)
            scattered.view(-1).index_add_(0, pixel_index.view(-1), torch.bmm(rows, x.weights.transpose(1, 2)).view(-1))
        return scattered

    return _confine_nan(scatter_values, values.masked_fill(unblurred, 0))


def _iterate_batches(tile_sigma: Tensor, shape: torch.Size) -> Iterator[Tuple[Tensor, Tensor, _Axis, _Axis]]:
    """Yield tile indices, flat pixel indices [tiles, planes, window y, window x], and the y and x weights."""
    plane_count, height, width = shape
    device = tile_sigma.device
    # Use float64 so that 3σ never rounds down to an integer.
    radius = (convert_to_float64(tile_sigma) * 3).ceil().clamp(max=max(height, width)).to(tile_sigma)
    falloff = -0.5 / tile_sigma.clamp(min=MIN_SIGMA) ** 2
    tile_radius = radius.amax(1).long()
    granularity = torch.where(tile_radius <= 8, 2, torch.where(tile_radius <= 16, 4, 16))
    sorted_radii, order = (tile_radius + (-tile_radius) % granularity).sort()
    unique_radii, counts = sorted_radii.unique_consecutive(return_counts=True)
    column_count = -(-width // TILE_SIZE)
    pixel = torch.arange(TILE_SIZE**2, device=device)
    pixel_y, pixel_x = torch.div(pixel, TILE_SIZE, rounding_mode="floor"), pixel % TILE_SIZE
    plane_start = torch.arange(plane_count, device=device)[:, None, None] * (height * width)

    def build_axis(tiles: Tensor, origin: Tensor, offsets: Tensor, batch_radius: int, size: int) -> _Axis:
        window = min(TILE_SIZE + 2 * batch_radius, size)
        positions = (origin - batch_radius).clamp(0, size - window)[:, None] + torch.arange(window, device=device)
        squared = ((positions - origin[:, None]).to(radius.dtype)[:, :, None] - offsets.to(radius.dtype)).square_()
        weights = (squared * falloff[tiles, None]).clamp_(min=MIN_LOG_WEIGHT).exp_()
        return _Axis(positions, weights.mul_(squared <= radius[tiles, None] ** 2), squared)

    for batch_radius, group in zip(unique_radii.tolist(), order.split(counts.tolist())):
        if batch_radius == 0:
            continue
        window = TILE_SIZE + 2 * batch_radius
        elements_per_tile = plane_count * window * max(window, TILE_SIZE**2)
        for tiles in group.split(max(1, _BATCH_ELEMENTS.get(device.type, 1 << 22) // elements_per_tile)):
            top = torch.div(tiles, column_count, rounding_mode="floor") * TILE_SIZE
            y = build_axis(tiles, top, pixel_y, batch_radius, height)
            x = build_axis(tiles, tiles % column_count * TILE_SIZE, pixel_x, batch_radius, width)
            row_start = plane_start + y.positions[:, None, :, None] * width
            yield tiles, row_start + x.positions[:, None, None, :], y, x


def _split_tiles(planes: Tensor) -> Tensor:
    """[P,H,W] to [tiles, P, TILE_SIZE²]."""
    count, height, width = planes.shape
    padded = F.pad(planes, (0, -width % TILE_SIZE, 0, -height % TILE_SIZE))
    split = padded.view(count, padded.shape[1] // TILE_SIZE, TILE_SIZE, -1, TILE_SIZE)
    return split.permute(1, 3, 0, 2, 4).reshape(-1, count, TILE_SIZE**2)


def _merge_tiles(tiles: Tensor, size: torch.Size) -> Tensor:
    height, width = size
    rows, count = -(-height // TILE_SIZE), tiles.shape[1]
    grid = tiles.view(rows, -1, count, TILE_SIZE, TILE_SIZE).permute(2, 0, 3, 1, 4)
    return grid.reshape(count, rows * TILE_SIZE, -1)[:, :height, :width]
