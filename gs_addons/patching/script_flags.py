"""Finds out from a trainer's source code which command-line flags its scripts accept."""

import re
from pathlib import Path
from typing import Any, List, Mapping, Sequence


def _read_argument_classes(script: Path) -> bytes:
    paths = (parent / "arguments" / "__init__.py" for parent in list(script.absolute().parents)[:2])
    return next((path.read_bytes() for path in paths if path.is_file()), b"")


def _find_flag_names(source: bytes) -> List[str]:
    return [name.decode() for name in re.findall(rb"""(?:self\._?|["']--)(\w+)""", source)]


def select_defined_flags(script: Path, values: Mapping[str, Any]) -> List[str]:
    """Format the `values` that `script` has a flag for. None is a flag without a value."""
    names = _find_flag_names(script.read_bytes() + _read_argument_classes(script))
    return [f"--{name}" if value is None else f"--{name}={value}" for name, value in values.items() if name in names]


def select_render_flags(render_script: Path, training_flags: Sequence[str]) -> List[str]:
    """Return the flags that render.py needs again, such as --antialiasing: `cfg_args` stores only the model's."""
    pipeline_class = re.findall(rb"(?ms)^class PipelineParams.*?(?=^class |\Z)", _read_argument_classes(render_script))
    names, selected, is_selected = _find_flag_names(b"".join([render_script.read_bytes(), *pipeline_class])), [], False
    for argument in training_flags:
        if re.match(r"--?[a-zA-Z]", argument):  # otherwise a value of the previous flag
            prefix = argument.partition("=")[0][2:]  # argparse accepts abbreviations
            is_selected = argument.startswith("--") and any(name.startswith(prefix) for name in names)
        selected += [argument] * is_selected
    return selected
