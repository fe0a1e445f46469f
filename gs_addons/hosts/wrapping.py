"""Wraps methods of one object, without affecting its class or other instances."""

import contextlib
import functools
import types
from typing import Any, Callable, Iterator


def wrap_method(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Route `owner.name(...)` to `wrapper(original, ...)`. Wrapping again replaces the earlier wrapper."""
    current = getattr(owner, name)
    original = getattr(current, "gs_addons_original", current)

    # A bound method with the original's attributes, because torch's schedulers and GradScaler inspect `step`.
    @functools.wraps(getattr(original, "__func__", original))
    def call_wrapper(_: Any, *args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    call_wrapper.gs_addons_original = original  # type: ignore[attr-defined]
    setattr(owner, name, types.MethodType(call_wrapper, owner))


@contextlib.contextmanager
def override_attributes(owner: Any, **values: Any) -> Iterator[None]:
    """Temporarily set attributes of `owner`, bypassing the type checks of its `__setattr__`."""
    # An nn.Module stores parameters and submodules separately, but its `__dict__` takes precedence.
    attributes = vars(owner)
    originals = {name: attributes[name] for name in values if name in attributes}
    attributes.update(values)
    try:
        yield
    finally:
        for name in values:
            del attributes[name]
        attributes.update(originals)
