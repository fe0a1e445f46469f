"""Command-line options shared by `train`, `compare` and `prune`."""

import dataclasses
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Optional

from ..common.counts import parse_count
from ..common.files import count_images
from ..engine.checkpoint_flags import read_checkpoint_info
from ..hooks.length import get_iteration_count, shortens_run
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


def read_settings(arguments: Namespace, checkpoint: Optional[Path] = None) -> TrainerConfig:
    values = {field: getattr(arguments, key, None) for key, field in RUN_KEY_FIELDS.items()}
    values["addons_set"] = tuple(values["addons_set"] or ())
    for name in ("iterations", "max_gaussians", "final_gaussians"):
        values[name] = parse_count(f"--{name.replace('_', '-')}", values[name])
    demo_budget = max(_DEMO_DEFAULTS["max_gaussians"], values["final_gaussians"] or 0)
    defaults = {**_DEMO_DEFAULTS, "max_gaussians": demo_budget} if arguments.scene is None else {}
    settings = TrainerConfig(**{**defaults, **{name: value for name, value in values.items() if value is not None}})
    hooks, iteration_count = settings.create_hooks(), settings.iterations
    if values["iterations"] is None and shortens_run(hooks):
        # A checkpoint from an earlier release may store a different iteration count for this preset.
        stored_count = checkpoint and read_checkpoint_info(checkpoint).planned_count
        iteration_count = stored_count or get_iteration_count(hooks, iteration_count, count_images(arguments.scene))
    return dataclasses.replace(settings, iterations=iteration_count)
