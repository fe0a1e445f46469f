"""The stages of the CPU back end, in order."""

from typing import Optional, Sequence, Tuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.constants import ABSOLUTE_SUM, GENERAL_SUM_COUNT
from ..inputs import Camera, Gaussians
from ..raster_pass import COLOR_SUMS, Outputs, RasterPass
from .binning import RED, bin_splats
from .blending import blend_backward, blend_forward, sum_entries
from .covariance import backpropagate_covariances, compute_covariances
from .harmonics import backpropagate_colors, compute_colors
from .jit import Array, convert_to_array, sync_thread_count
from .projection import backpropagate_splats, project_gaussians

_NO_BACKGROUND = np.zeros(4, np.float32)


def compute_radii(gaussians: Gaussians, camera: Camera) -> Tensor:
    sync_thread_count()
    return torch.from_numpy(
        project_gaussians(gaussians, compute_covariances(gaussians, camera.scale_modifier), camera)[1]
    )


class CpuPass(RasterPass):
    def render(self, gaussians: Gaussians) -> Tuple[Outputs, Sequence[Tensor]]:
        sync_thread_count()
        camera, gaussians = self.camera, self._apply_activations(gaussians)
        covariances = compute_covariances(gaussians, camera.scale_modifier)
        splats, radii = project_gaussians(gaussians, covariances, camera)
        colors, self.radii = compute_colors(gaussians, camera, radii), torch.from_numpy(radii)
        offsets = torch.zeros(0, 0, 2) if camera.ray_offsets is None else camera.ray_offsets
        self._ray_offsets = convert_to_array(offsets.view(-1, camera.width, 2) if len(offsets) else offsets)
        margin = float(np.abs(self._ray_offsets).max(initial=0))
        self._bins = bin_splats(splats, colors, radii, camera.width, camera.height, margin)
        entry_counts = np.zeros(len(self._bins.entries) * self.options.counts_pixels, np.float32)
        background = np.append(convert_to_array(camera.background), np.float32(0))
        planes = torch.from_numpy(self._blend(self._bins.records, 4, background, entry_counts))
        pixel_counts = self._sum_entries(entry_counts.reshape(-1, 1)) if self.options.counts_pixels else None
        # Return copies: trainers mask the image in place, and the backward pass needs the original.
        outputs = planes[:3].clone(), planes[3:].clone(), pixel_counts
        return outputs, (planes, torch.from_numpy(covariances), torch.from_numpy(colors))

    def backpropagate(
        self,
        gaussians: Gaussians,
        buffers: Sequence[Tensor],
        grad_image: Tensor,
        grad_depth: Optional[Tensor],
        is_needed: Sequence[bool],
        sums_absolute_gradient: bool,
    ) -> Gaussians:
        camera, inputs, gaussians = self.camera, gaussians, self._apply_activations(gaussians)
        planes, covariances, colors = (buffer.numpy() for buffer in buffers)
        grad_planes = grad_image if grad_depth is None else torch.cat([grad_image, grad_depth])
        sums = self._sum_gradients(planes, convert_to_array(grad_planes), sums_absolute_gradient)
        if sums_absolute_gradient:
            self.absolute_gradient = sums[:, ABSOLUTE_SUM]
        means, screen_points, grad_covariances, opacities = backpropagate_splats(
            gaussians, covariances, camera, self.radii.numpy(), sums.numpy()
        )
        dc, shs = backpropagate_colors(gaussians, camera, colors, sums[:, COLOR_SUMS], means)
        scales, rotations, packed = backpropagate_covariances(gaussians, camera.scale_modifier, grad_covariances)
        if self.options.is_raw:
            scales, opacities = scales * gaussians.scales, opacities * gaussians.opacities * (1 - gaussians.opacities)
            radial = (rotations * gaussians.rotations).sum(1, keepdim=True) * gaussians.rotations
            rotations = (rotations - radial) / inputs.rotations.norm(dim=1, keepdim=True).clamp(min=1e-12)
        return Gaussians(means, screen_points, scales, rotations, opacities, dc, shs, packed)

    def blend_values(self, values: Tensor) -> Tensor:
        records = self._bins.records.copy()
        records[:, RED : RED + 3] = convert_to_array(values)[self._bins.rows]
        return torch.from_numpy(self._blend(records, 3, _NO_BACKGROUND, np.zeros(0, np.float32)))

    def sum_pixels(self, maps: Tensor) -> Tensor:
        planes = convert_to_array(maps)  # the color sums do not depend on the image
        return self._sum_gradients(planes, planes, False)[:, COLOR_SUMS]

    def _apply_activations(self, gaussians: Gaussians) -> Gaussians:
        if not self.options.is_raw:
            return gaussians
        scales, rotations = gaussians.scales.exp(), F.normalize(gaussians.rotations)
        return gaussians._replace(scales=scales, rotations=rotations, opacities=gaussians.opacities.sigmoid())

    def _blend(self, records: Array, channel_count: int, background: Array, entry_counts: Array) -> Array:
        planes = np.empty((channel_count, self.camera.height, self.camera.width), np.float32)
        tiles = self._bins[2:]
        blend_forward(sync_thread_count(), records, *tiles, self._ray_offsets, background, planes, entry_counts)
        return planes

    def _sum_gradients(self, planes: Array, grad_planes: Array, sums_absolute_gradient: bool) -> Tensor:
        gradients = np.zeros((len(self._bins.entries), GENERAL_SUM_COUNT), np.float32)
        arguments = self._ray_offsets, planes, grad_planes, sums_absolute_gradient, gradients
        blend_backward(sync_thread_count(), *self._bins[1:], *arguments)
        return self._sum_entries(gradients)

    def _sum_entries(self, values: Array) -> Tensor:
        sums = np.zeros((len(self.radii), values.shape[1]), np.float32)
        sum_entries(values, self._bins.entries, self._bins.rows, sums)
        return torch.from_numpy(sums)
