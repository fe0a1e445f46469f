"""Measures `gs-addons compare` on finished runs: reading them, the statistics, and writing the report."""

import json
import tempfile
import time
from pathlib import Path

import torch
from PIL import Image
from timing import print_table

from gs_addons.evaluation.image_grid import CAPTIONS, write_image_grid
from gs_addons.report.comparison import PAGE_FILENAME, write_report
from gs_addons.report.results import collect_results
from gs_addons.report.runs import METRIC_NAMES
from gs_addons.report.scheduler import Job

EXPERIMENTS = (1, 2, 3), (5, 4, 5), (1, 34, 3), (13, 8, 10)  # the numbers of scenes, variants and seeds
IMAGE_SIZE, HISTORY_LENGTH = (1297, 840), 300


def write_runs(directory, preview_path, scene_count, variant_count, seed_count):
    jobs = []
    for scene, variant, seed in torch.ones(scene_count, variant_count, seed_count).nonzero().tolist():
        jobs.append(Job(f"scene {scene}", f"variant {variant}", seed, directory / f"{scene}-{variant}-{seed}", None))
        metrics = dict(zip(METRIC_NAMES, torch.rand(len(METRIC_NAMES)).tolist()))
        counts = list(enumerate(torch.randint(10_000, (HISTORY_LENGTH,)).cumsum(0).tolist()))
        jobs[-1].directory.mkdir()
        (jobs[-1].directory / "metrics.json").write_text(json.dumps({**metrics, "counts": counts}))
        (jobs[-1].directory / "view_0.png").symlink_to(preview_path)
    return jobs


def benchmark_report(_, scene):
    rows, image = [], Image.open(min((scene / "images").iterdir())).resize(IMAGE_SIZE)
    for experiment in EXPERIMENTS:
        with tempfile.TemporaryDirectory() as name:
            directory = Path(name)
            write_image_grid(directory / "preview.png", dict.fromkeys(CAPTIONS, image))
            jobs, start_time = write_runs(directory, directory / "preview.png", *experiment), time.process_time()
            write_report(collect_results(jobs, {}), directory)
            seconds, megabytes = time.process_time() - start_time, (directory / PAGE_FILENAME).stat().st_size / 1e6
            rows.append([len(jobs), " × ".join(map(str, experiment)), seconds, megabytes])
    print_table(["runs", "scenes × variants × seeds", "CPU seconds", "page, MB"], rows)
    return {}
