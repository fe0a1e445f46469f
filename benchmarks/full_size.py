"""Trains each preset on five full-size scenes through the trainers' own scripts, and compares it with its target.

    python benchmarks/full_size.py SCENES --trainer VANILLA_3DGS [--mcmc 3DGS_MCMC] [--steps 1]

SCENES has the directories garden (with images_4), truck, train, playroom and drjohnson. A step is one run, and the
steps are in order of priority. Repeat the command to continue. Tune only on garden, truck and playroom.
"""

import argparse
import itertools
import statistics
import sys
from pathlib import Path

from timing import print_table

from gs_addons.report.comparison import write_report
from gs_addons.report.external_jobs import ExternalTrainer
from gs_addons.report.fingerprints import hash_scene
from gs_addons.report.results import collect_results
from gs_addons.report.scheduler import run_jobs
from gs_addons.report.variants import COUNT_NAMES, parse_variants

SCENES = "truck", "playroom", "garden", "drjohnson", "train"
GROUPS = {"Tanks and Temples": ["truck", "train"], "Deep Blending": ["playroom", "drjohnson"], "garden": ["garden"]}
# For each row, in order of priority: its baseline, the target PSNR / LPIPS of each group, and the target count ratio.
ROWS = {
    "fast": ("none", "24.66 / 0.146", "30.45 / 0.233", "27.8 / 0.100", 0.7),
    "sharp": ("none", "24.9 / 0.120", "30.6 / 0.215", "28.0 / 0.085", 0.8),
    "none": ("none", "23.66 / 0.179", "29.39 / 0.248", "27.48 / 0.106", 1),
    "sharpgs": ("none", "23.82 / 0.152", "29.68 / 0.237", "LPIPS under 0.106", 0.9),
    "compact": ("none", "23.66 / 0.179", "29.39 / 0.248", "27.48 / 0.110", 0.17),
    "denoising-gs": ("mcmc", "24.56 / 0.149", "29.87 / 0.239", "none", 0.9),
    "mcmc": ("mcmc", "none", "none", "none", 1),
}


def plan_jobs(options):
    """Return the jobs in order of priority. The rows of 3DGS-MCMC need `options.mcmc`."""
    paths = {"none": options.trainer, "mcmc": options.mcmc}
    trainers = {name: ExternalTrainer(path, sys.executable, options.output) for name, path in paths.items() if path}
    directories = {scene: (options.scenes / scene).resolve() for scene in options.names}
    digests, jobs = {scene: hash_scene(directory) for scene, directory in directories.items()}, []
    for seed, name, scene in itertools.product(range(options.seeds), ROWS, options.names):
        baseline, flags = ROWS[name][0], ["--images=images_4"] * (scene == "garden")
        if baseline == "mcmc":  # its config would downscale images_4 again
            flags = [*flags, "--cap_max=5200000"] if flags else [f"--config=configs/{scene}.json"]
            flags.append("--init_type=sfm")
        if baseline in trainers:
            addons = "none" if name == baseline else name
            (variant,) = parse_variants([addons], [], dict(dict.fromkeys(COUNT_NAMES), iterations=options.iterations))
            arguments = scene, directories[scene], digests[scene], variant._replace(name=name), seed, flags
            jobs.append(trainers[baseline].plan_job(*arguments))
    return jobs


def format_row(name, runs):
    """A group is reported once all of its scenes have a run."""

    def compute_mean(name, scenes, field):
        values = [[run[field] for run in runs if (run["name"], run["scene"]) == (name, scene)] for scene in scenes]
        is_complete = all(values) and None not in itertools.chain(*values)
        return statistics.mean(map(statistics.mean, values)) if is_complete else float("nan")

    baseline, *targets, count_target = ROWS[name]
    cells = [
        f"{compute_mean(name, scenes, 'psnr'):.2f} / {compute_mean(name, scenes, 'lpips'):.3f} ({target})"
        for scenes, target in zip(GROUPS.values(), targets)
    ]
    count, peak = (
        compute_mean(name, SCENES, field) / compute_mean(baseline, SCENES, field)
        for field in ("gaussians", "peak_gaussians")
    )
    return [name, *cells, f"{count:.2f} ({count_target})", f"{peak:.2f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scenes", type=Path)
    parser.add_argument("--trainer", type=Path, required=True, help="a checkout of vanilla 3DGS")
    parser.add_argument("--mcmc", type=Path, help="a checkout of 3DGS-MCMC, for denoising-gs and its baseline")
    parser.add_argument("--names", nargs="+", default=SCENES, choices=SCENES, help="run only these scenes")
    parser.add_argument("--steps", type=int, help="stop after this many runs (default: all)")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--iterations", type=int, help="shorten every run, to test the command")
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--output", type=Path, default=Path("out/full_size"))
    options = parser.parse_args()
    jobs = plan_jobs(options)
    deferred = [job for job in jobs if job.train][options.steps or len(jobs) :]
    jobs = [job for job in jobs if job not in deferred]
    errors = run_jobs(jobs, [options.device])
    results = collect_results(sorted(jobs, key=lambda job: job.name != "none"), errors, [], GROUPS)  # baseline first
    write_report(results, options.output)
    runs = [{"name": run.name, "scene": run.scene, **run.metrics} for run in results.runs]
    header = ["PSNR / LPIPS (target)", *GROUPS, "count ratio (target)", "peak ratio"]
    print_table(header, (format_row(name, runs) for name in ROWS))
    print(f"{len(deferred)} runs remain, and {len(results.problems)} have failed or are degraded")
    return bool(results.problems)


if __name__ == "__main__":
    sys.exit(main())
