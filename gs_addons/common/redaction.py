"""Removes secrets from command lines and settings before they are written to a file that users share."""

import re
from typing import Any, Dict, List, Mapping, Sequence

_REDACTED = "<redacted>"
_NAME = r"[\w.-]*(?:(?:key|token|auth|pass|pwd)(?![a-z])|secret|passw|passphrase|credential|authoriz|webhook)[\w.-]*"
_NAME_PATTERN = re.compile(rf"{_NAME}|[\w.-]*(?-i:Key|Token)[\w.-]*", re.IGNORECASE)
# The value in NAME=VALUE or "NAME": "VALUE", a URL's user and password, and tokens with a well-known prefix.
_VALUE_PATTERN = re.compile(
    rf"(^{_NAME}=).*|(\b{_NAME}(?:=|[\"']?: ?[\"']?))[^\s,&\"']*|(://)[^/\s]*(?=@)|\b(?:hf_|ghp_|sk-)[\w-]{{20,}}",
    re.IGNORECASE | re.DOTALL,
)


def redact_arguments(arguments: Sequence[str]) -> List[str]:
    redacted, is_secret = [], False
    for argument in arguments:
        redacted.append(_REDACTED if is_secret and not argument.startswith("--") else _redact_text(argument))
        is_secret = argument.startswith("-") and bool(_NAME_PATTERN.fullmatch(argument))
    return redacted


def redact_settings(settings: Mapping[str, Any]) -> Dict[str, Any]:
    def redact_value(name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [redact_value(name, item) for item in value]
        if not isinstance(value, str):
            return value
        return _REDACTED if _NAME_PATTERN.fullmatch(name) else _redact_text(value)

    return {name: redact_value(name, value) for name, value in settings.items()}


def _redact_text(text: str) -> str:
    return _VALUE_PATTERN.sub(lambda match: "".join(filter(None, match.groups())) + _REDACTED, text)
