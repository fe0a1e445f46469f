"""`gs-addons train`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..datasets.loading import load_scene
from ..engine.run_record import DEGRADED_EXIT_STATUS
from ..evaluation.metrics import format_metrics
from ..hooks.presets import CHOICES
from ..trainer.job import CHECKPOINT_FILENAME, train_scene
from ..trainer.rendering import choose_device
from .training_options import add_training_options, read_settings, shorten_run


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("scene", nargs="?", type=Path, help="COLMAP or transforms.json directory (default: demo scene)")
    parser.add_argument("--addons", default="sharp", help=f"{CHOICES} (default: sharp)")
    parser.add_argument("--overwrite", action="store_true", help="replace a finished run in --output")
    add_training_options(parser)


def run(arguments: Namespace) -> int:
    settings = read_settings(arguments)
    device = choose_device(arguments.device)
    scene = load_scene(arguments.scene, settings.max_side)
    settings = shorten_run(arguments, settings, len(scene.views), arguments.output / CHECKPOINT_FILENAME)
    metrics = train_scene(scene, settings, arguments.output, device, arguments.overwrite)
    print(f"Held out: {format_metrics(metrics)}, {metrics['gaussians']:,} Gaussians, {metrics['seconds']:.0f} s")
    print(f"Wrote the model, metrics and preview images to {arguments.output}")
    return DEGRADED_EXIT_STATUS if metrics.get("status") == "degraded" else 0
