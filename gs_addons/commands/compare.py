"""`gs-addons compare`."""

import itertools
import os
import shlex
import shutil
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any, Dict, List, Sequence

import torch

from ..common.errors import AddonsError, RaisingParser, require, require_number
from ..common.log import logger
from ..engine.run_record import DEGRADED_EXIT_STATUS
from ..evaluation.lpips import load_lpips
from ..evaluation.metrics import format_metrics
from ..report.built_in_jobs import load_cached_scene, plan_built_in_job
from ..report.comparison import PAGE_FILENAME, require_same_ground_truth, validate_report_directory, write_report
from ..report.experiment import Experiment, read_experiment
from ..report.external_jobs import ExternalTrainer
from ..report.fingerprints import hash_scene
from ..report.results import Results, collect_results
from ..report.runs import FinishedRun, read_run
from ..report.scheduler import Job, run_jobs
from ..report.variants import BASELINE_NAME, COUNT_NAMES, Variant, parse_variants
from ..trainer.rendering import resolve_device_name
from .training_options import add_training_options, read_settings, shorten_run


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("scenes", nargs="*", type=Path, metavar="SCENE", help="scene directories (default: demo scene)")
    parser.add_argument("--experiment", type=Path, help="a TOML file with options, groups of scenes and named variants")
    parser.add_argument("--trainer", type=Path, help="your trainer's directory or script (default: built-in trainer)")
    parser.add_argument("--addons", dest="presets", help="presets or module:Hook, baseline first (default: none,sharp)")
    parser.add_argument(
        "--variant", action="append", default=[], metavar="'PRESET SETTING=VALUES ...'",
        help="a preset or hook with changed settings; several values make a sweep: 'fast grid.recycle=0,0.1'",
    )  # fmt: skip
    parser.add_argument("--seeds", type=int, default=3, help="runs per scene and variant, from --seed (default: 3)")
    parser.add_argument(
        "--flags", action="append", default=[], metavar="'[SCENE:] FLAGS'",
        help="arguments for --trainer, such as --flags='-r 4'; {scene} is replaced with the scene's name",
    )  # fmt: skip
    parser.add_argument("--python", help="the interpreter of the environment of --trainer (default: this one)")
    parser.add_argument("--workers", type=int, help="concurrent runs (default: one per visible GPU)")
    parser.add_argument(
        "--run", nargs="+", action="append", default=[], metavar=("NAME", "DIRECTORY"),
        help="a name and the output directories of its finished runs; without --addons, nothing is trained",
    )  # fmt: skip
    add_training_options(parser)


def run(arguments: Namespace) -> int:
    experiment = read_experiment(arguments.experiment) if arguments.experiment else Experiment([], {}, [])
    arguments = _merge_options(experiment, arguments)
    variants = _read_variants(arguments, experiment)
    arguments.trainer = arguments.trainer or next(filter(None, (variant.trainer for variant in variants)), None)
    _validate_arguments(arguments, variants)
    devices = _choose_devices(arguments)
    duplicate_names = {variant.name for variant in variants} & {entry[0] for entry in arguments.run}
    require(not duplicate_names, f"--run {', '.join(duplicate_names)} is also a preset in --addons; rename the run")
    seeds = range(arguments.seed or 0, (arguments.seed or 0) + arguments.seeds)
    scenes, device = _name_scenes(arguments.scenes), torch.device(devices[0])
    groups = {
        title: [name for name, path in scenes.items() if path in {Path(os.path.abspath(member)) for member in members}]
        for title, members in experiment.groups.items()
    }
    if arguments.trainer:
        # The command line may select only some of an experiment's scenes.
        selectors: Dict[str, List[str]] = {path.name: [] for paths in experiment.groups.values() for path in paths}
        selectors.update({**groups, **{name: [name] for name in scenes}, "": list(scenes)})
        jobs = _plan_external_jobs(arguments, scenes, selectors, variants, seeds)
    else:
        jobs = _plan_built_in_jobs(arguments, scenes, variants, seeds)
    scene_name = next(iter([*(job.scene for job in jobs), *scenes]), "Finished runs")
    given_runs = _read_given_runs(arguments.run, scene_name, seeds[0], device)
    if any(job.train for job in jobs):
        load_lpips(torch.device("cpu"))  # so that a failed download stops the command before any training
    results = collect_results(jobs, run_jobs(jobs, devices), given_runs, groups)
    if given_runs:
        require_same_ground_truth(results.runs[-len(given_runs) - 1 :])
    write_report(results, arguments.output)
    _print_results(results)
    print(f"Wrote the report to {arguments.output / PAGE_FILENAME}")
    statuses = {problem["status"] for problem in results.problems}
    return 1 if statuses - {"degraded"} else DEGRADED_EXIT_STATUS if statuses else 0


