"""`gs-addons train`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..common.errors import require
from ..datasets.loading import load_scene
from ..engine.run_record import DEGRADED_EXIT_STATUS
from ..evaluation.metrics import format_metrics
from ..hooks.presets import CHOICES
from ..model_io.formats import detect_format
from ..trainer.job import CHECKPOINT_FILENAME, train_scene
from ..trainer.rendering import choose_device
from .training_options import add_training_options, read_settings, shorten_run

_OTHER_MODEL_SUFFIXES = ".splat", ".ksplat", ".glb", ".gltf"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("scene", nargs="?", type=Path, help="COLMAP or transforms.json directory (default: demo scene)")
    parser.add_argument("--addons", default="sharp", help=f"{CHOICES} (default: sharp)")
    parser.add_argument("--overwrite", action="store_true", help="replace a finished run in --output")
    parser.add_argument("--all-views", action="store_true", help="also train on every eighth image, which is held out")
    add_training_options(parser)


def run(arguments: Namespace) -> int:
    output = arguments.output
    require(
        output.is_dir() or not (detect_format(output) or output.suffix.lower() in _OTHER_MODEL_SUFFIXES),
        f"--output {output} must be a directory; convert the model in it with gs-addons prune DIRECTORY --output FILE",
    )
    settings = read_settings(arguments)
    device = choose_device(arguments.device)
    scene = load_scene(arguments.scene, settings.max_side)
    settings = shorten_run(arguments, settings, len(scene.views), arguments.output / CHECKPOINT_FILENAME)
    metrics = train_scene(scene, settings, arguments.output, device, arguments.overwrite)
    label = "Training views" if settings.all_views else "Held out"
    print(f"{label}: {format_metrics(metrics)}, {metrics['gaussians']:,} Gaussians, {metrics['seconds']:.0f} s")
    print(f"Wrote the model, metrics and preview images to {arguments.output}")
    return DEGRADED_EXIT_STATUS if metrics.get("status") == "degraded" else 0
