"""The functions that patched training scripts call. Their names and signatures are a stored format."""

import contextlib
import functools
import json
import os
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any, Callable, Dict, Iterator, List, Optional, Tuple, Union

from .common.errors import AddonsError, require
from .common.exit_status import set_exit_status
from .common.files import count_images
from .common.log import logger
from .core.count_policy import validate_count_limits
from .core.hook import Hook
from .core.renderer import UnrenderableViews
from .engine.checkpoint import register_numpy_safe_globals
from .engine.checkpoint_flags import CheckpointInfo, read_checkpoint_info
from .engine.run_record import DEGRADED_EXIT_STATUS
from .gsplat import example
from .hooks.length import get_iteration_count, plan_settings, shortens_run
from .hooks.presets import CHOICES, preset, select_settings
from .hosts import attachment
from .hosts.runner import Runner
from .hosts.script_files import archive_later_models, find_output_directory, read_json_config
from .hosts.wrapping import wrap_method

FLAGS = {
    "addons": {"metavar": "PRESET", "help": f"{CHOICES} (default: none)"},
    "addons_set": {"metavar": "HOOK.SETTING=VALUE", "action": "append", "help": "such as blur.threshold=1.5"},
    "max_gaussians": {"metavar": "N", "help": "a hard limit on the number of Gaussians, such as 2M"},
    "final_gaussians": {"metavar": "N", "help": "the exact final number of Gaussians, such as 500k"},
}

_ARGUMENTS_VARIABLE = "GS_ADDONS_ARGUMENTS"  # passes the flags to gsplat's worker processes

# The script's parsed arguments. `attach` reads them again, because a config file may change them after parsing.
_arguments = Namespace()
_script_defined_flags: List[str] = []
_planned_count: Optional[int] = None  # the iteration count for which the script's settings were planned; 0 if none were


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
        global _arguments, _planned_count
        addon_flags, script_args = addon_parser.parse_known_args(args)
        parse_script = functools.partial(parse_known, script_args, **options)  # configargparse has extra options
        _arguments, unknown = parse_script(namespace)
        # 3DGS-MCMC applies its config file after parsing, where it overrides the command line.
        config = read_json_config(getattr(_arguments, "config", None))
        explicit = {k: v for k, v in {**vars(addon_flags), **config}.items() if k in FLAGS and v is not None}
        checkpoint = _read_start_checkpoint()
        with _exit_on_error():
            vars(_arguments).update(_merge_stored_flags(explicit, checkpoint.flags))
        hooks = _resolve_flags()[0]  # validates the flags before the scene loads
        default_count = parser.get_default("iterations")
        _planned_count = 0 if isinstance(default_count, int) else None
        if hooks and isinstance(default_count, int):
            # argparse overrides a value in the namespace only with an explicit flag, never with a default.
            count = _choose_iteration_count(hooks, default_count, {**vars(_arguments), **config}, checkpoint)
            _planned_count = count = config.get("iterations", parse_script(Namespace(iterations=count))[0].iterations)
            defaults = {name: parser.get_default(name) for name in vars(_arguments)}
            planned = {**plan_settings(hooks, defaults, default_count, count), "iterations": count}
            overridden = parse_script(Namespace(**planned))[0]
            vars(_arguments).update({name: getattr(overridden, name) for name in planned})
            if shortens_run(hooks):
                logger.info("training for %d iterations; pass --iterations to override", count)
        return _arguments, unknown

    wrap_method(parser, "parse_known_args", parse_flags)
    parser._action_groups.append(addon_parser._action_groups[-1])  # only for --help
    register_numpy_safe_globals()


def _choose_iteration_count(
    hooks: List[Hook], default_count: int, settings: Dict[str, Any], checkpoint: CheckpointInfo
) -> int:
    """A resumed run keeps at least the iteration count in its checkpoint, which another release may have chosen."""
    if not shortens_run(hooks):
        return default_count
    count = get_iteration_count(hooks, default_count, count_images(settings.get("source_path"), settings.get("images")))
    resumed_count, start_iteration = max(count, checkpoint.planned_count or 0), checkpoint.iteration or 0
    # A checkpoint at or beyond the end would train nothing and save no model.
    return resumed_count if start_iteration < resumed_count else start_iteration + count


def _read_start_checkpoint() -> CheckpointInfo:
    paths = (value for name, value in vars(_arguments).items() if "checkpoint" in name and isinstance(value, str))
    return next((read_checkpoint_info(Path(name)) for name in paths if os.path.isfile(name)), CheckpointInfo())


def _merge_stored_flags(explicit: Dict[str, Any], stored: Optional[Dict[str, Any]]) -> Dict[str, Any]:
    """A resumed run uses the flags stored in its checkpoint, except those in `explicit`."""
    if stored is None or explicit.get("addons", "").strip().lower() == "none":
        return explicit
    if "addons" in explicit:
        if explicit["addons"] != stored.pop("addons", None):
            stored.pop("addons_set", None)
    elif not stored:
        logger.warning("this checkpoint does not store --addons and --max_gaussians; pass them again to resume")
    names = stored.get("addons", "")
    require(":" not in names, f"checkpoints never import code; repeat --addons {names} or pass --addons none")
    restored = {name: value for name, value in stored.items() if name in FLAGS and name not in explicit}
    if "addons_set" in restored:  # the preset may have had other hooks in an earlier release
        restored["addons_set"] = select_settings({**restored, **explicit}.get("addons", "none"), restored["addons_set"])
    if restored:
        logger.info("resuming with the checkpoint's %s", ", ".join(f"--{k} {v}" for k, v in restored.items()))
    return {**restored, **explicit}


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
    if not is_wanted():
        return _NullRunner()
    hooks, budget, final_count = _resolve_flags()
    script_frame = sys._getframe(1)
    output_directory = find_output_directory([*script_frame.f_locals.values(), _arguments])
    with _exit_on_error():
        require(
            not shortens_run(hooks) or _planned_count in (None, getattr(opt, "iterations", _planned_count)),
            "the script changed --addons or --iterations after parsing, as from a config; pass both as flags",
        )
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
            output_directory=output_directory,
        )
    flags = {name: value for name, value in _get_flag_values().items() if value is not None}
    runner.register_script(flags, lambda: script_frame.f_locals)
    runner.fuse_ssim(script_frame.f_globals)

    def end_iteration(after_step: Callable[[int], None], iteration: int) -> None:
        _call_or_exit(after_step, iteration)
        if iteration == runner.run.schedule.iterations and output_directory and shortens_run(hooks):
            archive_later_models(output_directory, iteration)
        if iteration == runner.run.schedule.iterations and runner.status == "degraded":
            set_exit_status(DEGRADED_EXIT_STATUS)

    wrap_method(runner, "after_backward", _call_or_exit)
    wrap_method(runner, "after_step", end_iteration)
    return runner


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
        return example.build_strategy(trainer, hooks, budget, final_count)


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
    return {name: None if name in _script_defined_flags else getattr(_arguments, name, None) for name in FLAGS}


def _resolve_flags() -> Tuple[List[Hook], Optional[int], Optional[int]]:
    names, settings, *limits = _get_flag_values().values()
    with _exit_on_error():
        budget, final_count = validate_count_limits(limits[0], limits[1], "--{}_gaussians")
        hooks = preset("none" if names is None else names, [settings] if isinstance(settings, str) else settings or ())
    return hooks, budget, final_count
