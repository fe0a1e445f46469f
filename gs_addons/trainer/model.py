"""The Gaussians, their optimizer and classic 3DGS densification, with the method names that adapters look up."""

import math
from typing import Any, Dict, Mapping, Optional

import torch
from torch import Tensor

from ..core.schedule import POSITION_DECAY
from ..engine.rows import Write, edit_rows
from ..engine.tensors import ModelTensors
from ..ops.geometry import SH_DC, rotate_vectors
from ..ops.neighbors import compute_neighbor_distances
from ..ops.ranking import convert_indices_to_mask

MIN_OPACITY = 0.005
_LEARNING_RATES = {"xyz": 1.6e-4, "f_dc": 25e-4, "f_rest": 1.25e-4, "opacity": 0.025, "scaling": 5e-3, "rotation": 1e-3}
_SPLIT_SIZE, _PRUNE_SIZE = 0.01, 0.1  # fractions of the scene extent
_SPLIT_SCALE_DIVISOR = 1.6
_RESET_OPACITY = 0.01


def create_initial_values(
    points: Tensor, colors: Tensor, sh_degree: int, opacity: float = 0.1, size: float = 1.0
) -> Dict[str, Tensor]:
    """Create one isotropic Gaussian per point, with a scale of `size` times the RMS distance to its neighbors."""
    count = len(points)
    scales = compute_neighbor_distances(points, power=2).clamp(min=1e-7).sqrt() * size
    return {
        "xyz": points,
        "f_dc": ((colors - 0.5) / SH_DC)[:, None],
        "f_rest": torch.zeros(count, (sh_degree + 1) ** 2 - 1, 3),
        "opacity": torch.full((count, 1), opacity).logit(),
        "scaling": scales.log()[:, None].repeat(1, 3),
        "rotation": torch.tensor([1.0, 0, 0, 0]).repeat(count, 1),
    }


class Gaussians:
    source_rows: Tensor  # set by `prune`: each Gaussian's index in the input model

    def __init__(self, values: Mapping[str, Tensor], extent: float, device: torch.device, seed: int = 0) -> None:
        self.parameters = {
            name: torch.nn.Parameter(values[name].to(device).contiguous().clone()) for name in _LEARNING_RATES
        }
        self._features_rest = self.parameters["f_rest"]  # the adapter replaces it to render per-Gaussian values
        self.max_sh_degree = round(math.sqrt(self._features_rest.shape[1] + 1)) - 1
        self.active_sh_degree = 0
        self.spatial_lr_scale = extent
        self.generator = torch.Generator(device).manual_seed(seed)
        groups = [{"params": [self.parameters[name]], "lr": lr, "name": name} for name, lr in _LEARNING_RATES.items()]
        self.optimizer = torch.optim.Adam(groups, eps=1e-15, fused=True)
        self.xyz_gradient_accum = torch.zeros(len(self), 1, device=device)
        self.denom = torch.zeros(len(self), 1, device=device)
        self.update_learning_rate(0.0)

    def __len__(self) -> int:
        return len(self.parameters["xyz"])

    @property
    def opacities(self) -> Tensor:
        return self.parameters["opacity"].sigmoid()

    @property
    def scales(self) -> Tensor:
        return self.parameters["scaling"].exp()

    def update_learning_rate(self, progress: float) -> float:
        """Set and return the position learning rate. `progress` is the completed fraction of the run."""
        lr = _LEARNING_RATES["xyz"] * self.spatial_lr_scale * POSITION_DECAY**progress
        self.optimizer.param_groups[0]["lr"] = lr
        return lr

    def prune_points(self, mask: Tensor) -> None:
        edit_rows(ModelTensors(self.optimizer, self).columns(), keep=~mask)

    def densification_postfix(self, parents: Tensor, values: Optional[Mapping[str, Tensor]] = None) -> None:
        """Append a copy of each parent, with the parameters in `values` overridden."""
        rows = torch.arange(len(self), len(self) + len(parents))
        writes = [Write(self.parameters[name], rows, tensor) for name, tensor in (values or {}).items()]
        edit_rows(ModelTensors(self.optimizer, self).columns(), parents, writes)

    def reset_moments(self, name: str, rows: Tensor) -> None:
        for moment in ModelTensors(self.optimizer).get_state_tensors(self.parameters[name]):
            moment[rows] = 0


def create_trained_model(values: Mapping[str, Tensor], extent: float, device: torch.device) -> Gaussians:
    model = Gaussians(values, extent, device)
    model.active_sh_degree = model.max_sh_degree
    return model


class ClassicGaussians(Gaussians):
    def add_densification_stats(self, screen_points: Any, radii: Tensor) -> None:
        self.xyz_gradient_accum += torch.hypot(screen_points.grad[:, :1], screen_points.grad[:, 1:2])
        self.denom += radii[:, None] > 0

    def densify_and_prune(self, threshold: float, prune_large: bool) -> None:
        gradients = (self.xyz_gradient_accum / self.denom).nan_to_num_(0, 0)
        self.densify_and_clone(gradients, threshold)
        self.densify_and_split(gradients, threshold)
        prune_mask = ~(self.opacities[:, 0] >= MIN_OPACITY)
        if prune_large:
            prune_mask |= self.scales.amax(1) > _PRUNE_SIZE * self.spatial_lr_scale
        if not prune_mask.all():
            self.prune_points(prune_mask)
        self.xyz_gradient_accum.zero_()
        self.denom.zero_()

    def _select_candidates(self, gradients: Tensor, threshold: float, large: bool) -> Tensor:
        is_large = self.scales[: len(gradients)].amax(1) > _SPLIT_SIZE * self.spatial_lr_scale
        return ((gradients[:, 0] >= threshold) & (is_large == large)).nonzero()[:, 0]

    def densify_and_clone(self, gradients: Tensor, threshold: float) -> None:
        self.densification_postfix(self._select_candidates(gradients, threshold, large=False))

    def densify_and_split(self, gradients: Tensor, threshold: float) -> None:
        rows = self._select_candidates(gradients, threshold, large=True)
        parents = rows.repeat(2)
        scales = self.scales[parents]
        samples = torch.normal(0.0, scales, generator=self.generator)
        offsets = rotate_vectors(self.parameters["rotation"][parents], samples)
        children = {"xyz": self.parameters["xyz"][parents] + offsets, "scaling": (scales / _SPLIT_SCALE_DIVISOR).log()}
        self.densification_postfix(parents, children)
        self.prune_points(convert_indices_to_mask(rows, len(self)))

    def reset_opacity(self) -> None:
        self.parameters["opacity"].clamp_(max=math.log(_RESET_OPACITY / (1 - _RESET_OPACITY))).grad = None
        self.reset_moments("opacity", torch.arange(len(self)))
