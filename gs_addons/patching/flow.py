"""Data flow between the variables of a training loop."""

from typing import Any, Iterable, List, Set, Tuple

import libcst as cst
import libcst.matchers as m

from .syntax import Source, find_assignments, find_nodes, get_variables, match_attribute

Flow = Tuple[Set[str], Any]  # the variables that a statement assigns, and the assigned expression

_METADATA_ACCESS = match_attribute("shape", "size", "image_width", "image_height", "device", "dtype", owner=m.Name())


def collect_flows(source: Source, loop: cst.CSTNode, end_line: int) -> List[Flow]:
    """The assignments in `loop` before the line index `end_line`, in source order."""
    flows: List[Flow] = []
    for statement in find_nodes(loop, m.Assign() | m.AnnAssign() | m.AugAssign()):
        if source.get_span(statement)[0] >= end_line or statement.value is None:
            continue
        paired_flows = [({name}, value) for name, value in find_assignments(statement)]
        targets = [part.target for part in getattr(statement, "targets", [statement])]
        variables = [target for target in targets if isinstance(target, (cst.Name, cst.Tuple, cst.List))]
        flows += paired_flows or [({name for target in variables for name in get_variables(target)}, statement.value)]
    return flows


def get_dependencies(expression: cst.CSTNode) -> Set[str]:
    """The variables whose values `expression` reads. Reading only a shape, device or dtype does not count."""
    return get_variables(expression, excluded_nodes=[part.value for part in find_nodes(expression, _METADATA_ACCESS)])


def find_derived_names(names: Iterable[str], flows: List[Flow]) -> Set[str]:
    derived = set(names)
    for assigned, value in flows:
        if get_dependencies(value) & derived:
            derived |= assigned
    return derived
