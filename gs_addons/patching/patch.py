"""Inserts the gs_addons lines into a training script and removes them, preserving every original byte."""

import difflib
import re
from pathlib import Path
from typing import List, NamedTuple, Sequence

import libcst as cst
import libcst.matchers as m

from ..common.errors import require
from ..patches.profile import TrainerProfile
from .anchors import Anchors, find_anchors, find_strategy_anchors
from .flow import get_dependencies
from .syntax import Source, find_nodes

MARKER = "# gs_addons"
_MANUAL_LINES = {
    "loop": """\
  first                       import gs_addons.extensions; gs_addons.extensions.supply_extensions(__file__)
  at the top                  import gs_addons.patched
  before parser.parse_args()  gs_addons.patched.add_arguments(parser)
  before the training loop    addons = gs_addons.patched.is_wanted() and gs_addons.patched.attach(gaussians, opt,
                                  scene.getTrainCameras, lambda view: render(view, gaussians, pipe, background))
  after loss.backward()       addons and addons.after_backward(iteration, view, image, target)
  after the optimizer's step  addons and addons.after_step(iteration)""",
    "strategy": """\
  at the top                  import gs_addons.patched
  before tyro parses          gs_addons.patched.take_arguments()
  before the training loop    self.cfg.strategy = gs_addons.patched.strategy_of(self)""",
}
_IMPORT = "import gs_addons.patched"
_SUPPLY_CALL = "import gs_addons.extensions; gs_addons.extensions.supply_extensions(__file__)"
_EXTENSION_PATTERN = re.compile(r"diff_\w*rast\w*|simple_knn|fused_ssim")

_MARKED = m.TrailingWhitespace(comment=m.Comment(MARKER))
_INSERTED_STATEMENT = m.SimpleStatementLine(trailing_whitespace=_MARKED) | m.If(body=m.IndentedBlock(header=_MARKED))


class _Insertion(NamedTuple):
    line_index: int  # insert before this line
    indent_like: cst.CSTNode  # the statement whose indentation to copy
    code: str


def format_manual_instructions(profile: TrainerProfile) -> str:
    return f"Add these lines manually, with your variable names:\n{_MANUAL_LINES[profile.integration_type]}"


def is_patched(source: Source, module: str = "patched") -> bool:
    """Also true for a manually patched script."""
    has_package_name = any(b"gs_addons" in line for line in source.lines)  # much faster than a tree traversal
    return has_package_name and bool(find_nodes(source.module, m.Attribute(m.Name("gs_addons"), m.Name(module))))


def apply_patch(source: Source, profile: TrainerProfile) -> bytes:
    if is_patched(source):
        return b"".join(source.lines)
    require(profile.integration_type in _MANUAL_LINES, f"{profile.name} needs no patch; run ns-train splatfacto-addons")
    is_loop = profile.integration_type == "loop"
    return _insert_lines(source, _plan_loop_patch(source, profile) if is_loop else _plan_strategy_patch(source))


def insert_supply_call(source: Source, directory: Path) -> bytes:
    """Insert the line that supplies missing extensions, before the first import from `directory` or of an extension."""
    for statement in () if is_patched(source, "extensions") else source.module.body:
        for node in find_nodes(statement, m.Import() | m.ImportFrom()):
            modules = [node.module] if isinstance(node, cst.ImportFrom) else [alias.name for alias in node.names]
            for package in (source.get_code(module).partition(".")[0] for module in modules if module):
                is_local = (directory / package).is_dir() or (directory / f"{package}.py").is_file()
                if package != "gs_addons" and (is_local or _EXTENSION_PATTERN.fullmatch(package)):
                    return _insert_lines(source, [_insert_before(source, statement, _SUPPLY_CALL)])
    return b"".join(source.lines)


def _insert_lines(source: Source, insertions: List[_Insertion]) -> bytes:
    lines, encoding = list(source.lines), source.module.encoding.replace("-sig", "")
    plan = sorted(insertions, key=lambda line: line.line_index)
    for index, indent_like, code in reversed(plan):
        anchor = source.lines[source.get_span(indent_like)[0]]
        text = anchor[: len(anchor) - len(anchor.lstrip())] + f"{code}  {MARKER}".encode(encoding)
        ending = _get_line_ending(source.lines[index - 1]) if index else source.module.default_newline.encode()
        lines.insert(index, text + ending if ending else source.module.default_newline.encode() + text)
    result = b"".join(lines)
    require(
        _remove_lines(Source(result, f"{source.name} with the patch")) == _remove_lines(source),
        f"the patch of {source.name} does not revert to the original bytes, so it was not applied",
    )
    return result


