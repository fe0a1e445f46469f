"""Timing and reporting, shared by the benchmarks."""

import importlib.metadata
import importlib.util
import itertools
import platform
import statistics
import time

import cpuinfo
import torch


def measure_ms(action, device, repeats=30, prepare=None):
    """Median time of `action` after a warm-up, including launch overhead. `prepare` creates its argument, untimed."""
    times = []
    for _ in range(repeats + 1):
        arguments = [] if prepare is None else [prepare()]
        synchronize_device(device)
        start_time = time.perf_counter()
        action(*arguments)
        synchronize_device(device)
        times.append(1000 * (time.perf_counter() - start_time))
    return statistics.median(times[1:])


def read_clock_ms(device):
    """CPU time on a CPU, which other processes affect less than wall time. On a GPU, wall time after its kernels."""
    synchronize_device(device)
    return 1000 * (time.perf_counter() if device.type == "cuda" else time.process_time())


def measure_cpu_or_gpu_ms(action, device, repeats=5):
    """Median time of `action` after a warm-up, by `read_clock_ms`."""
    readings = [(action(), read_clock_ms(device))[1] for _ in range(repeats + 1)]
    return statistics.median(end - start for start, end in zip(readings, readings[1:]))


def measure_pipelined_ms(action, device, calls=20):
    """Mean time of consecutive calls, so that launches overlap GPU work as in a training loop."""
    if device.type != "cuda":
        return measure_ms(action, device, repeats=2)
    return measure_ms(lambda: [action() for _ in range(calls)], device, repeats=5) / calls


def measure_kernel_ms(action, calls=10):
    """GPU time per call. The GPU sleeps while the calls are queued, which excludes Python overhead."""
    action()
    times = []
    for _ in range(5):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(40_000_000)
        start.record()
        for _ in range(calls):
            action()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / calls)
    return statistics.median(times)


def measure_peak_megabytes(action, device, prepare=None):
    """Peak increase in memory allocated by torch during `action`. `prepare` creates its argument."""
    if device.type == "cuda":
        arguments = [] if prepare is None else [prepare()]
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        action(*arguments)
        return (torch.cuda.max_memory_allocated(device) - before) / 1e6
    # The profiler records a deallocation only if it recorded the allocation.
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        arguments = [] if prepare is None else [prepare()]
        with torch.profiler.record_function("measured"):
            action(*arguments)
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    measured_events = itertools.dropwhile(lambda event: event.name() != "measured", events)
    return max(itertools.accumulate((e.nbytes() for e in measured_events if e.name() == "[memory]"), initial=0)) / 1e6


def synchronize_device(device):
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def describe_machine(device):
    if device.type == "cuda":
        hardware, packages = torch.cuda.get_device_name(device), ["torch"]
    else:
        hardware = f"{cpuinfo.get_cpu_info()['brand_raw']}, {torch.get_num_threads()} threads"
        packages = ["torch", "numba"]
    versions = ", ".join(f"{n} {importlib.metadata.version(n)}" for n in packages if importlib.util.find_spec(n))
    return f"{hardware}; Python {platform.python_version()}, {versions}"


def print_table(header, rows):
    def format_cell(value):
        if isinstance(value, float):
            return f"{value:.3g}" if abs(value) < 100 else f"{value:,.0f}"
        return "" if value is None else str(value)

    for row in itertools.chain([header, ["---"] * len(header)], rows):
        print(f"| {' | '.join(map(format_cell, row))} |", flush=True)
    print()
