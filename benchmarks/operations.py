"""Measures the time and memory of each operation and its baselines. Each benchmark returns the metrics with targets."""

import functools
import importlib.util
import os
from unittest import mock

import baselines
import torch
from direct_blur import compile_direct_blur
from timing import measure_kernel_ms, measure_ms, measure_peak_megabytes, measure_pipelined_ms, print_table

import gs_addons as ga
from gs_addons.datasets.loading import load_scene
from gs_addons.engine.editing import apply_edits
from gs_addons.engine.row_state import RowState
from gs_addons.hooks import blur_densifier
from gs_addons.hooks.blur_objective import MAX_BLUR, compute_blur_map_gradient
from gs_addons.hosts import Host
from gs_addons.ops.neighbors import select_most_isolated
from gs_addons.trainer.loop import Trainer
from gs_addons.trainer.settings import TrainerConfig

TARGET_SIZE, TARGET_COUNT = (828, 1256), 3_000_000
IMAGE_SIZES = [(192, 256), TARGET_SIZE, (2160, 3840)]
COUNTS = {"cpu": [10_000, 100_000, 1_000_000, TARGET_COUNT], "cuda": [10_000, 300_000, TARGET_COUNT, 10_000_000]}
ROW_SIZES = {"xyz": 3, "f_dc": 3, "f_rest": 45, "opacity": 1, "scaling": 3, "rotation": 4}
BLUR_MAP_SETTINGS = {
    "cpu": TrainerConfig(addons="sharp", iterations=2000, max_side=320, max_gaussians=24_000, sh_degree=0),
    "cuda": TrainerConfig(addons="sharp", iterations=8000, max_side=1256, max_gaussians=1_000_000, sh_degree=0),
}


def collect_blur_maps(directory, device):
    """Returns blur maps from the last densification interval of a `sharp` run."""
    settings, maps = BLUR_MAP_SETTINGS[device.type], []
    trainer = Trainer(load_scene(directory, settings.max_side).to(device), settings, device)

    def record_blur_map(frame, blur_map, *rest):
        maps[:] = *maps[-5:], MAX_BLUR * blur_map
        return compute_blur_map_gradient(frame, blur_map, *rest)

    with mock.patch.object(blur_densifier, "compute_blur_map_gradient", record_blur_map):
        while trainer.iteration < settings.schedule.densifications[-1]:
            trainer.step()
    return maps


