"""Infers the interface of an unknown rasterizer from the call sites in a fork's source."""

from __future__ import annotations

import ast
import contextlib
import functools
import re
from pathlib import Path
from typing import Any, Iterator, List, NamedTuple, Sequence, Set, Tuple

from ..rasterizer.variants import MODULE_NAME, Variant

_RASTERIZER_PATTERN = re.compile(r"diff_\w*rast|gaussian_rast|surfel_rast")
_EXTENSION_PATTERN = re.compile(rf"^simple_knn|^fused_ssim|{_RASTERIZER_PATTERN.pattern}")
_SOURCE_GLOBS = "*renderer/**/*.py", "scene/*.py", "arguments/*.py"


class RasterizerUsage(NamedTuple):
    root: Path
    modules: Set[str]  # names of the imported rasterizer modules
    imports: Set[Tuple[str, str]]  # (module, name) of each top-level import from a compiled extension
    settings: Set[Tuple[str, ...]]  # the sorted keywords of each settings constructor call
    inputs: Set[str]
    output_counts: Set[int]
    image_channels: int
    screen_columns: Set[int]

    def matches_variant(self, variant: Variant) -> bool:
        return (
            self.modules <= {MODULE_NAME}
            and self.settings <= {tuple(sorted(variant.settings))}
            and self.inputs <= {*variant.inputs, *["dc"] * ("antialiasing" in variant.settings)}  # with sparse Adam
            and self.output_counts <= {len(variant.outputs)}
            and self.image_channels == 3
            and self.screen_columns <= {3}
        )


class OutputTarget(NamedTuple):
    name: str
    channels: int  # the minimum channel count implied by the source's subscripts


@functools.lru_cache(maxsize=None)
def _parse_file(path: Path) -> ast.AST:
    try:
        return ast.parse(path.read_bytes())
    except SyntaxError:  # the file is unused, or the trainer will report the error itself
        return ast.parse("")


def _find_nodes(trees: Sequence[ast.AST], node_type: Any) -> Iterator[Any]:
    return (node for tree in trees for node in ast.walk(tree) if isinstance(node, node_type))


def _get_callee_name(node: Any) -> str:
    return getattr(node.func, "id", getattr(node.func, "attr", "")) if isinstance(node, ast.Call) else ""


def analyze_rasterizer_usage(script: Path) -> RasterizerUsage:
    """`script` may be in the trainer's root directory or in a direct subdirectory of it."""
    parents = list(script.absolute().parents)[:2]
    root = next((parent for parent in parents if (parent / "gaussian_renderer").is_dir()), script.parent)
    trees = [_parse_file(path) for path in (script, *(p for pattern in _SOURCE_GLOBS for p in root.glob(pattern)))]
    imported = [node.module or "" for node in _find_nodes(trees, ast.ImportFrom)]
    imported += [alias.name for node in _find_nodes(trees, ast.Import) for alias in node.names]
    calls = list(_find_nodes(trees, ast.Call))
    settings = (call for call in calls if _get_callee_name(call).endswith("RasterizationSettings"))
    render_calls = [node for node in _find_nodes(trees, ast.Assign) if _get_callee_name(node.value) == "rasterizer"]
    all_trees = *trees, *map(_parse_file, root.glob("utils/*.py"))
    top_level = (node for tree in all_trees for node in getattr(tree, "body", ()) if isinstance(node, ast.ImportFrom))
    extension_imports = [node for node in top_level if _EXTENSION_PATTERN.search(node.module or "")]
    unpacked = (part for node in render_calls for part in _find_unpackings(trees, node.targets[0]))
    return RasterizerUsage(
        root,
        {name for name in imported if _RASTERIZER_PATTERN.search(name) and not name.endswith("._C")},
        {(node.module or "", alias.name) for node in extension_imports for alias in node.names},
        {tuple(sorted(k.arg for k in call.keywords)) for call in settings if all(k.arg for k in call.keywords)},
        {keyword.arg for node in render_calls for keyword in node.value.keywords if keyword.arg},
        {len(target.elts) for target in unpacked},
        max([3, *(_infer_channel_count(trees[:1], name) for name in _find_image_variables(trees[0]))]),
        set(_find_screen_columns(trees)),
    )


def _find_unpackings(trees: Sequence[ast.AST], target: Any) -> List[ast.Tuple]:
    """Return the tuples that the value assigned to `target` is unpacked into, directly or in a later statement."""
    name = getattr(target, "id", None)
    later_targets = (n.targets[0] for n in _find_nodes(trees, ast.Assign) if getattr(n.value, "id", "") == name)
    return [part for part in (target, *later_targets) if isinstance(part, ast.Tuple)]


def _find_screen_columns(trees: Sequence[ast.AST]) -> Iterator[int]:
    """Yield the column count of each `zeros` tensor that receives the screen gradient."""
    screens = [node for node in _find_nodes(trees, ast.Assign) if "screen" in getattr(node.targets[0], "id", "")]
    for call in (call for call in _find_nodes(screens, ast.Call) if _get_callee_name(call) == "zeros" and call.args):
        with contextlib.suppress(ValueError):
            yield ast.literal_eval(getattr(call.args[0], "elts", call.args)[-1])


def _find_image_variables(tree: ast.AST) -> Iterator[str]:
    """Yield the names of the variables that are assigned `...["render"]`."""
    for node in _find_nodes([tree], ast.Assign):
        targets, values = (getattr(part, "elts", [part]) for part in (node.targets[0], node.value))
        for target, value in zip(targets, values):
            is_render = isinstance(value, ast.Subscript) and _get_first_index(value) == "render"
            if is_render and isinstance(target, ast.Name):
                yield target.id


def _get_first_index(subscript: Any) -> Any:
    """Return the first-dimension index: a constant, the last index of a slice, or None if it is not a literal."""
    index = subscript.slice
    while type(index).__name__ in ("Index", "ExtSlice", "Tuple"):  # Index and ExtSlice exist up to Python 3.8
        index = (getattr(index, "dims", None) or getattr(index, "elts", None) or [getattr(index, "value", None)])[0]
    try:
        return ast.literal_eval(index.upper) - 1 if isinstance(index, ast.Slice) else ast.literal_eval(index)  # type: ignore[arg-type]
    except (ValueError, TypeError):
        return None


def _infer_channel_count(trees: Sequence[ast.AST], name: str) -> int:
    indices = (_get_first_index(n) for n in _find_nodes(trees, ast.Subscript) if getattr(n.value, "id", None) == name)
    return max([0, *(index + 1 for index in indices if isinstance(index, int))])


@functools.lru_cache(maxsize=None)
def find_output_targets(file: str, line: int) -> List[OutputTarget]:
    """Return the targets of the assignment statement at `line` of `file`."""
    trees = [_parse_file(Path(file))] if Path(file).is_file() else []
    assignments = (n for n in _find_nodes(trees, ast.Assign) if line in {getattr(c, "lineno", 0) for c in ast.walk(n)})
    targets = next((getattr(node.targets[0], "elts", node.targets[:1]) for node in assignments), ())
    names = (getattr(target, "id", "_") for target in targets)
    return [OutputTarget(name, _infer_channel_count(trees, name)) for name in names]
