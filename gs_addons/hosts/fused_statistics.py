"""Runs a trainer's `add_densification_stats` without indexing, which synchronizes for each use of a bool mask."""

from typing import Any, Callable, List, Optional

import torch
from torch import Tensor

from .wrapping import wrap_method

_METHOD_NAME = "add_densification_stats"


class UnindexedStatistics:
    """Calls the method on all rows, and then restores the rows outside its mask. The first call is compared."""

    def __init__(self, model: Any, count_call: Callable[[], None]) -> None:
        self._model, self._count_call = model, count_call
        self._matches_original: Optional[bool] = None
        code = getattr(getattr(type(model), _METHOD_NAME, None), "__code__", None)
        self._names = [name for name in getattr(code, "co_names", ()) if hasattr(model, name)]
        # Through another method or a property, it could update a tensor that is not in `_names`.
        if self._names and all(isinstance(vars(model).get(name), Tensor) for name in self._names):
            wrap_method(model, _METHOD_NAME, self._add_statistics)

    def _add_statistics(self, add: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        mask: Any = args[1] if len(args) > 1 else None
        is_mask = isinstance(mask, Tensor) and mask.dtype == torch.bool and mask.dim() == 1
        if not is_mask or self._matches_original is False or torch.is_grad_enabled():
            return add(*args, **kwargs)
        previous = [getattr(self._model, name) for name in self._names]

        def compute_statistics() -> List[Tensor]:
            try:
                vars(self._model).update({name: tensor.clone() for name, tensor in zip(self._names, previous)})
                add(args[0], slice(None), *args[2:], **kwargs)
                updated = [getattr(self._model, name) for name in self._names]
            finally:
                vars(self._model).update(zip(self._names, previous))
            return [new.where(mask.view(-1, *[1] * (old.dim() - 1)), old) for old, new in zip(previous, updated)]

        if self._matches_original:
            self._count_call()
            for tensor, values in zip(previous, compute_statistics()):
                tensor.copy_(values)
            return None
        try:
            actual = compute_statistics()
        except (AttributeError, IndexError, RuntimeError, TypeError):  # the method needs a real mask
            actual = []
        result = add(*args, **kwargs)
        expected = (getattr(self._model, name) for name in self._names)
        is_close = (torch.allclose(a, b, rtol=1e-5, atol=0) for a, b in zip(actual, expected))
        self._matches_original = result is None and bool(actual) and all(is_close)
        return result
