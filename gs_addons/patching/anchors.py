"""Finds the training loop and the patch's insertion points by structure, independent of variable names."""

from typing import Any, List, NamedTuple, Optional, Set, Tuple

import libcst as cst
import libcst.matchers as m

from .flow import collect_flows, find_derived_names
from .roles import find_render_roles
from .syntax import AnchorError, Loop, Source, find_assignments, find_nodes, get_variables, match_attribute, match_call

_OPTIMIZER = match_attribute("optimizer")
_STEP_IN_MODEL = m.Call(m.Attribute(attr=m.Name(m.MatchRegex(r"optimi[sz]\w*_step|step_optimi[sz]\w*"))))
_STEP = (
    _STEP_IN_MODEL
    | match_call("step", owner=_OPTIMIZER)
    | m.Call(func=match_attribute("step"), args=[m.Arg(_OPTIMIZER), m.ZeroOrMore()])
)
_DENSIFY_CALL = m.Call(m.Attribute(attr=m.Name(m.MatchRegex(r"\w*(densify|prune)\w*|add_new_gs"))))
_MODEL_UPDATE = match_call("zero_grad", owner=_OPTIMIZER) | _DENSIFY_CALL
_NOISE = match_call("add_", owner=match_attribute("_xyz"))
BACKWARD_CALL = match_call("backward")


class InlineNoise(NamedTuple):
    """3DGS-MCMC's position noise: the statements from `first` to the end of `block`."""

    block: cst.If
    first: cst.CSTNode


class Anchors(NamedTuple):
    parse: cst.CSTNode
    loop: Loop
    backward: cst.CSTNode
    step: cst.CSTNode
    noise: Optional[InlineNoise]
    render: cst.Call
    parser: str
    model: str
    opt: str
    scene: str
    writer: Optional[str]
    iteration: str
    increments: List[cst.CSTNode]  # the statements that increment the counter of a `while` loop
    view: str
    image: str
    target: str
    image_subscript: str  # selects the image from the render result; empty for ["render"] or a bare image
    per_view: Set[str]  # the loop variables derived from the current view


class StrategyAnchors(NamedTuple):
    """The anchors of a trainer structured like gsplat's example."""

    parse: cst.CSTNode
    loop: cst.For
    trainer: str


def find_strategy_anchors(source: Source) -> StrategyAnchors:
    strategy = match_attribute("strategy", owner=match_attribute("cfg"))
    calls = find_nodes(source.module, match_call("step_post_backward", owner=strategy))
    loops = (next((node for node in source.get_ancestors(call) if isinstance(node, cst.For)), None) for call in calls)
    loop = source.require_unique("loop that calls self.cfg.strategy.step_post_backward()", filter(None, loops))
    parses = [call for call in find_nodes(source.module, m.Call()) if source.get_code(call.func).startswith("tyro.")]
    parse = source.require_unique("call of tyro", (source.get_parent_statements(c, source.module)[-1] for c in parses))
    owners = (source.get_code(call.func.value.value.value) for call in calls)
    return StrategyAnchors(parse, loop, source.require_unique("owner of cfg.strategy", owners))


def find_anchors(source: Source, takes_first_render: bool = False) -> Anchors:

    source.require_unique("loss.backward() call", find_nodes(source.module, BACKWARD_CALL)[:1])
    loops = (_find_training_loop(source, step) for step in find_nodes(source.module, _STEP))
    loop = source.require_unique("loop that calls backward() and model.optimizer.step()", filter(None, loops))
    scope = _find_scope(source, loop)
    setup_calls = find_nodes(scope, match_call("training_setup"))
    optimizers = [part for step in find_nodes(loop, _STEP) for part in find_nodes(step, _OPTIMIZER)]
    stepped_models = [source.get_code(optimizer.value) for optimizer in optimizers]
    stepped_models += [source.get_code(step.func.value) for step in find_nodes(loop, _STEP_IN_MODEL)]
    configured_models = [source.get_code(call.func.value) for call in setup_calls]
    model = source.require_unique("model", [n for n in stepped_models if n in configured_models] or stepped_models)
    options = [call.args[0].value for call in setup_calls if call.args and source.get_code(call.func.value) == model]
    options = options or [part.value for part in find_nodes(loop, match_attribute("densify_until_iter"))]
    parse = _find_first_parse_call(source)
    backward = _find_backward_statement(source, loop)
    render, view, image, target, image_subscript = find_render_roles(source, loop, backward, model, takes_first_render)
    writer_call = m.Call(m.Name("prepare_output_and_logger") | m.Name("SummaryWriter"))
    writers = [name for name, value in find_assignments(scope) if m.matches(value, writer_call)]
    update_calls = [*find_nodes(loop, _STEP), *find_nodes(loop, _MODEL_UPDATE), *find_nodes(loop, _NOISE)]
    scenes = (source.get_code(call.func.value) for call in find_nodes(scope, match_call("getTrainCameras")))
    scene = source.require_unique("scene with getTrainCameras()", scenes)
    update_calls += [] if find_nodes(loop, _DENSIFY_CALL) else _find_helper_calls(source, scope, loop, model, scene)
    last_update = max((_find_loop_statement(source, call, loop) for call in update_calls), key=source.get_span)
    counter = source.require_unique("loop counter", _find_loop_counters(source, loop, backward, last_update))
    increments = find_nodes(loop, m.AugAssign(m.Name(counter), m.AddAssign())) if isinstance(loop, cst.While) else []
    return Anchors(
        parse=source.get_parent_statements(parse, source.module)[-1],
        loop=loop,
        backward=backward,
        step=last_update,
        noise=_find_inline_noise(source, loop),
        render=render,
        parser=source.get_code(parse.func.value),
        model=model,
        opt=source.require_unique("training_setup(opt) call", map(source.get_code, options)),
        scene=scene,
        writer=writers[0] if writers else None,
        iteration=counter,
        increments=[source.get_parent_statements(increment, loop)[-1] for increment in increments],
        view=view,
        image=image,
        target=target,
        image_subscript=image_subscript,
        per_view=find_derived_names({view}, collect_flows(source, loop, source.get_span(render)[0])) - {view},
    )


