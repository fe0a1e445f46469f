"""Two mock GPUs that reject mixed-device operations and device-to-host reads in steady-state iterations.

The code under test takes its CUDA branches. Kernels run on the emulated driver, and compiled extensions on the CPU.
"""

import contextlib
import functools
import importlib.util
import sys
import types

import cuda_standin
import torch
import torch._dynamo  # optimizers import it, and it must see the real torch.cuda

from gs_addons.cuda_emulation import gsplat as gsplat_emulation
from gs_addons.cuda_emulation import install as emulation
from gs_addons.rasterizer import variants
from gs_addons.rasterizer.cpu.cpu_pass import CpuPass

from .placement import DevicePlacementMode, collect_tensors, get_gpu_index, make_device, tag_tensors
from .reads import DeviceReadDetector

# (hooks, Config fields) for tests/trainers/gsplat_example.py, shared by the mock and real GPU tests.
GSPLAT_RUNS = [
    ("sharp+denoise", {"absgrad": True}),
    ("sharp+denoise", {"mcmc": True, "packed": True, "batch_size": 2}),
    ("compact", {"app_opt": True}),
    ("sharp+denoise+compact", {"packed": True, "sparse_grad": True}),
]


class MockGpus:
    def __init__(self, monkeypatch):
        self.reads, self.driver = (
            DeviceReadDetector(monkeypatch),
            cuda_standin.use_driver(monkeypatch, for_cpu_tensors=False),
        )
        self.placement = DevicePlacementMode(self.reads.record_read)
        self.streams = [0, 0]
        for name, replacement in self._make_cuda_functions().items():
            monkeypatch.setattr(torch.cuda, name, replacement)
        monkeypatch.setattr("torch.accelerator.current_accelerator", lambda **_: None)  # Adam's graph capture check
        monkeypatch.setattr(torch, "Generator", self._make_generator_class())
        self._patch_autograd(monkeypatch)
        self._patch_serialization(monkeypatch)
        functions = variants.rasterize_gaussians, self._wrap_extension(variants.rasterize_gaussians)
        monkeypatch.setattr(
            variants, "rasterize_gaussians", lambda s, o, **inputs: functions[o.is_opaque](s, o, **inputs)
        )
        monkeypatch.setattr(gsplat_emulation, "rasterization", self._wrap_extension(gsplat_emulation.rasterization))

    def _get_index(self, device=None):
        return self.placement.parse_gpu_index("cuda" if device is None else device)

    @contextlib.contextmanager
    def _use_device(self, gpu):
        previous_gpu, self.placement.current_gpu = self.placement.current_gpu, gpu
        try:
            yield
        finally:
            self.placement.current_gpu = previous_gpu

    def _make_cuda_functions(self):
        return {
            "is_available": lambda: True,
            "device_count": lambda: 2,
            "current_device": self._get_index,
            "set_device": lambda device: setattr(self.placement, "current_gpu", self._get_index(device)),
            "device": lambda device: self._use_device(self._get_index(device)),
            "device_of": lambda tensor: self._use_device(self._get_index(get_gpu_index(tensor))),
            "current_stream": lambda device=None: types.SimpleNamespace(
                cuda_stream=self.streams[self._get_index(device)]
            ),
            "get_device_name": lambda *_: "mock GPU",
            "get_rng_state": lambda *_: torch.get_rng_state(),
            "set_rng_state": lambda state, *_: torch.set_rng_state(state),
            "manual_seed": torch.default_generator.manual_seed,
            "is_current_stream_capturing": lambda: False,
            "Event": emulation.Event,
            **dict.fromkeys(
                ("synchronize", "empty_cache", "manual_seed_all", "reset_peak_memory_stats"), lambda *_: None
            ),
            **dict.fromkeys(("max_memory_allocated", "memory_allocated", "memory_reserved"), lambda *_: 0),
            "mem_get_info": lambda *_: (80 * 10**9,) * 2,
        }

    def _make_generator_class(self):
        placement, original_class = self.placement, torch.Generator

        class Generator(original_class):
            def __new__(cls, device="cpu"):
                generator = original_class.__new__(cls)
                generator.gpu = placement.parse_gpu_index(device)
                return generator

            def __init__(self, device="cpu"):
                pass

            device = property(lambda self: make_device(self.gpu))

        return Generator

    def _patch_autograd(self, monkeypatch):
        """Autograd calls `Function.backward` outside the torch function mode, with untagged gradients."""
        node_class = torch.autograd.function.BackwardCFunction

        def wrap_backward(apply):
            def run_backward(ctx, *gradients):
                if isinstance(getattr(ctx, "raster_pass", None), CpuPass):
                    return apply(ctx, *gradients)
                with self.placement:
                    return apply(ctx, *tag_tensors(gradients, self.placement.backward_gpu))

            return run_backward

        for name in {"apply", "apply_boxed"} & set(vars(node_class)):
            monkeypatch.setattr(node_class, name, wrap_backward(getattr(node_class, name)))

    def _patch_serialization(self, monkeypatch):
        def get_location_tag(storage):
            return str(make_device(getattr(storage, "gpu", None)))

        def restore_location(storage, location):
            storage.gpu = self.placement.parse_gpu_index(location)
            return storage

        monkeypatch.setattr(torch.serialization, "_package_registry", [(0, get_location_tag, restore_location)])

    def _wrap_extension(self, function):
        """Emulate a compiled extension, which accepts only tensors on the current device."""

        @functools.wraps(function)
        def call_extension(*args, **kwargs):
            gpu, gpus = self.placement.current_gpu, {get_gpu_index(tensor) for tensor in collect_tensors(args, kwargs)}
            assert gpus == {gpu}, f"rasterizer on cuda:{gpu} received tensors on {[*map(make_device, gpus)]}"
            with torch._C.DisableTorchFunction():
                result = function(*args, **kwargs)
                if kwargs.get("absgrad") and result[2]["means2d"].requires_grad:
                    screen = result[2]["means2d"]
                    screen.register_hook(lambda gradient: tag_tensors([screen.absgrad, gradient], gpu)[1])
            return tag_tensors(result, gpu)

        return call_extension


def install_extensions(monkeypatch, variant):
    """Install an emulated Inria rasterizer `variant` with simple-knn, or only gsplat if `variant` is "gsplat"."""
    if variant != "gsplat":
        for name, module in emulation.build_extension_modules(variant).items():
            monkeypatch.setitem(sys.modules, name, module)
    elif importlib.util.find_spec("gsplat"):
        for replacement in gsplat_emulation.list_replacements():
            monkeypatch.setattr(*replacement)


@contextlib.contextmanager
def mock_cuda_devices(monkeypatch):
    gpus = MockGpus(monkeypatch)
    with gpus.placement:
        yield gpus
