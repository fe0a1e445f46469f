"""Varies the random seed of a script that sets a fixed one."""

import importlib
import numbers
from typing import Any, Callable

_SEED_FUNCTIONS = ("random", "seed"), ("numpy.random", "seed"), ("torch", "manual_seed")
_CUDA_SEED_FUNCTIONS = ("torch.cuda", "manual_seed"), ("torch.cuda", "manual_seed_all")


def offset_seeds(offset: int) -> None:
    """Seed the global generators with `offset`, and add it to every seed that is set later."""
    for module_name, name in (*_SEED_FUNCTIONS, *_CUDA_SEED_FUNCTIONS):
        module = importlib.import_module(module_name)
        setattr(module, name, _add_offset(getattr(module, name), offset))
    for module_name, name in _SEED_FUNCTIONS:
        getattr(importlib.import_module(module_name), name)(0)


def _add_offset(set_seed: Callable[..., Any], offset: int) -> Callable[..., Any]:
    def set_offset_seed(seed: Any = None, *arguments: Any, **options: Any) -> Any:
        is_integer = isinstance(seed, numbers.Integral)
        return set_seed((int(seed) + offset) % 2**32 if is_integer else seed, *arguments, **options)

    return set_offset_seed
