import os

if "PYTEST_XDIST_WORKER" in os.environ:  # xdist workers share the cores; torch reads this at import
    os.environ.setdefault("OMP_NUM_THREADS", "1")

import cuda_standin
import pytest
import torch
from hypothesis import HealthCheck, settings

HAS_GPU = torch.cuda.is_available()
KERNEL_BACKENDS = ["cuda"] if HAS_GPU else [f"cuda-{order}" for order in cuda_standin.THREAD_ORDERS]
os.environ.setdefault("GS_ADDONS_VGG16", "none")

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


@pytest.fixture
def device():
    return torch.device("cuda" if HAS_GPU else "cpu")


@pytest.fixture(params=KERNEL_BACKENDS)
def kernels(request, monkeypatch):
    """Force the CUDA kernels: on the GPU if there is one, else on the emulated driver with each thread order."""
    select_backend(monkeypatch, request.param)


@pytest.fixture(params=["torch", *KERNEL_BACKENDS])
def backend(request, monkeypatch):
    """Parametrize over the PyTorch fallback and the CUDA kernels."""
    select_backend(monkeypatch, request.param)


def select_backend(monkeypatch, backend_id):
    name, _, order = backend_id.partition("-")
    monkeypatch.setenv("GS_ADDONS_BACKEND", name)
    if order:
        cuda_standin.use_driver(monkeypatch).order = cuda_standin.THREAD_ORDERS.index(order)


@pytest.fixture(autouse=True)
def seed_rng():
    torch.manual_seed(0)
