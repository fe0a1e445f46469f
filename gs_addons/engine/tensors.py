"""Access to a model's tensors through its optimizer's named parameter groups and its attributes."""

import contextlib
from typing import Any, ContextManager, Dict, Iterator, List, Mapping, Optional

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim import Optimizer

from ..common.distributed import DistributedContext
from ..common.errors import AddonsError, require
from ..core.model import Moments, RenderableModel
from ..core.primitives import Primitives
from ..core.rows import Column

GROUP_NAMES = {
    "means": "xyz",
    "log_scales": "scaling",
    "quaternions": "rotation",
    "opacity_logits": "opacity",
    "colors": "f_dc",
    "view_dependent_colors": "f_rest",
}
_ROW_SIZES = {"means": 3, "log_scales": 3, "quaternions": 4, "opacity_logits": 1}
_SURFEL_LOG_SCALE_OFFSET = 7.0  # a 2D Gaussian's third log scale is this much below its smaller one
_UNSUPPORTED_MODEL = "Hooks need trainable Gaussians, not anchors with a network or frozen geometry"


class ModelTensors(RenderableModel):
    """Assumes 3DGS's encodings, log scales and opacity logits. `hosts.introspection` handles forks that differ."""

    def __init__(
        self,
        optimizer: Optimizer,
        model: Any = None,
        names: Optional[Mapping[str, str]] = None,
        distributed: Optional[str] = "independent",
    ) -> None:
        names = dict(names or {})
        unknown = sorted(set(names) - set(GROUP_NAMES.values()))
        require(not unknown, f"names= has the unknown keys {unknown}; the valid keys are {list(GROUP_NAMES.values())}")
        self.optimizer, self.model = optimizer, model
        self._scale_axes: List[int] = []  # the axis of each stored scale column; empty for 3DGS's encoding
        self._names = {field: names.get(name) or self._find_group_name(name) for field, name in GROUP_NAMES.items()}
        row_count = self.count
        self.ranks = DistributedContext(distributed, self.device)
        require(self.get_global_count(), "the model has no Gaussians; initialize it before attaching hooks")
        for field, size in _ROW_SIZES.items():
            shape = list(self.get_parameter(field).shape)
            is_surfel = field == "log_scales" and shape[1:] == [2]
            is_valid = is_surfel or self.get_parameter(field).numel() == row_count * size
            message = f"the group {self._names[field]!r} must have shape [{row_count}, {size}], not {shape}"
            require(shape[:1] == [row_count] and is_valid, f"{message}. {_UNSUPPORTED_MODEL}")
        require(self.get_parameter("means").requires_grad, f"the model's positions are frozen. {_UNSUPPORTED_MODEL}")
        self._record_unrelated_tensors()

    def _record_unrelated_tensors(self) -> None:
        """A color or a weight matrix must not be taken for per-row data when the row count later equals its length."""
        self._unrelated_parameters = {id(p): p for p in self._get_parameters() if not p.dim() or len(p) != self.count}
        self._unrelated_names = {name for name, t in self._get_model_tensors().items() if len(t) not in (0, self.count)}

    @property
    def count(self) -> int:
        return self.get_parameter("means").shape[0]  # several times as fast as `len`

    @property
    def device(self) -> torch.device:
        return self.get_parameter("means").device

    @property
    def is_trained(self) -> bool:
        return bool(self._get_state(self.get_parameter("means")))

    @property
    def has_detached_opacity(self) -> bool:
        """Whether the model renders with another tensor than the opacity parameter."""
        return False

    def detect_opacity_encoding(self) -> bool:
        """Update the encoding from the model's activation. Returns whether it is supported."""
        return True

    def detect_scale_encoding(self) -> bool:
        return True

    def read_absolute_gradient(self) -> Optional[Tensor]:
        """The trainer's mean absolute screen gradient [N] since its last densification, or None if it has none."""
        return None

    def get_global_count(self) -> int:
        """The row count of all shards. It is a collective, so every rank must call it."""
        return self.ranks.get_global_count(self.count)

    def has_field(self, field: str) -> bool:
        return self._find_group(field) is not None

    def _get_optimizers(self) -> List[Optimizer]:
        return [self.optimizer]

    def _find_group_name(self, default_name: str) -> str:
        return default_name

    def _find_group(self, field: str) -> Optional[Dict[str, Any]]:
        for group in self.optimizer.param_groups:  # the fast path
            if group.get("name") == self._names[field]:
                return group
        groups = (group for optimizer in self._get_optimizers() for group in optimizer.param_groups)
        return next((group for group in groups if group.get("name") == self._names[field]), None)

    def _get_group_names(self) -> List[Any]:
        return [group.get("name") for group in self.optimizer.param_groups]

    def _get_group(self, field: str) -> Dict[str, Any]:
        group = self._find_group(field)
        if group is None:
            raise AddonsError(
                f"the optimizer has no group named {self._names[field]!r}, only {self._get_group_names()}; "
                f"rename the group, or pass names={{{GROUP_NAMES[field]!r}: 'your name'}}. {_UNSUPPORTED_MODEL}"
            )
        return group

    def get_parameter(self, field: str) -> Tensor:
        return self._get_group(field)["params"][0]  # not cached, because densification replaces the parameters

    def decode_field(self, field: str, stored: Tensor, rows: Optional[Tensor] = None) -> Tensor:
        """Convert the stored values of `rows`, by default all rows, to a field of `Primitives`."""
        values = stored.detach().float()
        if field == "log_scales" and values.shape[1] == 2:
            return torch.cat([values, values.amin(1, keepdim=True) - _SURFEL_LOG_SCALE_OFFSET], dim=1)
        return values.view(-1) if field == "opacity_logits" else values

    def encode_field(self, field: str, values: Tensor, rows: Tensor) -> Tensor:
        """The inverse of `decode_field`, for `rows` or their copies."""
        return self.select_stored_columns(field, values)

    def select_stored_columns(self, field: str, values: Tensor) -> Tensor:
        if field != "log_scales":
            return values
        return values[:, self._scale_axes or slice(self.get_parameter(field).shape[1])]

    def decode_gradient(self, field: str, gradient: Any) -> Any:
        if field != "log_scales" or gradient is None or gradient.shape[1] != 2:
            return gradient
        axes = self._scale_axes or [0, 1]
        return F.pad(gradient, (0, 1))[:, [axes.index(axis) if axis in axes else 2 for axis in range(3)]]

    def get_trainable_parameters(self) -> Dict[str, Tensor]:
        return {field: self.get_parameter(field) for field in _ROW_SIZES if self.get_parameter(field).requires_grad}

    def get_gradient(self, field: str) -> Optional[Tensor]:
        return self.decode_gradient(field, self.get_parameter(field).grad)

    def _get_parameters(self) -> List[Tensor]:
        return [p for optimizer in self._get_optimizers() for group in optimizer.param_groups for p in group["params"]]

    def _get_state(self, parameter: Tensor) -> Dict[str, Any]:
        return next((o.state[parameter] for o in self._get_optimizers() if o.state.get(parameter)), {})

    def get_primitives(self) -> Primitives:
        return Primitives(*(self.decode_field(field, self.get_parameter(field)) for field in _ROW_SIZES))

    def get_moments(self, field: str) -> Moments:
        group = self._get_group(field)
        state = self._get_state(group["params"][0])
        momentum, variance = (self.decode_gradient(field, state.get(name)) for name in ("exp_avg", "exp_avg_sq"))
        return Moments(momentum, variance, float(group["lr"]), group.get("betas", (0.0, 0.0)), group.get("eps", 0.0))

    def get_initial_lr(self, field: str) -> Optional[float]:
        group = self._get_group(field)
        return None if self.is_trained and "initial_lr" not in group else float(group.get("initial_lr", group["lr"]))

    def get_state_tensors(self, parameter: Tensor) -> List[Tensor]:
        values = self._get_state(parameter).values()
        return [value for value in values if isinstance(value, Tensor) and value.shape == parameter.shape]

    def add_offsets(self, field: str, offsets: Tensor) -> None:
        """Change the means or the log scales in place, and keep their moments."""
        self.get_parameter(field).detach().add_(self.select_stored_columns(field, offsets))

    def _get_variables(self) -> Dict[str, Any]:
        return dict(getattr(self.model, "__dict__", {}))

    def _get_model_tensors(self) -> Dict[str, Tensor]:
        """The leaf tensors among the model's variables, including those in dicts and lists."""
        variables = self._get_variables()
        for name, value in list(variables.items()):
            entries = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
            variables.update({f"{name}[{key}]": entry for key, entry in entries})
        return {name: t for name, t in variables.items() if isinstance(t, Tensor) and t.dim() and t.is_leaf}

    def columns(self) -> List[Column]:
        """Every tensor of the trainer with one row per Gaussian. Buffers with a stale length are excluded."""
        row_count = self.count
        parameters = {id(p): p for p in self._get_parameters() if p.shape[:1] == (row_count,)}
        parameters = {key: p for key, p in parameters.items() if key not in self._unrelated_parameters}
        tensors = self._get_model_tensors().items()
        buffers = {id(t): t for name, t in tensors if len(t) == row_count and name not in self._unrelated_names}
        moments = [Column(tensor, 0.0) for p in parameters.values() for tensor in self.get_state_tensors(p)]
        return [*map(Column, {**parameters, **buffers}.values()), *moments]

    def scene_extent(self) -> float:
        """The radius of the cameras if the model stores it, otherwise the median radius of the Gaussians' means."""
        camera_radius = float(getattr(self.model, "spatial_lr_scale", 0))
        if camera_radius > 0:
            return camera_radius
        means = self.ranks.gather_shards(self.get_primitives().means)
        return float((means - means.nanmedian(0).values).norm(dim=1).nanmedian()) or 1.0

    @contextlib.contextmanager
    def override_parameters(self, values: Mapping[str, Tensor]) -> Iterator[List[Tensor]]:
        with contextlib.ExitStack() as stack:
            yield [stack.enter_context(self._override_field(field, tensor)) for field, tensor in values.items()]

    @contextlib.contextmanager
    def _override_field(self, field: str, values: Tensor) -> Iterator[Tensor]:
        parameter = self.get_parameter(field)
        data, requires_grad = parameter.data, parameter.requires_grad
        try:
            parameter.data = self._encode_all_rows(field, values).to(parameter.dtype).reshape(parameter.shape)
            yield parameter.requires_grad_(True)
        finally:
            parameter.data = data
            parameter.requires_grad_(requires_grad)

    def _encode_all_rows(self, field: str, values: Tensor) -> Tensor:
        return self.select_stored_columns(field, values)

    def plain_colors(self) -> ContextManager:
        if not self.has_field("view_dependent_colors"):
            return contextlib.nullcontext()
        sh_rest = self.get_parameter("view_dependent_colors")
        return self.override_parameters({"view_dependent_colors": sh_rest.new_zeros(()).expand(sh_rest.shape)})
