"""Parses counts with a unit suffix or digit separators."""

import re
from decimal import Decimal
from typing import Any, Union

from .errors import AddonsError

Count = Union[int, str, None]  # None means no limit

_GROUPED_PATTERN = re.compile(r"[1-9]\d{0,2}([,._'\s])\d{3}(\1\d{3})*")
_SCALED_PATTERN = re.compile(r"([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d{1,2})?)\s*([km]?)")
_MULTIPLIERS = {"": 1, "k": 1000, "m": 1_000_000}


def parse_count(name: str, value: Any) -> Any:
    """Convert "2M", "500k", "2e6", "10,000" or an integral float to int. The caller validates other non-strings."""
    if not isinstance(value, str):
        return int(value) if isinstance(value, float) and value.is_integer() else value
    text = value.strip().lower()
    match = _SCALED_PATTERN.fullmatch(re.sub(r"\D" if _GROUPED_PATTERN.fullmatch(text) else "_", "", text))
    number = Decimal(match[1]) * _MULTIPLIERS[match[2]] if match else None
    if number is None or number != int(number):
        raise AddonsError(f"{name} must be a whole number such as 500000, 500k, 1.5M or 2e6, not {value!r}")
    return int(number)
