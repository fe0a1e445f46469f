"""Queries on the syntax tree of one Python file."""

import functools
from typing import Any, Iterable, Iterator, List, Sequence, Set, Tuple, TypeVar, Union

import libcst as cst
import libcst.matchers as m
from libcst.metadata import MetadataWrapper, ParentNodeProvider, PositionProvider

from ..common.errors import AddonsError

_STATEMENT_TYPES = cst.SimpleStatementLine, cst.BaseCompoundStatement

Candidate = TypeVar("Candidate")
Loop = Union[cst.For, cst.While]


class AnchorError(AddonsError):
    """An insertion point or variable is missing from the script, or is ambiguous."""


class Source:
    def __init__(self, contents: bytes, name: str) -> None:
        self.name = name
        self.lines = contents.splitlines(keepends=True)
        try:
            self.module = cst.parse_module(contents)
        except (cst.ParserSyntaxError, SyntaxError, UnicodeDecodeError) as error:
            raise AddonsError(f"{name} is not valid Python ({' '.join(str(error).split())})") from error
        self._metadata = MetadataWrapper(self.module, unsafe_skip_copy=True)  # resolves each provider on first use

    def get_ancestors(self, node: cst.CSTNode) -> List[cst.CSTNode]:
        """Innermost first, starting with the node itself."""
        chain, parents = [node], self._metadata.resolve(ParentNodeProvider)
        while chain[-1] in parents:
            chain.append(parents[chain[-1]])
        return chain

    def get_parent_statements(self, node: cst.CSTNode, within: cst.CSTNode) -> List[Any]:
        """The statements inside `within` that enclose `node`, outermost first."""
        chain = self.get_ancestors(node)
        return [parent for parent in reversed(chain[: chain.index(within)]) if isinstance(parent, _STATEMENT_TYPES)]

    def get_span(self, node: cst.CSTNode) -> Tuple[int, int]:
        """The half-open range of zero-based line indices, including decorators."""
        positions, decorators = self._metadata.resolve(PositionProvider), getattr(node, "decorators", ())
        return positions[decorators[0] if decorators else node].start.line - 1, positions[node].end.line

    def get_code(self, node: cst.CSTNode) -> str:
        """The source of `node` on one line, without comments."""
        return self.module.code_for_node(node.visit(_LineJoiner()))  # type: ignore[arg-type]

    def get_arguments(self, call: cst.Call) -> List[str]:
        return [self.get_code(argument.value) for argument in call.args]

    def require_unique(self, description: str, candidates: Iterable[Candidate]) -> Candidate:
        distinct = list(dict.fromkeys(candidates))
        if len(distinct) == 1:
            return distinct[0]
        if not distinct:
            raise AnchorError(f"found no {description} in {self.name}")
        labels = (f"line {self.get_span(c)[0] + 1}" if isinstance(c, cst.CSTNode) else str(c) for c in distinct)
        raise AnchorError(f"found more than one {description} in {self.name} ({', '.join(labels)})")


class _LineJoiner(cst.CSTTransformer):
    def leave_ParenthesizedWhitespace(self, original_node: Any, updated_node: Any) -> Any:
        return cst.SimpleWhitespace(" ")


@functools.lru_cache(maxsize=1 << 16)
def _list_descendants(node: cst.CSTNode) -> Tuple[cst.CSTNode, ...]:
    return (node, *(descendant for child in node.children for descendant in _list_descendants(child)))


def find_nodes(node: cst.CSTNode, matcher: Any) -> Sequence[Any]:
    """Equivalent to `libcst.matchers.findall`, but many times faster because the traversal is cached."""
    type_names = {type(option).__name__ for option in getattr(matcher, "options", [matcher])}
    return [part for part in _list_descendants(node) if type(part).__name__ in type_names and m.matches(part, matcher)]


def match_attribute(*names: str, owner: Any = None) -> Any:
    return m.Attribute(value=owner or m.DoNotCare(), attr=m.OneOf(*map(m.Name, names)))


def match_call(*names: str, owner: Any = None) -> Any:
    return m.Call(func=match_attribute(*names, owner=owner))


def get_variables(node: cst.CSTNode, excluded_nodes: Sequence[cst.CSTNode] = ()) -> Set[str]:
    """The variables referenced in `node`. Attribute names and keywords are not variables."""
    excluded_ids = {id(part.attr) for part in find_nodes(node, m.Attribute())}
    excluded_ids |= {id(part.keyword) for part in find_nodes(node, m.Arg())} | set(map(id, excluded_nodes))
    return {name.value for name in find_nodes(node, m.Name()) if id(name) not in excluded_ids}


def find_assignments(node: cst.CSTNode) -> Iterator[Tuple[str, Any]]:
    """Yield (name, value) for each variable assigned in `node`. `a, b = x, y` yields two pairs."""
    for assignment in find_nodes(node, m.Assign() | m.AnnAssign(value=m.MatchIfTrue(lambda value: value is not None))):
        for target in (part.target for part in getattr(assignment, "targets", [assignment])):
            pairs = [(target, assignment.value)]
            if isinstance(target, (cst.Tuple, cst.List)) and isinstance(assignment.value, (cst.Tuple, cst.List)):
                pairs = [(left.value, right.value) for left, right in zip(target.elements, assignment.value.elements)]
            yield from ((left.value, right) for left, right in pairs if isinstance(left, cst.Name))
