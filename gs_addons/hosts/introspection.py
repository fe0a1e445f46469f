"""Heuristics for forks: renamed groups, extra optimizers, per-row loop variables, and other activations."""

import contextlib
import gc
from typing import Any, Callable, ContextManager, Dict, Iterator, List, Mapping, Optional, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..core.model import Moments
from ..core.primitives import MIN_LOG_SCALE
from ..engine.tensors import ModelTensors
from .scale_activation import evaluate_log_scales, find_scale_axes, invert_scale_activation

_GROUP_ATTRIBUTES = {"f_dc": "_features_dc", "f_rest": "_features_rest"}  # the default is f"_{group_name}"
_OPACITY_TOLERANCE, _MIN_MATCHING_FRACTION = 0.02, 0.9
# Tolerances on log scales. The last allows for a filter that enlarges the smallest Gaussians, as in Mip-Splatting.
_EXACT_TOLERANCE, _ROUND_TRIP_TOLERANCE, _FILTER_TOLERANCE = 0.01, 0.05, 0.7
_PROBE_ROW_COUNT, _FLAT_LOG_RATIO = 1000, 4.0


class IntrospectedTensors(ModelTensors):
    _has_linear_opacity = False  # `_opacity` holds opacities, not logits, as in Taming 3DGS after densification
    _external_optimizers: Sequence[Optimizer] = ()

    def __init__(self, *args: Any) -> None:
        self._get_loop_variables: Callable[[], Mapping[str, Any]] = dict
        super().__init__(*args)
        self._external_optimizers = self._find_external_optimizers()
        self._record_unrelated_tensors()

    def _find_group_name(self, default_name: str) -> str:
        """A fork that renames a group still keeps its parameter in 3DGS's attribute."""
        parameter = getattr(self.model, _GROUP_ATTRIBUTES.get(default_name, f"_{default_name}"), None)
        groups = (group for group in self.optimizer.param_groups if any(p is parameter for p in group["params"][:1]))
        return next((group.get("name", default_name) for group in groups), default_name)

    def _get_optimizers(self) -> List[Optimizer]:
        # Some forks keep a per-row parameter in a second optimizer. Exposure has one row per view.
        attributes = _get_attributes(self.model).items()
        others = [value for name, value in attributes if isinstance(value, Optimizer) and "exposure" not in name]
        return [self.optimizer, *others, *self._external_optimizers]

    def _find_external_optimizers(self) -> List[Optimizer]:
        """Scan the heap for the training script's optimizers of per-row parameters that no known optimizer has."""
        tensors = self._get_model_tensors().values()
        unregistered_ids = {id(t) for t in tensors if t.requires_grad and len(t) == self.count}
        unregistered_ids -= set(map(id, self._get_parameters()))
        optimizers = (o for o in (gc.get_objects() if unregistered_ids else ()) if issubclass(type(o), Optimizer))
        return [o for o in optimizers if any(id(p) in unregistered_ids for g in o.param_groups for p in g["params"])]

    def register_loop_tensors(self, get_variables: Callable[[], Mapping[str, Any]]) -> None:
        """Include in every edit the loop's per-row variables, and those of its objects that reference the model."""
        variables = get_variables().items()
        names = [name for name, value in variables if isinstance(value, Tensor) and value.shape[:1] == (self.count,)]

        def get_loop_variables() -> Dict[str, Any]:
            current = dict(get_variables())  # a later phase may create such an object
            objects = {name: _get_attributes(value) for name, value in current.items()}
            helpers = {name: items for name, items in objects.items() if any(v is self.model for v in items.values())}
            members = {f"loop.{name}.{key}": value for name, items in helpers.items() for key, value in items.items()}
            return {**{f"loop.{name}": current.get(name) for name in names}, **members}

        self._get_loop_variables = get_loop_variables

    def _get_variables(self) -> Dict[str, Any]:
        return {**super()._get_variables(), **self._get_loop_variables()}

    @property
    def has_detached_opacity(self) -> bool:
        parameter = self.get_parameter("opacity_logits")
        return getattr(self.model, "_opacity", parameter) is not parameter

    def detect_opacity_encoding(self) -> bool:
        expected = _read_property(self.model, "get_opacity")
        is_likely_linear = self._has_linear_opacity or self.has_detached_opacity
        for is_linear in (is_likely_linear, not is_likely_linear):
            self._has_linear_opacity = is_linear and hasattr(self.model, "_opacity")
            if _are_rows_close(expected, self.get_primitives().opacities, _OPACITY_TOLERANCE):
                return True
        self._has_linear_opacity = False
        return False

    def detect_scale_encoding(self) -> bool:
        """Use the model's own activation if it is not `exp` and a sample of rows can be shrunk through it."""
        scales, stored = _read_property(self.model, "get_scaling"), self.get_parameter("log_scales")
        if scales is None:
            return True
        expected_logs, stored_logs = (values.clamp(min=MIN_LOG_SCALE) for values in (scales.log(), stored.detach()))
        if not self._scale_axes and _are_rows_close(expected_logs, stored_logs, _EXACT_TOLERANCE):
            return True
        if scales.dim() == 2 and len(scales) == len(stored) and scales.shape[1] >= stored.shape[1]:
            rows = torch.arange(0, len(stored), len(stored) // _PROBE_ROW_COUNT + 1, device=stored.device)
            self._scale_axes = find_scale_axes(self.model, stored, rows)
            expected = self.get_primitives().log_scales[rows] - 1
            actual = self.decode_field("log_scales", self.encode_field("log_scales", expected, rows), rows)
            is_flat = expected < expected.amax(1, keepdim=True) - _FLAT_LOG_RATIO  # such an axis may be constant
            if _are_rows_close(torch.where(is_flat, expected, actual.nan_to_num(1e9)), expected, _ROUND_TRIP_TOLERANCE):
                return True
        self._scale_axes = []
        return _are_rows_close(expected_logs, stored_logs, _FILTER_TOLERANCE)

    def _is_linear_opacity(self, field: str) -> bool:
        return self._has_linear_opacity and field == "opacity_logits"

    def _uses_scale_activation(self, field: str) -> bool:
        return bool(self._scale_axes) and field == "log_scales"

    def get_parameter(self, field: str) -> Tensor:
        return self.model._opacity if self._is_linear_opacity(field) else super().get_parameter(field)

    def get_gradient(self, field: str) -> Optional[Tensor]:
        return None if self._is_linear_opacity(field) else super().get_gradient(field)

    def get_moments(self, field: str) -> Moments:
        moments = super().get_moments(field)
        return moments._replace(momentum=None, variance=None) if self._is_linear_opacity(field) else moments

    def decode_field(self, field: str, stored: Tensor, rows: Optional[Tensor] = None) -> Tensor:
        if self._uses_scale_activation(field):
            rows = torch.arange(len(stored), device=stored.device) if rows is None else rows
            stored = evaluate_log_scales(self.model, self.get_parameter(field), rows, stored.detach().float())
        elif self._is_linear_opacity(field):
            stored = stored.detach().float().abs().logit(eps=1e-6)
        return super().decode_field(field, stored)

    def encode_field(self, field: str, values: Tensor, rows: Tensor) -> Tensor:
        values = super().encode_field(field, values, rows)
        if self._uses_scale_activation(field):
            rows, values = rows.to(self.device), values.to(self.device)
            return invert_scale_activation(self.model, self.get_parameter(field), rows, self._scale_axes, values)
        return values.sigmoid() if self._is_linear_opacity(field) else values

    def _encode_all_rows(self, field: str, values: Tensor) -> Tensor:
        if not self._uses_scale_activation(field):
            return super()._encode_all_rows(field, values)
        stored = self.get_parameter(field).detach()  # bisection is slow and inexact, so only changed rows are encoded
        rows = (values != self.decode_field(field, stored)).any(1).nonzero()[:, 0]
        if not len(rows):
            return stored
        return stored.index_copy(0, rows, self.encode_field(field, values[rows], rows).to(stored))

    def add_offsets(self, field: str, offsets: Tensor) -> None:
        if not self._uses_scale_activation(field):
            return super().add_offsets(field, offsets)
        stored = self.get_parameter(field).detach()
        stored.copy_(self._encode_all_rows(field, self.decode_field(field, stored) + offsets))

    def _override_field(self, field: str, values: Tensor) -> ContextManager[Tensor]:  # type: ignore[override]
        is_linear = self._is_linear_opacity(field)
        return self._override_linear_opacity(values) if is_linear else super()._override_field(field, values)

    @contextlib.contextmanager
    def _override_linear_opacity(self, logits: Tensor) -> Iterator[Tensor]:
        original, leaf = self.model._opacity, logits.detach().requires_grad_()
        try:
            with torch.enable_grad():
                self.model._opacity = leaf.sigmoid().to(original.dtype).reshape(original.shape)
            yield leaf
        finally:
            self.model._opacity = original


def _get_attributes(instance: Any) -> Mapping[str, Any]:
    return getattr(instance, "__dict__", {})


def _read_property(model: Any, name: str) -> Optional[Tensor]:
    with torch.no_grad():
        values = getattr(model, name, None)
    return values.detach().float() if isinstance(values, Tensor) else None


def _are_rows_close(expected: Optional[Tensor], actual: Tensor, tolerance: float) -> bool:
    if expected is None or not len(expected):
        return True
    expected, actual = expected.reshape(len(expected), -1), actual.detach().reshape(len(actual), -1)
    if len(expected) != len(actual):
        return False
    column_count = min(expected.shape[1], actual.shape[1])
    differs = ((expected[:, :column_count] - actual[:, :column_count]).abs() > tolerance).any(1)
    return float(differs.float().mean()) <= 1 - _MIN_MATCHING_FRACTION
