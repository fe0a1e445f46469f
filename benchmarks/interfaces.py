"""Times each interface (patch, `run` and decorator), the general adapter and the run record."""

import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from timing import measure_cpu_or_gpu_ms, print_table, read_clock_ms

import gs_addons as ga

BENCHMARK_DIRECTORY = Path(__file__).parent
WORKLOADS = {
    "cpu": [(10_000, 256, 192), (100_000, 480, 360)],
    "cuda": [(10_000, 256, 192), (3_000_000, 1256, 828), (10_000_000, 3840, 2160)],
}
PRESETS = "sharp", "denoise", "compact", "fast"
ADAPTER_COUNTS = 10_000, 3_000_000
CLONE_FRACTION = 0.05


def run_python(*arguments):
    """Returns the stdout and the wall time in seconds."""
    environment = {**os.environ, "PYTHONPATH": str(BENCHMARK_DIRECTORY), "GS_ADDONS_VGG16": "none"}
    start_time = time.perf_counter()
    result = subprocess.run([sys.executable, *map(str, arguments)], env=environment, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(result.stderr)
    return result.stdout, time.perf_counter() - start_time


def benchmark_interfaces(device, _):
    original_script, rows = BENCHMARK_DIRECTORY / "small_trainer.py", []
    with tempfile.TemporaryDirectory() as directory:
        patched_script = shutil.copy(original_script, Path(directory) / "train.py")
        print(f"`gs-addons patch` takes {run_python('-m', 'gs_addons', 'patch', patched_script)[1]:.1f} s\n")
        commands = [patched_script], ["-m", "gs_addons", "run", original_script], [original_script]
        for workload, preset in itertools.product(WORKLOADS[device.type], ("none", *PRESETS)):
            flags = "--addons", preset, "--max_gaussians", workload[0]
            flag_sets = [()] * 3 if preset == "none" else [flags, flags, ("--decorate", preset)]
            row = ["{:,}, {}×{}".format(*workload), f"`{preset}`"]
            for command, extra_flags in zip(commands, flag_sets):
                output, seconds = run_python(*command, *workload, "--device", device, *extra_flags)
                row.append(f"{float(output):.3g} ms, {seconds:.1f} s")
            rows.append(row)
    print_table(["time per iteration, per process", "preset", "patched", "`run`", "decorator or unpatched"], rows)
    return {}


def benchmark_command_line(device, _):
    rows = []
    for preset in ("none", *PRESETS):
        with tempfile.TemporaryDirectory() as directory:
            flags = "--addons", preset, "--iterations", 1000, "--device", device, "--output", directory
            seconds = run_python("-m", "gs_addons", "train", *flags)[1]
            rows.append([f"`{preset}`", json.loads(Path(directory, "metrics.json").read_bytes())["seconds"], seconds])
    print_table(["`gs-addons train --iterations 1000`", "training, s", "process, s"], rows)
    return {}


class ForkModel:
    """Like a fork with its own policy, it replaces its tensors in a method that no adapter wraps. SH degree 0."""

    def __init__(self, count, device):
        sizes = {"xyz": 3, "f_dc": 3, "opacity": 1, "scaling": 3, "rotation": 4}
        tensors = {name: torch.randn(count, size, device=device).requires_grad_() for name, size in sizes.items()}
        self.optimizer = torch.optim.Adam([{"name": name, "params": [tensor]} for name, tensor in tensors.items()])
        self.xyz_gradient_accum, self.denom = torch.rand(count, 1, device=device), torch.ones(count, 1, device=device)

    def step_optimizer(self):
        for group in self.optimizer.param_groups:
            group["params"][0].grad = group["params"][0].detach()
        self.optimizer.step()

    @torch.no_grad()
    def densify_by_rank(self):
        count, device = len(self.denom), self.denom.device
        parents = self.xyz_gradient_accum[:, 0].topk(int(CLONE_FRACTION * count)).indices
        rows = torch.cat([torch.arange(count, device=device), parents])
        for group in self.optimizer.param_groups:
            (old,) = group["params"]
            group["params"] = [old[rows].requires_grad_()]
            state = {key: value[rows] if value.dim() else value for key, value in self.optimizer.state.pop(old).items()}
            self.optimizer.state[group["params"][0]] = state
        self.xyz_gradient_accum, self.denom = self.xyz_gradient_accum[rows], self.denom[rows]


class RowStateHook(ga.Hook):
    def setup(self, run):
        run.rows.declare("value", 0.0)


def _time_fork_iteration(model, addons, iteration, device):
    """Returns the ms inside gs_addons and inside the trainer, which densifies every 100th iteration."""
    start = read_clock_ms(device)
    addons.after_backward(iteration, None, None, None)
    trainer_start = read_clock_ms(device)
    model.step_optimizer() if iteration % 100 else model.densify_by_rank()
    trainer_ms = read_clock_ms(device) - trainer_start
    addons.after_step(iteration)
    return read_clock_ms(device) - start - trainer_ms, trainer_ms


def benchmark_general_adapter(device, _):
    rows = []
    for count, has_budget in itertools.product(ADAPTER_COUNTS, (False, True)):
        model = ForkModel(count, device)
        budget = int(count * (1 + CLONE_FRACTION / 2)) if has_budget else None  # forces a rollback
        addons = ga.attach(model, [RowStateHook()], iterations=30_000, max_gaussians=budget)
        times = [_time_fork_iteration(model, addons, iteration, device) for iteration in range(995, 1001)]
        steps = map(statistics.median, zip(*times[1:-1]))
        rows.append([f"{count:,}", "yes" if has_budget else "no", *steps, *times[-1]])
    columns = "adapter, ms per iteration", "Adam step, ms", "adapter, ms per densification", "fork's densification, ms"
    print_table(["Gaussians", "rollback", *columns], rows)
    return {}


class CountChanger(ga.Hook):
    """Alternately splits and prunes one Gaussian."""

    def __init__(self, every):
        self.every = every

    def after_step(self, run):
        means = run.primitives.means if run.iteration % self.every == 0 else None
        if means is None:
            return None
        rows = torch.arange(len(means), device=means.device)
        return ga.Edit(prune=rows == 0) if len(means) % 2 else ga.Edit(split=ga.Split(rows[:1], {}, {}))


def benchmark_run_record(device, _):
    rows = []
    for iteration_count, every in ((300, 100), (30_000, 100), (30_000, 1)):
        with tempfile.TemporaryDirectory() as directory:
            model = ForkModel(100, device)
            addons = ga.attach(model, [CountChanger(every)], iterations=iteration_count, output_directory=directory)
            start = read_clock_ms(device)
            for iteration in range(1, iteration_count + 1):
                addons.after_backward(iteration, None, None, None)
                addons.after_step(iteration)
            iteration_ms = (read_clock_ms(device) - start) / iteration_count
            times = [
                measure_cpu_or_gpu_ms(f, device) for f in (addons._recorder._write_record, model.optimizer.state_dict)
            ]
            size = Path(directory, "gs_addons_run.json").stat().st_size
        rows.append([f"{iteration_count:,}", every, iteration_ms, *times, size / 1000])
    columns = "gs_addons, ms per iteration", "write, ms", "`state_dict`, ms", "file, kB"
    print_table(["iterations", "count changes every", *columns], rows)
    return {}
