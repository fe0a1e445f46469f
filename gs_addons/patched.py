"""The functions that patched training scripts call. Their names and signatures are a stored format."""

import contextlib
import itertools
import json
import os
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any, Callable, Dict, Iterator, List, Optional, Tuple, Union

from .common.errors import AddonsError, require
from .common.log import logger
from .core.count_policy import validate_count_limits
from .core.hook import Hook
from .core.renderer import UnrenderableViews
from .core.schedule import DEFAULT_ITERATION_COUNT
from .engine.checkpoint import register_numpy_safe_globals
from .engine.checkpoint_flags import read_checkpoint_info
from .gsplat import example
from .hooks.presets import CHOICES, create_hooks, preset, select_stored_settings, validate_setting_effects
from .hosts import attachment
from .hosts.loop_shortening import ShortenedLoop
from .hosts.resuming import read_stored_hooks
from .hosts.runner import Runner
from .hosts.wrapping import wrap_method

FLAGS = {
    "addons": {"metavar": "PRESET", "help": f"{CHOICES} (default: none)"},
    "addons_set": {"metavar": "HOOK.SETTING=VALUE", "action": "append", "help": "such as blur.threshold=1.5"},
    "max_gaussians": {"metavar": "N", "help": "a hard limit on the number of Gaussians, such as 2M"},
    "final_gaussians": {"metavar": "N", "help": "the exact final number of Gaussians, such as 500k"},
}

LOOP_ERROR = "cannot skip iterations of this training loop"
_ARGUMENTS_VARIABLE = "GS_ADDONS_ARGUMENTS"  # passes the flags to gsplat's worker processes

# The script's parsed arguments. `attach` reads them again, because a config file may change them after parsing.
_arguments = Namespace()
_script_defined_flags: List[str] = []
_stored_flags: Dict[str, Any] = {}  # from the checkpoint, except those that the command line overrides
_default_count: Optional[int] = None  # the script's iteration count, unless the command line sets one
_loop: Optional[ShortenedLoop] = None


