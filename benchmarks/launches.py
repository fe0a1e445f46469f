"""Measures Python launch overhead: each operation on tiny CPU tensors, with a mock driver that skips the kernel."""

import dataclasses
import importlib
import statistics
import sys
import time
import timeit
from pathlib import Path

import pytest
import torch
from timing import print_table

from gs_addons import ops
from gs_addons.datasets.demo import demo_scene
from gs_addons.ops.backend import BACKEND_VARIABLE
from gs_addons.ops.langevin import GradientMoments, LangevinParameters, compute_langevin_shift
from gs_addons.rasterizer import cuda
from gs_addons.trainer.loop import Trainer
from gs_addons.trainer.rendering import render_model
from gs_addons.trainer.settings import TrainerConfig

CALL_COUNT = 2000


def benchmark_launches(device, _):
    if device.type == "cuda":
        return {}
    image, sigma, vectors = torch.rand(3, 8, 8), torch.rand(8, 8), torch.rand(8, 3)
    trained_image, trained_sigma = image.clone().requires_grad_(), sigma.clone().requires_grad_()
    step_arguments = (
        vectors,
        torch.rand(8, 4),
        torch.rand(8),
        GradientMoments(*[vectors] * 5),
        None,
        LangevinParameters(*[0.5] * 6),
        1,
    )
    actions = {
        "blur": lambda: ops.variable_blur(image, trained_sigma),
        "error": lambda: ops.photometric_error(trained_image, image),
        "position step": lambda: compute_langevin_shift(*step_arguments),
    }
    rows = []
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(sys, "path", [*sys.path, str(Path(__file__).parents[1] / "tests" / "support")])
        monkeypatch.setenv(BACKEND_VARIABLE, "cuda")
        driver = importlib.import_module("cuda_standin").use_driver(monkeypatch)
        trainer = create_trainer()
        view, read_key_count = trainer.views[0], cuda._start_readback
        composite_actions = {
            "render and its backward pass": lambda: render_model(trainer.model, view).image.backward(
                view.original_image
            ),
            "built-in trainer's iteration, `fast`": trainer.step,
        }
        for name, action in {**actions, **composite_actions}.items():
            driver.runs_kernels, cuda._start_readback = True, read_key_count
            action(), action()  # these run the first-use checks
            driver.runs_kernels, driver.launches = False, 0
            monkeypatch.setattr(cuda, "_start_readback", lambda _: lambda: 1)  # a skipped kernel writes no count
            call_count = CALL_COUNT if name in actions else CALL_COUNT // 40
            seconds = timeit.repeat(action, timer=time.process_time, number=call_count, repeat=5)
            rows.append([name, 1e6 * statistics.median(seconds) / call_count, driver.launches // (5 * call_count)])
    print_table(["call, including validation, output allocation and autograd node", "µs", "gs_addons kernels"], rows)
    return {"Python launch overhead, µs": max(row[1] for row in rows[: len(actions)])}


def create_trainer():
    """With the 150 views from which `fast` adds no jitter, and too many iterations for a timed one to densify."""
    scene = demo_scene(16)
    scene = dataclasses.replace(scene, views=scene.views * (180 // len(scene.views) + 1))
    trainer = Trainer(scene, TrainerConfig("fast", iterations=30_000, max_gaussians=200), torch.device("cpu"))
    for group in trainer.model.optimizer.param_groups:
        group["fused"] = False  # as on a GPU
    return trainer