def _merge_options(experiment: Experiment, arguments: Namespace) -> Namespace:
    """The command line overrides the file's options, and adds to those that can be repeated."""
    parser = RaisingParser("gs-addons compare", allow_abbrev=False)
    add_arguments(parser)
    merged, defaults = parser.parse_args(experiment.options), vars(parser.parse_args([]))
    for name, value in vars(arguments).items():
        if value != defaults.get(name):
            setattr(merged, name, getattr(merged, name) + value if isinstance(value, list) else value)
    merged.scenes = merged.scenes or [path for paths in experiment.groups.values() for path in paths]
    return merged


def _name_scenes(paths: Sequence[Path]) -> Dict[str, Path]:
    """Name each scene after its directory, or after its path if names repeat, as in garden/colmap and room/colmap."""
    absolute_paths = list(dict.fromkeys(Path(os.path.abspath(path)) for path in paths))
    names = [path.name for path in absolute_paths]
    if len(set(names)) < len(names):
        names = ["-".join(path.relative_to(os.path.commonpath(absolute_paths)).parts) for path in absolute_paths]
    return dict(zip(names, absolute_paths))


def _validate_arguments(arguments: Namespace, variants: Sequence[Variant]) -> None:
    require_number("--seeds", arguments.seeds, 1, integer=True)
    require_number("--seed", arguments.seed or 0, 0, 2**32 - arguments.seeds, integer=True)
    require(all(len(entry) > 1 for entry in arguments.run), "--run takes a name and at least one output directory")
    require(
        not arguments.run or len(arguments.scenes) <= 1, "--run takes the runs of one scene; pass at most one scene"
    )
    if arguments.trainer:
        require(arguments.scenes, "--trainer needs at least one scene directory")
        has_built_in_option = arguments.max_side is not None or arguments.densify
        require(not has_built_in_option, "--max-side and --densify do not apply to --trainer; pass its own --flags")
    else:
        has_flags = arguments.flags or any(variant.flags for variant in variants)
        require(not (has_flags or arguments.python), "--flags and --python need --trainer")
    require(not arguments.output.is_file(), f"--output {arguments.output} is a file; pass a directory")
    validate_report_directory(arguments.output)


def _read_variants(arguments: Namespace, experiment: Experiment) -> List[Variant]:
    counts = {name: getattr(arguments, name) for name in COUNT_NAMES}
    if experiment.rows:
        require(
            not (arguments.presets or arguments.variant), "the experiment has variants; omit --addons and --variant"
        )
        return experiment.build_variants(arguments.addons_set, counts)
    default_specs = [] if arguments.variant or arguments.run else [BASELINE_NAME, "sharp"]
    specs = [*(arguments.presets.split(",") if arguments.presets else default_specs), *arguments.variant]
    require(specs or not arguments.trainer, "--trainer with --run also needs --addons or --variant")
    if not specs:
        return []
    # With the built-in trainer, the first of --addons is the baseline.
    specs = [BASELINE_NAME] * bool(arguments.trainer or not arguments.presets) + specs
    return parse_variants(specs, arguments.addons_set, counts)


def _choose_devices(arguments: Namespace) -> List[str]:
    """Return one device name per worker."""
    name = resolve_device_name(arguments.device)
    if arguments.trainer and arguments.device == "auto" and name == "cpu":
        logger.warning("training with CPU emulation, because this environment's torch finds no GPU")
    names = [f"cuda:{index}" for index in range(torch.cuda.device_count())] if name == "cuda" else [name]
    worker_count = len(names) if arguments.workers is None else arguments.workers
    require_number("--workers", worker_count, 1, integer=True)
    return list(itertools.islice(itertools.cycle(names), worker_count))