def benchmark_blur(device, scene):
    trained_maps, rows, metrics = collect_blur_maps(scene, device), [], {}
    on_gpu = device.type == "cuda"

    def run_blur(image, sigma, grad_output):
        torch.autograd.grad(ga.ops.variable_blur(image, sigma), sigma, grad_output)

    implementations = {"gs_addons": run_blur, "direct CUDA": compile_direct_blur()} if on_gpu else {}
    for height, width in IMAGE_SIZES:
        image, grad_output = torch.rand(2, 3, height, width, device=device)
        tiled = (m.repeat(height // len(m) + 1, width // m.shape[1] + 1) for m in trained_maps)
        cases = {"trained maps": [m[:height, :width].contiguous() for m in tiled][0 if on_gpu else -1 :]}
        if (height, width) == TARGET_SIZE:
            cases.update({f"σ = {sigma}": [torch.full_like(image[0], sigma)] for sigma in (3, 20)})
        for label, maps in cases.items():

            def run_on_maps(function, image=image, grad_output=grad_output, maps=maps):
                for sigma in maps:
                    function(image, sigma.requires_grad_(), grad_output)

            actions = [functools.partial(run_on_maps, function) for function in implementations.values()]
            kernel_ms = [measure_kernel_ms(action, 4) / len(maps) for action in actions]
            total_ms = [measure_pipelined_ms(action, device, 10) / len(maps) for action in actions]
            with mock.patch.dict(os.environ, GS_ADDONS_BACKEND="torch"):
                fallback_ms = measure_ms(lambda: run_on_maps(run_blur), device, 2) / len(maps)
                memory = measure_peak_megabytes(lambda: run_on_maps(run_blur), device)
            rows.append([f"{width}×{height}, {label}", *kernel_ms, *total_ms, fallback_ms, memory])
            if on_gpu and (height, width) == TARGET_SIZE:
                metrics[f"blur, {label}, ms"] = total_ms[0]
                metrics[f"blur, {label}, kernel time relative to direct CUDA"] = kernel_ms[0] / kernel_ms[1]
                metrics[f"PyTorch fallback, {label}, ms"] = fallback_ms
                metrics[f"PyTorch fallback, {label}, MB"] = memory
    columns = [f"{name}, {scope}" for scope in ("kernels", "from Python") for name in implementations]
    print_table(["blur and its σ gradient, ms", *columns, "PyTorch fallback", "fallback, MB"], rows)
    return metrics


def benchmark_loss(device, _):
    rows, metrics, on_gpu = [], {}, device.type == "cuda"
    implementations = {"gs_addons": ga.ops.photometric_loss, "five convolutions": baselines.compute_reference_loss}
    if on_gpu and importlib.util.find_spec("fused_ssim"):
        implementations["fused-ssim"] = baselines.compute_fused_ssim
        implementations["fused-ssim and L1"] = baselines.compute_fused_loss
    for height, width in IMAGE_SIZES[: 3 if on_gpu else 2]:  # at 4K the baseline takes minutes on a CPU
        image, target = (torch.rand(3, height, width, device=device) for _ in range(2))
        image.requires_grad_()
        actions = [lambda f=f, a=image, b=target: torch.autograd.grad(f(a, b), a) for f in implementations.values()]
        total_ms = [measure_pipelined_ms(action, device) for action in actions]
        rows.append([f"{width}×{height}, from Python", *total_ms])
        if on_gpu:
            rows.append([f"{width}×{height}, kernels", *map(measure_kernel_ms, actions)])
        if (height, width) == TARGET_SIZE and len(implementations) > 2:
            metrics["loss, time relative to fused-ssim"] = total_ms[0] / total_ms[2]
    print_table(["loss and its gradient, ms", *implementations], rows)
    return metrics


def create_stepped_optimizer(count, device, keep_gradients=False):
    tensors = {name: torch.empty(count, size, device=device).uniform_(-1, 1) for name, size in ROW_SIZES.items()}
    groups = [{"name": name, "params": [tensor.requires_grad_()]} for name, tensor in tensors.items()]
    optimizer = torch.optim.Adam(groups, fused=True)
    for tensor in tensors.values():
        tensor.grad = tensor.detach()
    optimizer.step()
    if not keep_gradients:
        optimizer.zero_grad()
    return optimizer


def benchmark_noise(device, _):
    rows, metrics = [], {}
    for count in COUNTS[device.type]:
        optimizer = create_stepped_optimizer(count, device, keep_gradients=True)
        addons = ga.with_hooks(ga.MomentumSGLD(noise=1.0), iterations=100)(optimizer).addons
        references = [baselines.add_reference_noise, *[baselines.add_gsplat_noise] * baselines.has_gsplat(device)]
        actions = [functools.partial(addons._controller.after_update, None, None)]
        actions += [functools.partial(reference, *addons.run.primitives) for reference in references]
        times = [measure_pipelined_ms(action, device, 5) for action in actions]
        rows.append([f"{count:,}", *times, None][:4])
        if count == TARGET_COUNT:
            metrics["MomentumSGLD step, ms"] = times[0]
    print_table(["position step", "MomentumSGLD, three terms, ms", "noise through covariances, ms", "gsplat, ms"], rows)
    return metrics


def benchmark_edits(device, _):
    rows, metrics = [], {}
    for count in COUNTS[device.type]:
        mask = torch.rand(count, device=device) < 0.1
        state, prepare = RowState(count, device), functools.partial(create_stepped_optimizer, count, device)
        split = ga.Split(mask.nonzero()[:, 0], {}, {})
        cases = {
            "prune": (ga.Edit(prune=mask), functools.partial(baselines.prune_rows, keep_mask=~mask)),
            "split": (ga.Edit(split=split), functools.partial(baselines.split_rows, split_mask=mask)),
        }
        for name, (edit, reference) in cases.items():
            actions = lambda optimizer, edit=edit, state=state: apply_edits(Host(optimizer), state, edit), reference
            times = [measure_ms(action, device, 2, prepare) for action in actions]
            memory = [measure_peak_megabytes(action, device, prepare) for action in actions]
            rows.append([f"{name}, {count:,}", times[0], memory[0], times[1], memory[1]])
            if count == TARGET_COUNT:
                metrics[f"{name}, time relative to baseline"] = times[0] / times[1]
                metrics[f"{name}, memory relative to baseline"] = memory[0] / memory[1]
    print_table(["10% of the Gaussians", "gs_addons, ms", "MB", "baseline, ms", "MB"], rows)
    return metrics


def benchmark_neighbors(device, _):
    rows = []
    for count in COUNTS[device.type]:
        points, eligible = torch.randn(count, 3, device=device), torch.ones(count, dtype=torch.bool, device=device)
        action = functools.partial(select_most_isolated, points, eligible, count // 2000)
        rows.append([f"{count:,}", measure_ms(action, device, 1)])
    print_table(["the most isolated 0.05%", "ms"], rows)
    return {}
