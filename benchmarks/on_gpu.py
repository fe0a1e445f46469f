"""Checks, sanitizes, times and trains on a GPU, in that order and without interaction.

    python benchmarks/on_gpu.py SCENE [--trainer VANILLA_3DGS] [--output out/gpu] [--skip speed]

Needs the dependencies of speed.py, pytest, and NVIDIA's compute-sanitizer on PATH. The targets are for garden at
1297×840 on an H100. If GS_ADDONS_HOSTS and GS_ADDONS_SCENE are set, the checks include the real trainers.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from timing import print_table

from gs_addons.engine.run_record import RECORD_FILENAME

ROOT = Path(__file__).parents[1]
CLI, PYTEST = (sys.executable, "-m", "gs_addons"), (sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider")
KERNEL_TESTS = [f"tests/ops/test_{name}.py" for name in ("adam", "blur", "photometric", "langevin", "backend")]
KERNEL_TESTS += ["tests/rasterizer/test_rasterizer.py", "tests/ops/test_neighbors.py"]
# Without the caching allocator each tensor has its own allocation, so the sanitizer detects out-of-bounds accesses.
SANITIZER = "env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "compute-sanitizer", "--error-exitcode=1"
KERNEL_FILTER = "--kernel-name=regex=^(adam|bin|blend|blur|compute|error|find|langevin|project|scan|sort)_"
CHECKS = {
    "doctor": [*CLI, "doctor"],
    "kernels": [*PYTEST, *KERNEL_TESTS],
    "presets": [*PYTEST, "tests/package/test_real_gpu.py", "tests/hosts/test_supplied_extensions.py"],
    "trainers": [*PYTEST, "-n", "4", "tests/hosts/test_real_hosts.py", "-k", "vanilla-2024 or without_extensions"],
}
SANITIZER_CHECKS = {
    tool: [*SANITIZER, f"--tool={tool}", KERNEL_FILTER, *PYTEST, "-k", "cuda and not thread", *KERNEL_TESTS]
    for tool in ("memcheck", "racecheck", "synccheck")
}
TARGETS = {"train.py --addons fast, s": 25, "train.py --addons fast, GB": 4.5, "prune --keep 25%, s": 20}


def run_step(name, command, output_directory):
    """Return the seconds that `command` took, or None if it failed."""
    start_time, log_path = time.perf_counter(), output_directory / f"{name}.log"
    with log_path.open("wb") as file:
        environment = {**os.environ, "GS_ADDONS_HOSTS_ON_GPU": "1", "OMP_NUM_THREADS": "2"}
        exit_code = subprocess.run(command, cwd=ROOT, env=environment, stdout=file, stderr=subprocess.STDOUT).returncode
    seconds, last_lines = time.perf_counter() - start_time, log_path.read_text("utf-8").strip().splitlines()[-2:]
    print(f"{name}: {'FAILED' if exit_code else 'passed'} in {seconds:.0f} s", *last_lines, sep="\n  ", flush=True)
    return None if exit_code else seconds


def train_and_prune(trainer, scene, output_directory):
    """Return the seconds of each step, like `run_step`. The logs have the quality before and after pruning."""
    model = output_directory / "fast"
    flags = "-s", scene, "-m", model, "--eval", "--port", "0", "--test_iterations", "-1", "--addons", "fast"
    results = [run_step("train", [*CLI, "run", trainer / "train.py", *flags], output_directory)]
    if results[0]:
        results.append(run_step("prune", [*CLI, "prune", model, "--keep", "25%", "--overwrite"], output_directory))
        record = json.loads((model / RECORD_FILENAME).read_bytes())
        values = record["training_seconds"], record["peak_memory_bytes"] / 1e9, results[1]
        print_table(["metric", "measured", "upper bound"], zip(TARGETS, values, TARGETS.values()))
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scene", type=Path)
    parser.add_argument("--trainer", type=Path, help="a checkout of vanilla 3DGS; without it, nothing is trained last")
    parser.add_argument("--output", type=Path, default=Path("out/gpu"), help="log directory (%(default)s)")
    parser.add_argument("--skip", nargs="+", default=[], choices=[*CHECKS, *SANITIZER_CHECKS, "speed"])
    options = parser.parse_args()
    scene, output_directory, results = options.scene.resolve(), options.output.resolve(), []
    output_directory.mkdir(parents=True, exist_ok=True)
    speed = {"speed": [sys.executable, "benchmarks/speed.py", scene, "--device", "cuda"]}
    for steps in (CHECKS, SANITIZER_CHECKS, speed):  # the steps of one stage share the GPU
        with ThreadPoolExecutor() as pool:
            names = [name for name in steps if name not in options.skip]
            results += pool.map(run_step, names, map(steps.get, names), [output_directory] * len(names))
    if options.trainer:
        results += train_and_prune(options.trainer.resolve(), scene, output_directory)
    return None in results


if __name__ == "__main__":
    sys.exit(main())