def _plan_built_in_jobs(
    arguments: Namespace, scenes: Dict[str, Path], variants: Sequence[Variant], seeds: Sequence[int]
) -> List[Job]:
    load_cached_scene.cache_clear()
    jobs = []
    for (name, scene), seed, variant in itertools.product(scenes.items() or [("demo", None)], seeds, variants):
        overrides = {"scene": scene, "addons": variant.addons, "addons_set": variant.addons_set, **variant.counts}
        run_arguments = Namespace(**{**vars(arguments), **overrides, "seed": seed})
        config = read_settings(run_arguments)
        config = shorten_run(run_arguments, config, len(load_cached_scene(scene, config.max_side).views))
        jobs.append(plan_built_in_job(name, scene, variant, config, arguments.output))
    return jobs


def _plan_external_jobs(
    arguments: Namespace,
    scenes: Dict[str, Path],
    selectors: Dict[str, List[str]],
    variants: Sequence[Variant],
    seeds: Sequence[int],
) -> List[Job]:
    python = shutil.which(arguments.python or sys.executable)
    require(python, f"--python {arguments.python} is not an executable file")
    paths = {variant.name: Path(variant.trainer or arguments.trainer) for variant in variants}
    trainers = {
        path: ExternalTrainer(path, os.path.abspath(str(python)), arguments.output) for path in set(paths.values())
    }
    values = {name: getattr(arguments, name) for name in ("sh_degree", "densify_grad_threshold")}
    shared_flags = [f"--{name}={value}" for name, value in values.items() if value is not None]
    flags = {variant.name: _split_flags([*arguments.flags, *variant.flags], selectors) for variant in variants}
    jobs = []
    for name, scene in scenes.items():
        require(scene.is_dir(), f"the scene directory {scene} does not exist")
        digest = hash_scene(scene)
        for seed, variant in itertools.product(seeds, variants):
            trainer, run_flags = trainers[paths[variant.name]], shared_flags + flags[variant.name][name]
            jobs.append(trainer.plan_job(name, scene, digest, variant, seed, run_flags))
    return jobs


def _split_flags(texts: Sequence[str], selectors: Dict[str, List[str]]) -> Dict[str, List[str]]:
    """Return the trainer's arguments for each scene. `selectors` maps each prefix, or "" for none, to scene names."""
    flags: Dict[str, List[str]] = {name: [] for name in selectors[""]}
    for text in filter(None, map(str.strip, texts)):
        prefix = ""
        if not text.startswith("-"):
            prefix, _, text = text.partition(":")
            hint = f"expected a flag, or one of {', '.join(filter(None, selectors))} and a colon"
            require(prefix in selectors, f"--flags starts with {prefix!r}; {hint}")
        try:
            words = shlex.split(text.replace(os.sep, "/"))
        except ValueError as error:
            raise AddonsError(f"cannot parse --flags {text!r}: {error}") from error
        for name in selectors[prefix]:
            flags[name] += [word.replace("{scene}", name) for word in words]
    return flags


def _read_given_runs(
    entries: Sequence[List[str]], scene: str, first_seed: int, device: torch.device
) -> List[FinishedRun]:
    """The directories of --run are paired in the order given."""
    runs: List[FinishedRun] = []
    for name, *paths in entries:
        for path in paths:
            seed = first_seed + sum(run.name == name for run in runs)
            runs.append(read_run(Job(scene, name, seed, Path(path), None), device))
    return runs


def _print_results(results: Results) -> None:
    for entry in filter(lambda entry: entry["psnr"], results.summary):
        statistics: Dict[str, Any] = {name: entry[name] or {"mean": None} for name in ("psnr", "ssim", "lpips")}
        verdicts = [f"{name.upper()} {value['verdict']}" for name, value in statistics.items() if "verdict" in value]
        worst_psnr = entry["worst_psnr"] and entry["worst_psnr"]["minimum"]
        means = format_metrics(
            {"worst_psnr": worst_psnr, **{name: value["mean"] for name, value in statistics.items()}}
        )
        print("; ".join([f"{entry['name']}: {means}, {entry['gaussians']['mean']:,.0f} Gaussians", *verdicts]))
    for problem in results.problems:
        print("{status}: {scene}, {name}, seed {seed}: {cause}".format(**problem))
