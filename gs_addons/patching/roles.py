"""Finds a loop's render call, view, rendered image and ground-truth image from the operands of its loss."""

import re
from typing import Any, Iterator, List, Set, Tuple

import libcst as cst
import libcst.matchers as m

from .flow import Flow, collect_flows, find_derived_names, get_dependencies
from .syntax import Loop, Source, find_nodes, get_variables, match_attribute

_AUXILIARY_RENDER_PATTERN = re.compile("depth|normal|mask|alpha")
_PURE_METHODS = "cuda", "to", "float", "unsqueeze", "contiguous", "clamp"


def find_render_roles(
    source: Source, loop: Loop, backward: cst.CSTNode, model: str, takes_first_render: bool
) -> Tuple[cst.Call, str, str, str, str]:
    """Returns the training render call, and the code of its view, image, target and image subscript."""
    backward_line = source.get_span(backward)[0]
    flows = collect_flows(source, loop, backward_line)
    pairs = [pair for pair in _iterate_compared_pairs(loop) if source.get_span(pair[0])[0] <= backward_line]
    first_assignment_index = {name: index for index, (names, _) in reversed(list(enumerate(flows))) for name in names}

    def rank_comparison(pair: Tuple[Any, Any]) -> int:
        """Unconditional comparisons sort first, then those of the least processed image, which most likely exists."""
        indices = (first_assignment_index.get(name, 0) for side in pair for name in get_dependencies(side))
        return 1 + sum(indices) if _is_conditional(source, pair[0], loop) else 0

    pairs = sorted((pair for pair in pairs if all(map(_is_pure, pair))), key=rank_comparison)
    calls = [(names, call) for names, value in flows for call in find_nodes(value, m.Call())]
    calls = [(names, call) for names, call in calls if model in source.get_arguments(call)]
    view_names = {part.value.value for part in find_nodes(loop, match_attribute("original_image", owner=m.Name()))}
    all_arguments = {name for _, call in calls for name in source.get_arguments(call)}
    roles = []
    for names, call in calls:
        view = next((name for name in source.get_arguments(call) if name in view_names), source.get_arguments(call)[0])
        if view == model or not view.isidentifier() or (view not in view_names and view_names & all_arguments):
            continue
        call_line = source.get_span(call)[0]
        later_flows = [flow for flow in flows if source.get_span(flow[1])[0] >= call_line]
        rendered_names = find_derived_names(names, later_flows)
        gt_matcher = match_attribute("original_image", owner=m.Name(view))
        gt_names = {name for assigned, value in flows if _reads_pixels(value, gt_matcher) for name in assigned}
        target_names = find_derived_names(gt_names if view in view_names else {view}, flows) - rendered_names - {view}
        for image, target in pairs:
            image_names = sorted(get_dependencies(image) & rendered_names)
            is_target = _reads_pixels(target, gt_matcher) or get_dependencies(target) & target_names
            if image_names and is_target and source.get_span(image)[0] >= call_line:
                subscript = _find_image_subscript(source, call, names, image_names[0], later_flows)
                roles.append((call, view, _strip_masks(source, image), _strip_masks(source, target), subscript))
                break
    # Skip conditional calls, and calls that only compute arguments for the last one.
    unconditional_roles = [role for role in roles if not _is_conditional(source, role[0], loop)]
    roles = roles[:1] if takes_first_render else unconditional_roles or roles
    roles = [role for role in roles if not _AUXILIARY_RENDER_PATTERN.search(source.get_code(role[0].func))] or roles
    last_inputs = {name for role in roles[-1:] for name in get_dependencies(role[0])}
    roles = [role for role in roles if role is roles[-1] or not any(c is role[0] and n & last_inputs for n, c in calls)]
    source.require_unique("render(view, model, ...) that is compared with view.original_image", (r[0] for r in roles))
    return roles[0]


def _is_conditional(source: Source, node: cst.CSTNode, loop: Loop) -> bool:
    return any(isinstance(statement, (cst.If, cst.For)) for statement in source.get_parent_statements(node, loop))


def _iterate_compared_pairs(loop: Loop) -> Iterator[Tuple[Any, Any]]:
    """Yield the first two arguments of each call and the operands of each subtraction, in both orders."""
    matcher = m.Call(args=[m.Arg(), m.Arg(), m.ZeroOrMore()]) | m.BinaryOperation(operator=m.Subtract())
    for node in find_nodes(loop, matcher):
        left, right = (arg.value for arg in node.args[:2]) if isinstance(node, cst.Call) else (node.left, node.right)
        yield from ((left, right), (right, left))


def _reads_pixels(value: cst.CSTNode, gt_matcher: Any) -> bool:
    metadata_reads = find_nodes(value, match_attribute("shape", "size", "device", owner=gt_matcher))
    return len(find_nodes(value, gt_matcher)) > len(metadata_reads)


def _is_pure(expression: cst.CSTNode) -> bool:
    """True for a variable with subscripts, attributes and side-effect-free methods, or a product of two variables."""
    while isinstance(expression, (cst.Subscript, cst.Attribute, cst.Call)):
        if isinstance(expression, cst.Call) and not m.matches(expression.func, match_attribute(*_PURE_METHODS)):
            return False
        expression = expression.func if isinstance(expression, cst.Call) else expression.value
    return m.matches(expression, m.Name() | m.BinaryOperation(m.Name(), m.Multiply(), m.Name()))


def _strip_masks(source: Source, expression: Any) -> str:
    """Drop subscripts such as `image[mask]`, whose result is no longer an image."""
    while isinstance(expression, cst.Subscript) and any(get_variables(part) for part in expression.slice):
        expression = expression.value
    return source.get_code(expression.with_changes(lpar=[], rpar=[]))


def _find_image_subscript(source: Source, call: cst.Call, results: Set[str], image: str, flows: List[Flow]) -> str:
    """The first string subscript of the render result that `image` derives from. Empty for ["render"]."""
    result_name = m.Name(m.MatchIfTrue(lambda name: name in results))
    for names, value in flows:
        subscripts = find_nodes(value, m.Subscript())
        slices = [s.slice[0].slice for s in subscripts if s.value is call or m.matches(s.value, result_name)]
        keys = [part.value for part in slices if isinstance(part, cst.Index)]
        if keys and isinstance(keys[0], cst.SimpleString) and image in find_derived_names(names, flows):
            return "" if keys[0].evaluated_value == "render" else f"[{source.get_code(keys[0])}]"
    return ""