def _find_training_loop(source: Source, step: cst.CSTNode) -> Optional[Loop]:
    loops = (node for node in source.get_ancestors(step) if isinstance(node, (cst.For, cst.While)))
    return next((loop for loop in loops if find_nodes(loop, BACKWARD_CALL)), None)


def _find_first_parse_call(source: Source) -> Any:
    """The first parse call on the main parser. A script may parse some flags before it defines the rest."""
    calls = find_nodes(source.module, match_call("parse_args", "parse_known_args"))
    last = source.require_unique("parse_args() call", find_nodes(source.module, match_call("parse_args")) or calls)

    def get_parser_identity(call: Any) -> Tuple[str, cst.CSTNode]:
        return source.get_code(call.func.value), _find_scope(source, call)

    return next(call for call in calls if get_parser_identity(call) == get_parser_identity(last))


def _find_scope(source: Source, node: cst.CSTNode) -> cst.CSTNode:
    return next(parent for parent in source.get_ancestors(node) if isinstance(parent, (cst.FunctionDef, cst.Module)))


def _find_loop_counters(source: Source, loop: Loop, backward: cst.CSTNode, step: cst.CSTNode) -> List[str]:
    """The counter of a `while` loop must not change between the backward pass and the optimizer step."""
    if isinstance(loop, cst.For):
        return [loop.target.value] if isinstance(loop.target, cst.Name) else []
    update_lines = range(source.get_span(backward)[0], source.get_span(step)[1])
    increments = find_nodes(loop, m.AugAssign(m.Name(), m.AddAssign(), m.Integer("1")))
    names = [node.target.value for node in increments if source.get_span(node)[0] not in update_lines]
    return [name for name in names if name in get_variables(loop.test)]


def _find_helper_calls(source: Source, scope: cst.CSTNode, loop: Loop, model: str, scene: str) -> List[cst.Call]:
    """A loop without a densify or prune call may delegate to an object constructed from the model."""
    helpers = {n for n, v in find_assignments(scope) if isinstance(v, cst.Call) and model in source.get_arguments(v)}
    helpers -= {scene, *(name for name, _ in find_assignments(loop))}
    return [call for call in find_nodes(loop, m.Call(m.Attribute(m.Name()))) if call.func.value.value in helpers]


def _find_loop_statement(source: Source, node: cst.CSTNode, loop: Loop) -> cst.CSTNode:
    """The innermost statement enclosing `node` that runs in every iteration."""
    return next(parent for parent in source.get_parent_statements(node, loop) if not isinstance(parent, cst.With))


def _find_backward_statement(source: Source, loop: Loop) -> cst.CSTNode:
    statements = (_find_loop_statement(source, call, loop) for call in find_nodes(loop, BACKWARD_CALL))
    statement = source.require_unique("backward() call", statements)
    if find_nodes(statement, _STEP | _MODEL_UPDATE) or isinstance(statement, (cst.For, cst.While)):
        raise AnchorError(f"found no insertion point between backward() and the optimizer step in {source.name}")
    return statement


def _find_inline_noise(source: Source, loop: Loop) -> Optional[InlineNoise]:
    """The statements that only compute the noise. None if splitting their `if` block cannot skip them."""
    calls = find_nodes(loop, _NOISE)
    enclosing = source.get_parent_statements(calls[0], loop) if len(calls) == 1 else []
    if len(enclosing) < 2 or not isinstance(enclosing[-2], cst.If):
        return None
    block, last = enclosing[-2:]
    statements = list(block.body.body)
    is_elif = isinstance(source.get_ancestors(block)[1], cst.If)
    if block.orelse or is_elif or statements[-1] is not last or find_nodes(block.test, m.Call()):
        return None
    first, required_names = last, get_variables(last)
    defined_names: Set[str] = set()
    for previous in reversed(statements[1:-1]):
        if not _collect_defined_names(previous) & required_names:
            break
        required_names |= get_variables(previous)
        defined_names |= _collect_defined_names(previous)
        lines = range(source.get_span(previous)[0], source.get_span(last)[1])
        if all(source.get_span(n)[0] in lines for n in find_nodes(loop, m.Name()) if n.value in defined_names):
            first = previous
    return InlineNoise(block, first) if len(statements) > 1 else None


def _collect_defined_names(statement: cst.CSTNode) -> Set[str]:
    if isinstance(statement, cst.FunctionDef):
        return {statement.name.value}
    return {name for name, _ in find_assignments(statement)}
