"""`gs-addons prune`."""

import re
from argparse import ArgumentParser, Namespace
from decimal import Decimal
from pathlib import Path
from typing import Callable, Optional

from ..common.counts import parse_count
from ..common.errors import AddonsError, require, require_number
from ..core.scores import SCORE_FUNCTIONS
from ..engine.run_record import DEGRADED_EXIT_STATUS
from ..model_io.formats import FORMATS, PLY, SOG, detect_format
from ..model_io.sog_reader import SOG_METADATA_FILENAME
from ..pruning.job import PruneRequest, prune_model
from ..pruning.metadata import find_model
from ..pruning.output import OutputRequest
from ..pruning.targets import BACKGROUNDS
from ..trainer.rendering import choose_device
from .training_options import add_scene_options

_FRACTION_PATTERN = re.compile(r"(\d*[.,]?\d+|\d+\.)\s*(%|/\s*([1-9]\d*))?")
_SIZE_PATTERN = re.compile(r"(\d[\d,._'\s]*|[.,]\d+\s*)(?:([kmg])(i|ibi|ebi|ilo|ega|iga)?)?(b|bytes?)?")
_DECIMAL_PATTERN = re.compile(r"\d*\.?\d*|(0?,\d+|\d+,(\d\d?|\d{4,}))")  # "1,500" has a thousands separator
_MIN_UNITLESS_SIZE = 100_000  # a smaller number probably means megabytes


def add_arguments(parser: ArgumentParser) -> None:
    formats = ", ".join(FORMATS)
    parser.add_argument("model", type=Path, help=f"a model file ({formats}) or a training output directory")
    parser.add_argument("scene", type=Path, nargs="?", help="the training scene (default: from the trainer's files)")
    parser.add_argument("--keep", help="a fraction (0.25, 25%%) or a count (500k) (default: 0.5 without --max-size)")
    parser.add_argument("--max-size", metavar="SIZE", help="file size limit, such as 20MB; sets count and SH degree")
    parser.add_argument("--keep-floaters", action="store_true", help="do not remove floaters before pruning")
    parser.add_argument("--fine-tune", default="4000", metavar="ITERATIONS", help="0 disables (default: %(default)s)")
    parser.add_argument("--sh-degree", type=int, help="reduce the spherical harmonics to this degree")
    parser.add_argument("--score", choices=SCORE_FUNCTIONS, help="(default: detail; removal with --fine-tune 0)")
    parser.add_argument("--background", choices=list(BACKGROUNDS), help="background color (default: detected)")
    parser.add_argument("--demo", action="store_true", help="the model was trained on the demo scene")
    parser.add_argument("--output", type=Path, help=f"output file ({formats}) or directory (default: MODEL_pruned.ply)")
    parser.add_argument("--overwrite", action="store_true", help="replace --output if it exists")
    add_scene_options(parser, "as in training, or 1600")


def run(arguments: Namespace) -> int:
    get_target_count = None if arguments.keep is None else _parse_keep(arguments.keep)
    max_bytes = None if arguments.max_size is None else _parse_size(arguments.max_size)
    iterations = parse_count("--fine-tune", arguments.fine_tune)
    require_number("--fine-tune", iterations, integer=True)
    require_number("--sh-degree", arguments.sh_degree or 0, 0, 3, integer=True)
    require_number("--seed", arguments.seed or 0, 0, 2**32 - 1, integer=True)
    require_number("--max-side", 1 if arguments.max_side is None else arguments.max_side, 1, integer=True)
    # The detail score removes Gaussians in smooth regions, which only fine-tuning of their neighbors restores.
    score = arguments.score or ("detail" if iterations else "removal")
    model = find_model(arguments.model)
    request = PruneRequest(
        model, _resolve_output(model, arguments.output, arguments.overwrite), get_target_count, max_bytes, iterations,
        score, arguments.seed or 0, arguments.scene, arguments.demo, arguments.max_side, arguments.background,
        arguments.sh_degree, arguments.keep_floaters,
    )  # fmt: skip
    return DEGRADED_EXIT_STATUS if prune_model(request, choose_device(arguments.device)) == "degraded" else 0


def _parse_size(text: str) -> int:
    """Parse --max-size into bytes. Units are case-insensitive; MB is 1000² bytes and MiB 1024²."""
    message = f"--max-size must be a positive size with a unit, such as 20MB, 1.5GB, 500kB or 25MiB, not {text!r}"
    match = _SIZE_PATTERN.fullmatch(text.strip().lower())
    if match is None:
        raise AddonsError(message)
    digits, prefix, infix, unit = match[1].strip(), *match.groups("")[1:]
    try:
        number = Decimal(digits.replace(",", ".")) if _DECIMAL_PATTERN.fullmatch(digits) else parse_count("", digits)
    except AddonsError:
        raise AddonsError(message) from None
    size = int(number * (1024 if infix.endswith("i") else 1000) ** ("", "k", "m", "g").index(prefix))
    require(size >= (1 if prefix or unit else _MIN_UNITLESS_SIZE), message)
    return size


def _parse_keep(text: str) -> Callable[[int], int]:
    """Parse --keep into a function from the model's Gaussian count to the target count."""
    match = _FRACTION_PATTERN.fullmatch(text.strip())
    if match and text.strip() != "1,000":  # the only count with a separator that is also a fraction of at most 1
        fraction = float(match[1].replace(",", ".")) / (100 if match[2] == "%" else int(match[3] or 1))
        if match[2] or fraction <= 1:
            require(0 < fraction <= 1, f"--keep must be a fraction in (0, 1] or a count, not {text!r}")
            return lambda total: max(1, round(fraction * total))
    count = parse_count("--keep, unless it is a fraction,", text)
    require_number("--keep", count, 1, integer=True)
    return lambda _: count


def _resolve_output(model: Path, output: Optional[Path], overwrite: bool) -> OutputRequest:
    if output is not None and detect_format(output) and not output.is_dir():
        require(not (output.exists() and output.samefile(model)), f"--output {output} is the input; use another path")
        request = OutputRequest(output, False, overwrite)
        request.require_available()
        return request
    directory = model.parent if output is None else output
    require(
        directory.is_dir() or not (directory.exists() or directory.suffix[1:].isalpha()),
        f"--output {directory} is neither a directory nor a supported format: {', '.join(FORMATS)}",
    )
    extension = SOG if model.name == SOG_METADATA_FILENAME else detect_format(model) or PLY
    stem = model.name[: -len(extension)] if detect_format(model) else model.stem
    return OutputRequest(directory / f"{stem}_pruned{extension}", True)
