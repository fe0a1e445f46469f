"""Measures the per-iteration overhead of each preset, relative to the baseline trainer at the same Gaussian count.

Hook time is measured inside the iterations, because the difference between two runs is smaller than their noise. On a
GPU it is measured with CUDA events, which do not block the CPU.
"""

import functools
import time

import torch
from timing import measure_cpu_or_gpu_ms, measure_ms, measure_peak_megabytes, print_table, synchronize_device
from workload import create_model, create_views

import gs_addons as ga
from gs_addons.core.planning import get_step_count
from gs_addons.core.scores import compute_detail_scores, compute_fisher_trace, compute_removal_scores
from gs_addons.hooks.presets import resolve_hooks
from gs_addons.hosts import wrap_method
from gs_addons.trainer.rendering import render_model

TARGET_WORKLOAD = 3_000_000, 1256, 828
WORKLOADS = {
    "cpu": [(10_000, 256, 192), (100_000, 256, 192), (100_000, 1256, 828)],
    "cuda": [(10_000, 256, 192), (10_000, 3840, 2160), (300_000, 1256, 828), TARGET_WORKLOAD, (10_000_000, 3840, 2160)],
}
FIRST_TIMED_ITERATION = 900


class Stopwatch:
    def __init__(self, device):
        self._on_gpu, self._intervals = device.type == "cuda", []

    def _record_time(self):
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def time_call(self, action, *arguments):
        start = self._record_time()
        result = action(*arguments)
        self._intervals.append((start, self._record_time()))
        return result

    def get_total_ms(self):
        return sum(start.elapsed_time(end) if self._on_gpu else 1000 * (end - start) for start, end in self._intervals)


class TrainerHarness:
    """`max_gaussians` equals the initial count, so every preset is timed at the same model size."""

    def __init__(self, addons, workload, device):
        gaussian_count, width, height = workload
        self.model, self.views = create_model(gaussian_count, device), create_views(width, height, device)
        hooks = resolve_hooks(addons)
        self.addons = ga.attach(
            self.model, hooks, iterations=get_step_count(hooks), views=self.views,
            max_gaussians=gaussian_count, render=lambda view: render_model(self.model, view).image,
        )  # fmt: skip
        self.schedule = self.addons.run.schedule

    def run_iterations(self, iterations):
        model = self.model
        for iteration in iterations:
            view = self.views[iteration % len(self.views)]
            rendered, target = render_model(model, view), view.original_image
            ga.ops.photometric_loss(rendered.image, target).backward()
            self.addons.after_backward(iteration, view, rendered.image, target)
            with torch.no_grad():
                model.add_densification_stats(rendered.screen_points, rendered.radii)
                if iteration % 100 == 0:
                    model.densify_and_prune(2e-4, False)
            model.optimizer.step()
            model.optimizer.zero_grad(set_to_none=True)
            self.addons.after_step(iteration)
        return self


def _measure_memory(addons, workload, device):
    iterations = range(1498, 1502)  # includes one densification with every preset's interval
    return measure_peak_megabytes(lambda: TrainerHarness(addons, workload, device).run_iterations(iterations), device)


def _measure_times(addons, workload, device):
    """Returns trainer and hook ms per iteration over one densification interval."""
    harness, hook_timer = TrainerHarness(addons, workload, device), Stopwatch(device)
    start, interval = harness.schedule.get_next_densification(FIRST_TIMED_ITERATION), harness.schedule.interval
    harness.run_iterations([start])
    for stage in ("begin_iteration", "before_densify", "choose", "after_update", "end_iteration"):
        wrap_method(harness.addons._controller, stage, hook_timer.time_call)
    total_timer = Stopwatch(device)
    total_timer.time_call(harness.run_iterations, range(start + 1, start + 1 + interval))
    synchronize_device(device)
    hook_ms = hook_timer.get_total_ms() / interval
    return total_timer.get_total_ms() / interval - hook_ms, hook_ms


def benchmark_presets(device, _):
    rows, metrics = [], {}
    create_model(1, device)  # caches the scene, to exclude it from the first run's memory
    for workload in WORKLOADS[device.type]:
        baseline_memory = _measure_memory("none", workload, device)
        for addons in ("sharp", "denoise", "compact", "fast"):
            memory_ratio = _measure_memory(addons, workload, device) / baseline_memory
            trainer_ms, hook_ms = _measure_times(addons, workload, device)
            name, overhead = "{:,}, {}×{}".format(*workload), hook_ms / trainer_ms
            rows.append([name, f"`{addons}`", trainer_ms, hook_ms, f"{overhead:.1%}", f"{memory_ratio - 1:+.1%}"])
            if workload == TARGET_WORKLOAD:
                metrics[f"{addons}, ms"], metrics[f"{addons}, fraction of iteration time"] = hook_ms, overhead
                metrics[f"{addons}, peak memory relative to baseline"] = memory_ratio
    print_table(["Gaussians, image size", "preset", "trainer, ms", "hooks, ms", "overhead", "peak memory"], rows)
    return metrics


def benchmark_scoring(device, _):
    rows, metrics = [], {}
    for workload in WORKLOADS[device.type]:
        harness = TrainerHarness([ga.FisherPruner()], workload, device)

        def run_plain_passes(harness=harness):
            for view in harness.views:
                harness.model.optimizer.zero_grad(set_to_none=True)
                render_model(harness.model, view).image.sum().backward()

        scores = (
            torch.no_grad()(functools.partial(score, harness.addons.run))
            for score in (compute_removal_scores, compute_detail_scores, compute_fisher_trace)
        )
        times = [measure_ms(action, device, 2) / len(harness.views) for action in (run_plain_passes, *scores)]
        rows.append(["{:,}, {}×{}".format(*workload), *times])
        if workload == TARGET_WORKLOAD:
            metrics["Fisher pass, time relative to a plain pass"] = max(times[1], times[3]) / times[0]
    print_table(["ms per view", "forward and backward", "removal score", "detail score", "trace"], rows)
    return metrics


def benchmark_signals(device, _):
    rows = []
    for workload in WORKLOADS[device.type]:
        harness = TrainerHarness([ga.Hook()], workload, device)
        view, renderer = harness.views[0], harness.addons.run.renderer

        def run_plain_pass(model=harness.model, view=view):
            model.optimizer.zero_grad(set_to_none=True)
            render_model(model, view).image.sum().backward()

        with torch.no_grad():
            frame = harness.addons.run.frame(view)
        signals = [(renderer.render, view), (renderer.render_depth, view)]
        signals += [(renderer.compute_error_sums, frame, dssim_weight) for dssim_weight in (0, 1)]
        actions = run_plain_pass, *(torch.no_grad()(functools.partial(*signal)) for signal in signals)
        rows.append(["{:,}, {}×{}".format(*workload), *(measure_cpu_or_gpu_ms(action, device) for action in actions)])
    print_table(["ms per view", "forward and backward", "forward", "depth", "L1 sums", "D-SSIM sums"], rows)
    return {}