def _build_addon_parser(program: Optional[str] = None, usage: Optional[str] = None) -> ArgumentParser:
    parser = ArgumentParser(program, usage, add_help=False, allow_abbrev=False)
    group = parser.add_argument_group("gs_addons")
    for name, options in FLAGS.items():
        if name not in _script_defined_flags:
            group.add_argument(*dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"]), **options)  # type: ignore[arg-type]
    return parser


def add_arguments(parser: ArgumentParser) -> None:
    """Add the gs_addons flags. They are parsed separately, so abbreviations of the script's flags stay unambiguous."""
    _script_defined_flags[:] = [name for name in FLAGS if f"--{name}" in parser._option_string_actions]
    addon_parser = _build_addon_parser(parser.prog, parser.format_usage()[7:].replace("%", "%%"))

    def parse_flags(parse_known: Callable[..., Any], args: Any = None, namespace: Any = None, **options: Any) -> Any:
        global _arguments, _default_count, _loop, _stored_flags
        addon_flags, script_args = addon_parser.parse_known_args(args)
        # argparse overrides a value in the namespace only with an explicit flag, never with a default.
        explicit_count = parse_known(script_args, Namespace(iterations=None), **options)[0].iterations
        _default_count = None if explicit_count else parser.get_default("iterations") or DEFAULT_ITERATION_COUNT
        _arguments, unknown = parse_known(script_args, namespace, **options)
        explicit, _loop = {name: value for name, value in vars(addon_flags).items() if value is not None}, None
        vars(_arguments).update(explicit)
        with _exit_on_error():
            _stored_flags = _read_stored_flags(explicit)
            validate_setting_effects(explicit.get("addons_set", ()), explicit_count, explicit.get("final_gaussians"))
        _resolve_flags()  # validates the flags before the scene loads
        return _arguments, unknown

    wrap_method(parser, "parse_known_args", parse_flags)
    parser._action_groups.append(addon_parser._action_groups[-1])  # only for --help
    register_numpy_safe_globals()


def _read_stored_flags(explicit: Dict[str, Any]) -> Dict[str, Any]:
    """A resumed run uses the flags stored in its checkpoint, except those in `explicit`."""
    paths = (value for name, value in vars(_arguments).items() if "checkpoint" in name and isinstance(value, str))
    stored = next((read_checkpoint_info(Path(name)).flags for name in paths if os.path.isfile(name)), None)
    if stored is None or explicit.get("addons", "").strip().lower() == "none":
        return {}
    if "addons" in explicit:
        if explicit["addons"] != stored.pop("addons", None):
            stored.pop("addons_set", None)
    elif not stored:
        logger.warning("this checkpoint does not store --addons and --max_gaussians; pass them again to resume")
    names = stored.get("addons", "")
    require(":" not in names, f"checkpoints never import code; repeat --addons {names} or pass --addons none")
    restored = {name: value for name, value in stored.items() if name in FLAGS and name not in explicit}
    if "addons_set" in restored:  # the preset may have had other hooks in an earlier release
        names = {**restored, **explicit}.get("addons", "none")
        restored["addons_set"] = select_stored_settings(names, restored["addons_set"])
    if restored:
        logger.info("resuming with the checkpoint's %s", ", ".join(f"--{k} {v}" for k, v in restored.items()))
    return restored


def is_wanted() -> bool:
    """Whether the flags request a hook or a count limit. If not, the patch evaluates none of the script's variables."""
    return any(_resolve_flags())


class _NullRunner:
    """Returned to older patched scripts, which call `attach` without checking `is_wanted`."""

    adds_noise = False

    def after_backward(self, *_: Any) -> None:
        pass

    after_step = finish = after_backward


def attach(
    model: Any,
    opt: Any,
    views: Any,
    render: Callable[[Any], Any],
    writer: Any = None,
    delegate_noise: bool = False,
    distributed: Optional[str] = None,
    per_view: str = "",
) -> Union[Runner, _NullRunner]:
    """Attach the hooks that the flags select. `views` is a sequence of views, or a function that returns one.

    `per_view` names the loop variables that `render` reads and that depend on the current view. If it is set,
    `render` is valid only for that view.
    """
    global _loop
    if not is_wanted():
        return _NullRunner()
    hooks, budget, final_count = _resolve_flags()
    script_frame = sys._getframe(1)
    # 3DGS generates a missing `model_path` after parsing, so the loop's objects have it and the arguments do not.
    variables = [*script_frame.f_locals.values(), _arguments]
    paths = [getattr(variable, "__dict__", {}).get("model_path") for variable in variables]
    with _exit_on_error():
        if "addons" in _stored_flags and hasattr(model, "optimizer"):  # a preset may have changed since
            specs = read_stored_hooks(model.optimizer)
            hooks = create_hooks(specs, getattr(_arguments, "addons_set", None) or ()) if specs else hooks
        runner = attachment.attach(
            model,
            hooks,
            opt=opt,
            views=UnrenderableViews(per_view, views) if per_view else views,
            render=render,
            max_gaussians=budget,
            final_gaussians=final_count,
            writer=writer,
            delegate_noise=delegate_noise,
            distributed=distributed,
            output_directory=next((path for path in paths if path and isinstance(path, (str, Path))), None),
        )
    flags = {name: value for name, value in _get_flag_values().items() if value is not None}
    runner.register_script(flags, lambda: script_frame.f_locals)
    runner.fuse_ssim(script_frame.f_globals)
    runner.exit_if_degraded()
    last = runner.run.schedule.iterations
    if last == _default_count and runner.step_count < last:
        values = [*script_frame.f_code.co_consts, *variables, *vars(_arguments).values()]
        _loop = ShortenedLoop(runner, script_frame.f_globals, [*values, *getattr(opt, "__dict__", {}).values()])
        _loop.replace_variables(script_frame)
    call_indices = itertools.count()

    def end_iteration(after_step: Callable[[int], None], iteration: int) -> None:
        if next(call_indices) == 1 and _loop is not None and not _loop.has_started:
            hint = f"patch it again, or pass --iterations {runner.step_count} if it has no later phase"
            sys.exit(f"gs_addons: error: {LOOP_ERROR}, which does not iterate over a range; {hint}")
        _call_or_exit(after_step, iteration)

    wrap_method(runner, "after_backward", _call_or_exit)
    wrap_method(runner, "after_step", end_iteration)
    return runner


def select_iteration(iteration: int) -> int:
    """Call after incrementing the counter of a `while` loop. A shortened run skips to a later number."""
    return iteration if _loop is None else _loop.select_iteration(iteration)


def take_arguments() -> None:
    """Remove the gs_addons flags from `sys.argv` before gsplat's example trainer parses it."""
    addon_parser = _build_addon_parser()
    if {"-h", "--help"} & set(sys.argv):
        addon_parser.print_help()
    explicit_flags, sys.argv[1:] = addon_parser.parse_known_args()
    os.environ[_ARGUMENTS_VARIABLE] = json.dumps(vars(explicit_flags))
    sys.argv += example.build_step_arguments(_inherit_arguments()[0], sys.argv[1:])


def strategy_of(trainer: Any) -> Any:
    """Return the strategy of gsplat's example `Runner`, extended with the hooks that the flags select."""
    hooks, budget, final_count = _inherit_arguments()
    if not is_wanted():
        return trainer.cfg.strategy
    with _exit_on_error():
        strategy = example.build_strategy(trainer, hooks, budget, final_count)
    if trainer.world_size == 1:  # a worker's nonzero status would terminate the others before they save
        strategy.addons.exit_if_degraded()
    return strategy


def _inherit_arguments() -> Tuple[List[Hook], Optional[int], Optional[int]]:
    global _arguments
    _arguments = Namespace(**json.loads(os.environ.get(_ARGUMENTS_VARIABLE, "{}")))
    return _resolve_flags()


@contextlib.contextmanager
def _exit_on_error() -> Iterator[None]:
    try:
        yield
    except AddonsError as error:
        sys.exit(f"gs_addons: error: {error}")


def _call_or_exit(call: Callable[..., None], *arguments: Any) -> None:
    with _exit_on_error():
        call(*arguments)


def _get_flag_values() -> Dict[str, Any]:
    given = {name: value for name, value in vars(_arguments).items() if name not in _script_defined_flags}
    return {name: given.get(name, _stored_flags.get(name)) for name in FLAGS}


def _resolve_flags() -> Tuple[List[Hook], Optional[int], Optional[int]]:
    names, settings, *limits = _get_flag_values().values()
    with _exit_on_error():
        budget, final_count = validate_count_limits(limits[0], limits[1], "--{}_gaussians")
        hooks = preset("none" if names is None else names, [settings] if isinstance(settings, str) else settings or ())
    return hooks, budget, final_count
