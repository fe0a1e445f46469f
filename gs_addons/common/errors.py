"""The exception for user errors, and validation functions that raise it."""

import argparse
import math
import numbers
from typing import NoReturn


class AddonsError(ValueError):
    """An invalid setting or input. The message is one line that names the cause and the fix."""


class RaisingParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise AddonsError(f"{message}; see {self.prog} --help")


def require(condition: object, message: str) -> None:
    if not condition:
        raise AddonsError(message)


def require_number(name: str, value: object, low: float = 0, high: float = math.inf, *, integer: bool = False) -> None:
    """Raise AddonsError unless `value` is a finite number in [`low`, `high`]."""
    number_type = numbers.Integral if integer else numbers.Real
    is_number = isinstance(value, number_type) and not isinstance(value, bool)
    bounds = f"of at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
    require(
        is_number and math.isfinite(value) and low <= value <= high,  # type: ignore[arg-type, operator]
        f"{name} must be a {'whole ' if integer else ''}number {bounds}, not {value!r}",
    )
