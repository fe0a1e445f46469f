"""Times the rasterizer's forward and backward pass beside the peers that are installed, on a scene trained with `fast`.

The peers are Faster-GS's FasterGSCudaBackend and Inria's accelerated diff_gaussian_rasterization.
"""

import functools
import importlib
import importlib.util
import math

import torch
import torch.nn.functional as F
from timing import measure_pipelined_ms, print_table, read_clock_ms

from gs_addons import rasterizer
from gs_addons.core.planning import get_step_count
from gs_addons.datasets.loading import load_scene
from gs_addons.datasets.views import View, sample_evenly
from gs_addons.evaluation.lpips import load_lpips
from gs_addons.evaluation.metrics import format_metrics
from gs_addons.hooks.presets import preset
from gs_addons.trainer.job import evaluate_model
from gs_addons.trainer.loop import Trainer
from gs_addons.trainer.settings import TrainerConfig

VIEW_COUNT = 8


def prepare_drop_in(module, values):
    """Return the leaves, and a function that renders a view from them."""
    leaves = {
        "means3D": values["xyz"], "means2D": torch.zeros_like(values["xyz"]), "opacities": values["opacity"].sigmoid(),
        "dc": values["f_dc"], "shs": values["f_rest"], "scales": values["scaling"].exp(),
        "rotations": F.normalize(values["rotation"]),
    }  # fmt: skip
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in leaves.items()}
    background = values["xyz"].new_zeros(3)

    def render_view(view):
        settings = module.GaussianRasterizationSettings(
            view.image_height, view.image_width, view.tan_x, view.tan_y, background, 1.0, view.world_view_transform,
            view.full_proj_transform, 3, view.camera_center, False, False, False,
        )  # fmt: skip
        return module.GaussianRasterizer(settings)(**leaves)[0]

    return list(leaves.values()), render_view


def prepare_faster_gs(module, values):
    names = "xyz", "scaling", "rotation", "opacity", "f_dc", "f_rest"
    leaves = [values[name].detach().requires_grad_() for name in names]
    background, statistics = leaves[0].new_zeros(3), leaves[0].new_zeros(2, len(leaves[0]))

    def render_view(view):
        width, height = view.size
        intrinsics = width / 2 / view.tan_x, height / 2 / view.tan_y, width / 2, height / 2
        camera = view.world_to_camera, view.camera_center, background, 16, width, height, *intrinsics
        return module.diff_rasterize(*leaves, statistics, module.RasterizerSettings(*camera, 0.2, 1e4, False))

    return leaves, render_view


PEERS = {
    "Faster-GS": ("FasterGSCudaBackend.torch_bindings.rasterization", prepare_faster_gs),
    "Inria, accelerated": ("diff_gaussian_rasterization", prepare_drop_in),
}


def resize_view(view, width):
    factor = width / view.image_width
    intrinsics = view.intrinsics * view.intrinsics.new_tensor([[factor], [factor], [1]])
    return View("", view.world_to_camera, intrinsics, view.pixels, (width, round(factor * view.image_height)))


def resample_model(values, row_count):
    """Sample rows, and scale them to keep the covered area."""
    generator, old_count = torch.Generator().manual_seed(0), len(values["xyz"])
    rows = torch.randint(old_count, (row_count,), generator=generator).to(values["xyz"].device)
    values = {name: tensor[rows] for name, tensor in values.items()}
    values["xyz"] += values["scaling"].exp().amin(1, True) * torch.randn(row_count, 3, generator=generator).to(
        rows.device
    )
    values["scaling"] += 0.5 * math.log(old_count / row_count)
    return values


def measure_pass_ms(leaves, render_view, views):
    gradient = torch.rand_like(render_view(views[0])) - 0.5

    def run_passes():
        for view in views:
            torch.autograd.grad(render_view(view), leaves, gradient)

    return measure_pipelined_ms(run_passes, gradient.device, calls=2) / len(views)


def benchmark_rasterizer(device, scene_directory):
    is_gpu = device.type == "cuda"
    scene = load_scene(scene_directory, 1600 if is_gpu else 200).to(device)
    iterations = get_step_count(preset("fast"), view_count=len(scene.views)) if is_gpu else 100
    trainer, start_ms = Trainer(scene, TrainerConfig("fast", iterations=iterations), device), read_clock_ms(device)
    initial = {name: tensor.detach().clone() for name, tensor in trainer.model.parameters.items()}
    for _ in range(iterations):
        trainer.step()
    metrics = {"built-in trainer, fast, s": (read_clock_ms(device) - start_ms) / 1000}
    quality = format_metrics(evaluate_model(trainer.model, scene.test_views, load_lpips(device)))
    print(f"`fast`: {quality}, {len(trainer.model):,} Gaussians, {metrics['built-in trainer, fast, s']:.1f} s\n")

    trained = {name: tensor.detach() for name, tensor in trainer.model.parameters.items()}
    width = scene.views[0].image_width
    cases = {"trained": (trained, width), "initial": (initial, width), "small": (resample_model(trained, 20_000), 320)}
    renderers = {"gs_addons": functools.partial(prepare_drop_in, rasterizer)}
    if is_gpu:
        cases.update({"4K": (trained, 3840), "large": (resample_model(trained, 10_000_000), width)})
        for name, (module, prepare) in PEERS.items():
            if importlib.util.find_spec(module.partition(".")[0]):
                renderers[name] = functools.partial(prepare, importlib.import_module(module))
    rows = []
    for case, (values, width) in cases.items():
        views = [resize_view(view, width) for view in sample_evenly(scene.views, VIEW_COUNT)]
        times = {name: measure_pass_ms(*prepare(values), views) for name, prepare in renderers.items()}
        rows.append([case, f"{len(values['xyz']):,}", "{}×{}".format(*views[0].size), *times.values()])
        if "Faster-GS" in times:
            metrics[f"rasterizer, {case}, time relative to Faster-GS"] = times["gs_addons"] / times["Faster-GS"]
    print_table(["forward and backward, ms", "Gaussians", "image size", *renderers], rows)
    return metrics
