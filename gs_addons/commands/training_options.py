"""Command-line options shared by `train`, `compare` and `prune`."""

import dataclasses
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Optional

from ..common.counts import parse_count
from ..core.planning import get_step_count
from ..engine.checkpoint_flags import read_checkpoint_info
from ..hooks.presets import validate_setting_effects
from ..trainer.settings import DENSIFIERS, RUN_KEY_FIELDS, TrainerConfig

_DEMO_DEFAULTS = {"iterations": 3000, "max_side": 256, "max_gaussians": 12_000, "sh_degree": 0}


def add_scene_options(parser: ArgumentParser, default_max_side: str = "1600; demo 256") -> None:
    parser.add_argument("--max-side", type=int, help=f"maximum image side in pixels (default: {default_max_side})")
    parser.add_argument("--seed", type=int, help="random seed (default: 0)")
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")


def add_training_options(parser: ArgumentParser) -> None:
    parser.add_argument("--output", type=Path, default=Path("out"), help="output directory (default: out)")
    parser.add_argument("--addons-set", "--addons_set", action="append", default=[], metavar="HOOK.SETTING=VALUE")
    parser.add_argument("--iterations", help="iteration count (default: 30000; demo 3000; fewer with fast)")
    parser.add_argument("--max-gaussians", "--max_gaussians", help="hard limit, e.g. 2M (default: none; demo 12000)")
    parser.add_argument("--final-gaussians", "--final_gaussians", help="exact final Gaussian count (default: none)")
    parser.add_argument("--sh-degree", type=int, help="0 to 3 (default: 3; demo 0)")
    parser.add_argument("--densify", choices=DENSIFIERS, help="densification strategy (default: classic)")
    parser.add_argument("--densify-grad-threshold", type=float, help="for --densify classic (default: 0.0002)")
    add_scene_options(parser)


def read_settings(arguments: Namespace) -> TrainerConfig:
    values = {field: getattr(arguments, key, None) for key, field in RUN_KEY_FIELDS.items()}
    values["addons_set"] = tuple(values["addons_set"] or ())
    for name in ("iterations", "max_gaussians", "final_gaussians"):
        values[name] = parse_count(f"--{name.replace('_', '-')}", values[name])
    demo_budget = max(_DEMO_DEFAULTS["max_gaussians"], values["final_gaussians"] or 0)
    defaults = {**_DEMO_DEFAULTS, "max_gaussians": demo_budget} if arguments.scene is None else {}
    validate_setting_effects(values["addons_set"] or (), values["iterations"], values["final_gaussians"])
    return TrainerConfig(**{**defaults, **{name: value for name, value in values.items() if value is not None}})


def shorten_run(
    arguments: Namespace, settings: TrainerConfig, view_count: int, checkpoint: Optional[Path] = None
) -> TrainerConfig:
    """Every setting of the built-in trainer is a function of its iteration count, so it needs to skip no numbers."""
    step_count = get_step_count(settings.create_hooks(), settings.iterations, view_count if arguments.scene else None)
    if arguments.iterations is not None or step_count == settings.iterations:
        return settings
    # A checkpoint from an earlier release may store a different iteration count for this preset.
    stored_count = checkpoint and read_checkpoint_info(checkpoint).planned_count
    return dataclasses.replace(settings, iterations=stored_count or step_count)
