"""Compares each preset with the baseline trainer at 30,000 iterations, on held-out views of downscaled scenes.

    python benchmarks/full_length.py SCENES [--models reduced,window] [--runs sharp,compact] [--seeds 3]

SCENES is a directory of COLMAP scenes. A run takes up to 15 minutes on one core. This uses the scheduler, statistics
and report of `gs-addons compare`, so the same command resumes after an interruption. A change to the package, the
benchmark code or the device starts again.
"""

import argparse
import dataclasses
import functools
import math
import statistics
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import downscaled_scenes
import torch
from result_cache import build_cache_key
from timing import describe_machine, print_table

from gs_addons.core.planning import get_step_count
from gs_addons.datasets.views import HOLD_OUT_EVERY
from gs_addons.report.comparison import PAGE_FILENAME, write_report
from gs_addons.report.fingerprints import compute_fingerprint
from gs_addons.report.results import collect_results
from gs_addons.report.scheduler import Job, run_jobs
from gs_addons.report.variants import COUNT_NAMES, parse_variants
from gs_addons.trainer import loop, model
from gs_addons.trainer.job import is_evaluated, read_metrics, train_scene
from gs_addons.trainer.rendering import choose_device
from gs_addons.trainer.settings import TrainerConfig

MODELS = {
    "reduced": downscaled_scenes.load_reduced,
    "window": downscaled_scenes.load_window,
    "few-views": downscaled_scenes.load_few_views,
    "narrow-baseline": downscaled_scenes.load_narrow_baseline,
    "indoor": downscaled_scenes.load_indoor,
}
# (image name, x, y) of each window, for scenes whose most visible point is not representative.
CROP_CENTERS = {"garden": {"paving": ("DSC07956.jpg", 620, 500), "grass": ("DSC07956.jpg", 110, 340)}}
# For each run: its reference run, and its settings as a function of the baseline's final Gaussian count.
RUNS = {
    "sharp": ("none", lambda _: {"addons": "sharp"}),
    "compact": ("none", lambda _: {"addons": "compact"}),
    "compact-quarter": ("none", lambda count: {"addons": "compact", "final_gaussians": count // 4}),
    "fast": ("none", lambda _: {"addons": "fast"}),
    "fast-sh3": ("none", lambda _: {"addons": "fast", "sh_degree": 3}),
    "fast+sharp": ("none", lambda _: {"addons": "fast+sharp"}),
    "fast+compact": ("none", lambda _: {"addons": "fast+compact"}),
    "mcmc": ("none", lambda count: {"densify": "mcmc", "max_gaussians": count // 2}),
    "denoise": ("mcmc", lambda count: {"addons": "denoise", "densify": "mcmc", "max_gaussians": count // 2}),
}
PSNR_NAMES = "psnr", "worst_psnr"
RATIO_NAMES = "lpips", "gaussians", "peak_gaussians", "seconds"


def build_case_loaders(options):
    """Map each case name to a function that loads its scene onto a device."""
    loaders = {}
    for model_name in options.models:
        for name in options.names[:1] if model_name in ("few-views", "narrow-baseline") else options.names:
            loader = functools.partial(MODELS[model_name], options.scenes / name)
            centers = (dict(options.center) or CROP_CENTERS.get(name, {})) if model_name == "window" else {}
            for label, center in centers.items():
                loaders[f"{model_name}-{name}-{label}"] = functools.partial(loader, center_pixel=center)
            loaders.update({} if centers else {f"{model_name}-{name}": loader})
    return loaders


def train_case(loader, overrides, default_iterations, thread_count, directory, device_name):
    """A preset may shorten `default_iterations`, but not an iteration count in `overrides`."""
    torch.set_num_threads(thread_count)
    device = choose_device(device_name)
    scene = loader(device)
    settings = TrainerConfig(**{"sh_degree": scene.sh_degree, **overrides}, densify_grad_threshold=scene.grad_threshold)
    settings = dataclasses.replace(settings, max_gaussians=settings.max_gaussians or scene.max_gaussians)
    image_count = math.ceil(len(scene.train_views) * HOLD_OUT_EVERY / (HOLD_OUT_EVERY - 1))
    preset_iterations = get_step_count(settings.create_hooks(), default_iterations, image_count)
    settings = dataclasses.replace(settings, iterations=overrides.get("iterations", preset_iterations))
    # On a CPU, measure process time, which is nearly independent of other load.
    clock = SimpleNamespace(perf_counter=time.process_time) if device.type == "cpu" else time
    prune_size = model._PRUNE_SIZE / scene.extent_scale
    # The scene's own limit only bounds the CPU time, so it must not thin out the initial points.
    initial_fraction = 1.0 if scene.max_gaussians else loop._INITIAL_BUDGET_FRACTION
    loop_overrides = mock.patch.multiple(loop, time=clock, _INITIAL_BUDGET_FRACTION=initial_fraction)
    with mock.patch.object(model, "_PRUNE_SIZE", prune_size), loop_overrides:
        train_scene(scene, settings, directory, device)


def plan_jobs(options, loaders, run_settings):
    """`run_settings` has the overrides of `TrainerConfig` for each (case, run name)."""
    device = choose_device(options.device)
    cache_key = build_cache_key(device, str(options.scenes.resolve()), options.iterations, options.threads)
    jobs = []
    for seed in range(options.seeds):
        for (case, name), settings in run_settings.items():
            settings_digest = compute_fingerprint(settings)
            directory = options.results / cache_key / case / f"{name.split()[0]}-{settings_digest}" / f"seed_{seed}"
            overrides = {**settings, "seed": seed}
            train = functools.partial(train_case, loaders[case], overrides, options.iterations, options.threads)
            jobs.append(Job(case, name, seed, directory, None if is_evaluated(read_metrics(directory)) else train))
    return jobs


def run_benchmark(options, loaders, run_settings):
    jobs = plan_jobs(options, loaders, run_settings)
    return collect_results(jobs, run_jobs(jobs, [options.device] * options.workers))


def get_means(results, case, name):
    entry = next(entry for entry in results.scene_summaries[case] if entry["name"] == name)
    return {key: entry[key]["mean"] if entry[key] else math.nan for key in (*PSNR_NAMES, *RATIO_NAMES)}


def print_relative_results(results, name, reference):
    rows = {}
    for case in results.scene_summaries:
        actual, expected = get_means(results, case, name), get_means(results, case, reference)
        rows[case] = [actual[key] - expected[key] for key in PSNR_NAMES] + [
            actual[key] / expected[key] for key in RATIO_NAMES
        ]
    rows["median"] = list(map(statistics.median, zip(*rows.values())))
    header = [f"`{name}` relative to `{reference}`", "PSNR", "worst view", "LPIPS", "Gaussians", "peak", "time"]
    cells = (
        [case, f"{psnr:+.2f} dB", f"{worst_psnr:+.2f} dB", f"{lpips - 1:+.1%}", *(f"{ratio:.2f}×" for ratio in ratios)]
        for case, (psnr, worst_psnr, lpips, *ratios) in rows.items()
    )
    print_table(header, cells)


def split_commas(text):
    return list(filter(None, text.split(",")))


def parse_center(text):
    image_name, x, y = text.rsplit(",", 2)
    return f"{Path(image_name).stem}-{x}-{y}", (image_name, int(x), int(y))


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scenes", type=Path)
    names_help = "scene names; few-views and narrow-baseline use only the first"
    parser.add_argument("--names", type=split_commas, default="garden,caliterra,skull", help=names_help)
    parser.add_argument("--models", type=split_commas, default=",".join(list(MODELS)[:-1]), help=", ".join(MODELS))
    parser.add_argument("--cases", type=split_commas, help="run only these cases, such as window-garden-paving")
    center_help = "IMAGE,X,Y: center a window on this pixel instead of the default ones"
    parser.add_argument("--center", type=parse_center, action="append", default=[], help=center_help)
    parser.add_argument("--runs", type=split_commas, default=",".join(RUNS), help=", ".join(RUNS))
    parser.add_argument("--variant", action="append", default=[], help="further runs, as for gs-addons compare")
    parser.add_argument("--iterations", type=int, default=30_000)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--results", type=Path, default=Path("out/full_length"))
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--threads", type=int, default=1, help="threads per worker")
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    unknown = (set(options.models) - set(MODELS)) | (set(options.runs) - set(RUNS))
    if unknown:
        parser.error(f"unknown value for --models or --runs: {', '.join(sorted(unknown))}")
    loaders = build_case_loaders(options)
    if set(options.cases or ()) - set(loaders):
        parser.error(f"--cases must be a subset of {', '.join(loaders)}")
    return options, {case: loaders[case] for case in options.cases or loaders}


def main():
    options, loaders = parse_options()
    torch.set_num_threads(options.threads)
    variants = parse_variants(options.variant, [], dict.fromkeys(COUNT_NAMES)) if options.variant else []
    run_settings = {(case, "none"): {} for case in loaders}
    baseline_results = run_benchmark(options, loaders, run_settings)
    if baseline_results.problems:
        sys.exit("a baseline run failed")
    references = {name: RUNS[name][0] for name in options.runs} | {variant.name: "none" for variant in variants}
    for case in loaders:
        count = round(get_means(baseline_results, case, "none")["gaussians"])
        run_settings |= {
            (case, name): RUNS[name][1](count) for name in RUNS if name in (*options.runs, *references.values())
        }
        for name, addons, addons_set, counts, *_ in variants:
            run_settings[case, name] = {"addons": addons, "addons_set": addons_set} | {
                k: v for k, v in counts.items() if v
            }
    results = run_benchmark(options, loaders, run_settings)
    write_report(results, options.results)
    print(f"On {describe_machine(choose_device(options.device))}")
    print(f"Absolute values are in {options.results / PAGE_FILENAME}\n")
    for name, reference in references.items():
        print_relative_results(results, name, reference)
    return bool(results.problems)


if __name__ == "__main__":
    sys.exit(main())