def _remove_lines(source: Source) -> bytes:
    lines = list(source.lines)
    if not any(MARKER.encode() in line for line in lines):  # much faster than a tree traversal
        return b"".join(lines)
    for statement in sorted(find_nodes(source.module, _INSERTED_STATEMENT), key=source.get_span, reverse=True):
        start, end = source.get_span(statement)
        if isinstance(statement, cst.If):
            end = source.get_span(statement.body.header.comment)[1]  # type: ignore[attr-defined]
        if start and not _get_line_ending(lines[end - 1]):
            lines[start - 1] = lines[start - 1].rstrip(b"\r\n")
        del lines[start:end]
    return b"".join(lines)


def revert_patch(source: Source) -> bytes:
    result = _remove_lines(source)
    require(
        not is_patched(Source(result, f"{source.name} without the patch")),
        f"{source.name} has gs_addons lines that do not end in '{MARKER}'; remove them manually",
    )
    return result


def format_unified_diff(before: bytes, after: bytes, name: str) -> bytes:
    old, new = (re.findall(rb"[^\n]*\n|[^\n]+", contents) for contents in (before, after))
    lines = difflib.diff_bytes(difflib.unified_diff, old, new, f"a/{name}".encode(), f"b/{name}".encode())
    return b"".join(line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in lines)


def _get_line_ending(line: bytes) -> bytes:
    return line[len(line.rstrip(b"\r\n")) :]


def _insert_before(source: Source, statement: cst.CSTNode, code: str) -> _Insertion:
    return _Insertion(source.get_span(statement)[0], statement, code)


def _insert_after(source: Source, statement: cst.CSTNode, code: str) -> _Insertion:
    return _Insertion(source.get_span(statement)[1], statement, code)


def _plan_strategy_patch(source: Source) -> List[_Insertion]:
    anchors = find_strategy_anchors(source)
    assignment = f"{anchors.trainer}.cfg.strategy = gs_addons.patched.strategy_of({anchors.trainer})"
    return [
        _plan_import(source, anchors.loop, anchors.parse),
        _insert_before(source, anchors.loop, assignment),
        _insert_before(source, anchors.parse, "gs_addons.patched.take_arguments()"),
    ]


def _plan_loop_patch(source: Source, profile: TrainerProfile) -> List[_Insertion]:
    anchors = find_anchors(source, profile.takes_first_render)
    addons = "addons"
    while find_nodes(source.module, m.Name(addons)):
        addons += "_"
    noise = anchors.noise if profile.has_inline_noise else None
    render_args = [a for a in anchors.render.args if not (a.keyword and a.keyword.value in profile.per_view_keywords)]
    per_view = sorted(anchors.per_view & {name for arg in render_args for name in get_dependencies(arg.value)})
    render = f"lambda {anchors.view}: {_format_render_call(source, anchors, render_args)}"
    arguments = [anchors.model, anchors.opt, f"{anchors.scene}.getTrainCameras", render]
    arguments += [f"writer={anchors.writer}"] * bool(anchors.writer) + ["delegate_noise=True"] * bool(noise)
    arguments += [f'per_view="{", ".join(per_view)}"'] * bool(per_view)
    attach_call = f"gs_addons.patched.attach({', '.join(arguments)})"
    backward_args = ", ".join([anchors.iteration, anchors.view, anchors.image, anchors.target])
    plan = [
        _plan_import(source, anchors.loop, anchors.parse),
        _insert_after(source, anchors.backward, f"{addons} and {addons}.after_backward({backward_args})"),
        _insert_after(source, anchors.step, f"{addons} and {addons}.after_step({anchors.iteration})"),
        _insert_before(source, anchors.loop, f"{addons} = gs_addons.patched.is_wanted() and {attach_call}"),
        _insert_before(source, anchors.parse, f"gs_addons.patched.add_arguments({anchors.parser})"),
    ]
    selection = f"{anchors.iteration} = gs_addons.patched.select_iteration({anchors.iteration})"
    plan += [_insert_after(source, statement, selection) for statement in anchors.increments]
    if noise:
        # A second `if` header makes the noise conditional without reindenting it.
        condition = f"if ({source.get_code(noise.block.test)}) and not ({addons} and {addons}.adds_noise):"
        plan.append(_Insertion(source.get_span(noise.first)[0], noise.block, condition))
    return plan


def _format_render_call(source: Source, anchors: Anchors, args: Sequence[cst.Arg]) -> str:
    arguments = [f"{a.star}{a.keyword.value + '=' if a.keyword else ''}{source.get_code(a.value)}" for a in args]
    return f"{source.get_code(anchors.render.func)}({', '.join(arguments)}){anchors.image_subscript}"


def _plan_import(source: Source, *uses: cst.CSTNode) -> _Insertion:
    """Insert after the script's imports, which may set environment variables before torch loads."""
    first_use = min((source.get_parent_statements(node, source.module)[0] for node in uses), key=source.get_span)
    preceding = source.module.body[: source.module.body.index(first_use)]
    imports = [line for line in preceding if m.matches(line, m.SimpleStatementLine(body=[m.Import() | m.ImportFrom()]))]
    return _insert_after(source, imports[-1], _IMPORT) if imports else _insert_before(source, first_use, _IMPORT)
