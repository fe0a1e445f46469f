"""Measures Python launch overhead: each operation on tiny CPU tensors, with a mock driver that skips the kernel."""

import importlib
import statistics
import sys
import timeit
from pathlib import Path

import pytest
import torch
from timing import print_table

from gs_addons import ops
from gs_addons.ops.langevin import GradientMoments, LangevinParameters, compute_langevin_shift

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
        driver = importlib.import_module("cuda_standin").use_driver(monkeypatch)
        for name, action in actions.items():
            driver.runs_kernels = True
            action()  # runs the first-use parity test
            driver.runs_kernels = False
            rows.append(
                [name, 1e6 * statistics.median(timeit.repeat(action, number=CALL_COUNT, repeat=5)) / CALL_COUNT]
            )
    print_table(["call, including validation, output allocation and autograd node", "µs"], rows)
    return {"Python launch overhead, µs": max(row[1] for row in rows)}
