"""Runs all GPU tests and benchmarks, in under ten minutes on an H100 with 16 cores.

    python benchmarks/on_gpu.py SCENE [--output out/gpu] [--skip speed]

Needs the dependencies of speed.py, pytest, and NVIDIA's compute-sanitizer on PATH. If GS_ADDONS_HOSTS and
GS_ADDONS_SCENE are set, it also runs vanilla 3DGS's train.py with the installed rasterizer.
"""

import argparse
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[1]
PYTEST = sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"
OPERATION_TESTS = [f"tests/ops/test_{name}.py" for name in ("adam", "blur", "photometric", "langevin", "backend")]
# Without the caching allocator each tensor has its own allocation, so the sanitizer detects out-of-bounds accesses.
SANITIZER = "env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "compute-sanitizer", "--error-exitcode=1"
KERNEL_FILTER = "--kernel-name=regex=^(adam_|blur_|error_|langevin_)"
CHECKS = {
    "doctor": [sys.executable, "-m", "gs_addons", "doctor"],
    "operations": [*PYTEST, *OPERATION_TESTS],
    "training": [
        *PYTEST,
        "tests/package/test_real_gpu.py",
        "tests/cpu/test_rasterizer.py::test_cpu_rasterizer_matches_cuda_rasterizer",
    ],
    "vanilla": [*PYTEST, "-n", "4", "tests/hosts/test_real_hosts.py", "-k", "vanilla-2024"],
    **{
        tool: [*SANITIZER, f"--tool={tool}", KERNEL_FILTER, *PYTEST, "-k", "cuda and not thread", *OPERATION_TESTS]
        for tool in ("memcheck", "racecheck", "synccheck")
    },
}


def run_check(name, command, output_directory):
    start_time, log_path = time.perf_counter(), output_directory / f"{name}.log"
    with log_path.open("wb") as file:
        environment = {**os.environ, "GS_ADDONS_HOSTS_ON_GPU": "1", "OMP_NUM_THREADS": "2"}
        exit_code = subprocess.run(command, cwd=ROOT, env=environment, stdout=file, stderr=subprocess.STDOUT).returncode
    last_lines = log_path.read_text("utf-8").strip().splitlines()[-2:]
    print(
        f"{name}: {'FAILED' if exit_code else 'passed'} in {time.perf_counter() - start_time:.0f} s",
        *last_lines,
        sep="\n  ",
    )
    return not exit_code


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scene", type=Path)
    parser.add_argument("--output", type=Path, default=Path("out/gpu"), help="log directory (%(default)s)")
    parser.add_argument("--skip", nargs="+", default=[], choices=[*CHECKS, "speed"])
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    checks = [name for name in CHECKS if name not in options.skip]
    with ThreadPoolExecutor(max(1, os.cpu_count() // 2)) as pool:
        results = list(pool.map(lambda name: run_check(name, CHECKS[name], options.output), checks))
    if "speed" not in options.skip:  # runs last, so that the checks do not affect its timings
        command = [sys.executable, "benchmarks/speed.py", options.scene.resolve(), "--device", "cuda"]
        results.append(run_check("speed", command, options.output))
    return not all(results)


if __name__ == "__main__":
    sys.exit(main())
