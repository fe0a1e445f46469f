"""The CUDA back end: the launch sequence of projection.cu, binning.cu, colors.cu and blending.cu."""

from typing import Any, Callable, Optional, Sequence, Tuple

import torch
from torch import Tensor

from ..common.errors import AddonsError
from ..kernels.constants import (
    ABSOLUTE_SUM,
    COUNTER_STRIDE,
    DILATION,
    GENERAL_SUM_COUNT,
    MAX_KEY_COUNT,
    MIN_COMPENSATION,
    SUM_COUNT,
    TILE_SIZE,
)
from ..kernels.launcher import Launcher, count_blocks
from .inputs import Gaussians
from .raster_pass import COLOR_SUMS, Outputs, RasterPass

_SPLAT_SIZE, _COLOR_SIZE, _SEGMENT_SIZE = 8, 12, 4  # in elements; see rasterizer.cuh


class CudaPass(RasterPass):
    def render(self, gaussians: Gaussians) -> Tuple[Outputs, Sequence[Tensor]]:
        camera, means = self.camera, gaussians.means
        launcher, count = Launcher(means.device), means.shape[0]
        tile_count = count_blocks(camera.width, TILE_SIZE) * count_blocks(camera.height, TILE_SIZE)
        self.radii = radii = means.new_empty(count, dtype=torch.int32)
        self._splats, counters = means.new_empty((count, _SPLAT_SIZE)), radii.new_empty((tile_count, COUNTER_STRIDE))
        arguments = *self._get_model_arguments(gaussians), radii, self._splats, counters
        if self._has_general_projection(gaussians):
            launcher.launch_rows(
                "projection", "project_forward_general", count, *arguments, *self._get_features(gaussians)
            )
        else:
            launcher.launch_rows("projection", "project_forward", count, *arguments)

        margin = () if camera.ray_offsets is None else (camera.ray_offsets.abs().amax(),)
        bin_kernel = "bin_splats_general" if margin else "bin_splats"
        sizes = count, camera.width, camera.height, *margin
        launcher.launch_rows("binning", bin_kernel, count, radii, self._splats, counters, None, *sizes)
        self._segments, key_count = radii.new_empty((tile_count, _SEGMENT_SIZE)), radii.new_empty(1)
        launcher.launch_blocks("binning", "scan_tiles", (1, 1), counters, self._segments, key_count, tile_count)
        read_key_count = _start_readback(key_count)
        # This kernel keeps the GPU busy while the host waits for the key count.
        colors = self._compute_colors(launcher, gaussians.dc, gaussians.shs, means, camera.term_count)
        self._keys = keys = means.new_empty(read_key_count(), dtype=torch.int64)
        launcher.launch_rows("binning", bin_kernel, count, radii, self._splats, counters, keys, *sizes)
        launcher.launch_blocks("binning", "sort_tiles", (tile_count, 1), self._segments, keys)

        pixel_counts = means.new_zeros((count, 1)) if self.options.counts_pixels else None
        image, foreground, inverse_depth = self._blend(launcher, colors, camera.background, pixel_counts)
        return (image, inverse_depth, pixel_counts), (colors, foreground)

    def backpropagate(
        self,
        gaussians: Gaussians,
        buffers: Sequence[Tensor],
        grad_image: Tensor,
        grad_depth: Optional[Tensor],
        is_needed: Sequence[bool],
        sums_absolute_gradient: bool,
    ) -> Gaussians:
        camera, (colors, foreground), launcher = self.camera, buffers, Launcher(grad_image.device)
        sums = self._sum_gradients(launcher, colors, foreground, grad_image, grad_depth, sums_absolute_gradient)
        if sums_absolute_gradient:
            self.absolute_gradient = sums[:, ABSOLUTE_SUM]
        grads = Gaussians._make(torch.empty_like(x) if flag else None for x, flag in zip(gaussians, is_needed))
        sh_layout = gaussians.dc is not None, _get_sh_width(gaussians.shs), camera.term_count
        arguments = *self._get_model_arguments(gaussians), self.radii, colors, sums, camera.position
        arguments += (*grads[:-1], *sh_layout)
        count, sum_count = sums.shape
        if self._has_general_projection(gaussians) or sum_count != SUM_COUNT:
            arguments += (*self._get_features(gaussians), grads.covariances, sum_count)
            launcher.launch_rows("projection", "project_backward_general", count, *arguments)
        else:
            launcher.launch_rows("projection", "project_backward", count, *arguments)
        return grads

    def blend_values(self, values: Tensor) -> Tensor:
        launcher, values = Launcher(values.device), values.contiguous()
        colors = self._compute_colors(launcher, values, None, values, 0)  # without SH, the means have no effect
        return self._blend(launcher, colors, values.new_zeros(3))[0]

    def sum_pixels(self, maps: Tensor) -> Tensor:
        colors, maps = maps.new_zeros((self.radii.shape[0], _COLOR_SIZE)), maps.contiguous()
        # The color sums depend on neither the colors nor the foreground.
        return self._sum_gradients(Launcher(maps.device), colors, maps, maps, None, False)[:, COLOR_SUMS]

    def _get_model_arguments(self, gaussians: Gaussians) -> Tuple[Any, ...]:
        camera = self.camera
        return (
            gaussians.means, gaussians.scales, gaussians.rotations, gaussians.opacities, camera.view, camera.projection,
            gaussians.means.shape[0], camera.width, camera.height, camera.tan_x, camera.tan_y, camera.scale_modifier,
            camera.is_antialiased,
        )  # fmt: skip

    def _has_general_projection(self, gaussians: Gaussians) -> bool:
        has_default_filter = (self.camera.dilation, self.camera.min_compensation) == (DILATION, MIN_COMPENSATION)
        return self.options.is_raw or gaussians.covariances is not None or not has_default_filter

    def _get_features(self, gaussians: Gaussians) -> Tuple[Any, ...]:
        return gaussians.covariances, self.camera.dilation, self.camera.min_compensation, self.options.is_raw

    def _compute_colors(
        self, launcher: Launcher, dc: Optional[Tensor], shs: Any, means: Tensor, term_count: int
    ) -> Tensor:
        count, sh_width = means.shape[0], _get_sh_width(shs)
        colors = means.new_empty((count, _COLOR_SIZE))
        sources = (shs, shs.data_ptr() + 3 * shs.element_size(), sh_width) if dc is None else (dc, shs, 3)
        arguments = self.radii, means, self.camera.position, colors, *sources, sh_width, count, term_count
        launcher.launch_rows("colors", "compute_colors", count, *arguments)
        return colors

    def _blend(
        self, launcher: Launcher, colors: Tensor, background: Tensor, pixel_counts: Optional[Tensor] = None
    ) -> Tuple[Tensor, Tensor, Tensor]:
        """Return the image, the image minus the background, and the inverse depth."""
        width, height, ray_offsets = self.camera.width, self.camera.height, self.camera.ray_offsets
        image, foreground, inverse_depth = (colors.new_empty((channels, height, width)) for channels in (3, 3, 1))
        arguments = self._segments, self._keys, self._splats, colors, background, foreground, width, height
        grid, outputs = (self._segments.shape[0], 1), (image, inverse_depth)
        if ray_offsets is None and pixel_counts is None:
            launcher.launch_blocks("blending", "blend_forward", grid, *arguments, *outputs)
        else:
            launcher.launch_blocks(
                "blending", "blend_forward_general", grid, *arguments, *outputs, ray_offsets, pixel_counts
            )
        return image, foreground, inverse_depth

    def _sum_gradients(
        self,
        launcher: Launcher,
        colors: Tensor,
        foreground: Tensor,
        grad_image: Tensor,
        grad_depth: Optional[Tensor],
        sums_absolute_gradient: bool,
    ) -> Tensor:
        camera, grid = self.camera, (self._segments.shape[0], 1)
        is_general = sums_absolute_gradient or grad_depth is not None or camera.ray_offsets is not None
        sums = colors.new_zeros((colors.shape[0], GENERAL_SUM_COUNT if is_general else SUM_COUNT))
        tiles = self._segments, self._keys, self._splats
        arguments = *tiles, colors, camera.background, foreground, camera.width, camera.height, grad_image, sums
        if is_general:
            # Few runs need the inverse depth here, and the trainer may have changed its copy in place.
            inverse_depth = None if grad_depth is None else self._blend(launcher, colors, camera.background)[2]
            launcher.launch_blocks(
                "blending", "blend_backward_general", grid, *arguments, camera.ray_offsets, inverse_depth, grad_depth
            )
        else:
            launcher.launch_blocks("blending", "blend_backward", grid, *arguments)
        return sums


def _get_sh_width(shs: Optional[Tensor]) -> int:
    return 0 if shs is None else 3 * shs.shape[1]


def _start_readback(key_count: Tensor) -> Callable[[], int]:
    """Enqueue a copy to the host. The returned function waits for that copy, but not for later kernels."""
    host_count, event = key_count.to("cpu", non_blocking=True), None
    if key_count.is_cuda:  # otherwise the driver is emulated
        event = torch.cuda.Event()
        event.record(torch.cuda.current_stream(key_count.device.index))

    def read_key_count() -> int:
        if event is not None:
            event.synchronize()
        count = int(host_count)
        if count < 0:
            raise AddonsError(f"the Gaussians overlap more than {MAX_KEY_COUNT:,} tiles; render a smaller image")
        return count

    return read_key_count
