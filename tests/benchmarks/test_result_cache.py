"""The cache key of benchmarks/full_length.py."""

import importlib
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("pycolmap")
cpuinfo = pytest.importorskip("cpuinfo")

from gs_addons.report import fingerprints

ROOT = Path(__file__).parents[2]
FINISHED_METRICS = {"settings": {}, "peak_gaussians": 1, "psnr": 20, "lpips": None}
RUN_SETTINGS = {("case", "none"): {}, ("case", "sharp"): {"addons": "sharp"}}


@pytest.fixture
def run_benchmark(monkeypatch, tmp_path):
    """Copies the hashed sources to `tmp_path`. Returns a function that runs the benchmark and counts cache misses."""
    monkeypatch.syspath_prepend(str(ROOT / "benchmarks"))
    result_cache, full_length = map(importlib.import_module, ("result_cache", "full_length"))
    copies = [
        shutil.copytree(directory, tmp_path / directory.name, ignore=shutil.ignore_patterns("__pycache__"))
        for directory in (*fingerprints.LIBRARY_DIRECTORIES, result_cache.SOURCE_DIRECTORY)
    ]

    def count_cache_misses(device="cpu", scenes="scenes", iterations=10):
        fingerprints._hash_library.cache_clear()
        options = SimpleNamespace(
            results=tmp_path, scenes=Path(scenes), seeds=1, iterations=iterations, device=device, threads=1
        )
        pending = [job for job in full_length.plan_jobs(options, {"case": None}, RUN_SETTINGS) if job.train]
        for job in pending:
            job.directory.mkdir(parents=True)
            (job.directory / "metrics.json").write_text(json.dumps(FINISHED_METRICS))
        return len(pending)

    monkeypatch.setattr(result_cache, "SOURCE_DIRECTORY", copies.pop())
    monkeypatch.setattr(fingerprints, "LIBRARY_DIRECTORIES", copies)
    monkeypatch.setattr(full_length, "choose_device", torch.device)
    monkeypatch.setattr(cpuinfo, "get_cpu_info", lambda: {"brand_raw": "CPU A"})
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "GPU A")
    monkeypatch.delenv("GS_ADDONS_BACKEND", raising=False)
    assert count_cache_misses() == len(RUN_SETTINGS)
    return count_cache_misses


def test_cache_ignores_generated_files(run_benchmark, tmp_path):
    for name in ("gs_addons/module.pyc", "gs_addons/numba.nbi", "benchmarks/result.json"):
        (tmp_path / name).touch()
    assert run_benchmark() == 0


@pytest.mark.parametrize(
    "pattern",
    [
        *(f"gs_addons/{name}/*.py" for name in ("core", "engine", "hooks", "ops", "hosts", "trainer", "cpu")),
        "gs_addons/*.py", "kernels/*.py", "kernels/*.cu", "kernels/*.cuh", "kernels/ptx/*.ptx", "patches/*.py",
        "benchmarks/downscaled_scenes.py", "benchmarks/full_length.py",
    ],
)  # fmt: skip
def test_source_change_invalidates_baseline_and_preset_runs(run_benchmark, tmp_path, pattern):
    path = max(tmp_path.glob(pattern))
    path.write_bytes(path.read_bytes() + b"\n")
    assert run_benchmark() == len(RUN_SETTINGS)


def test_new_nested_module_invalidates_cache(run_benchmark, tmp_path):
    (tmp_path / "gs_addons/hooks/nested").mkdir()
    (tmp_path / "gs_addons/hooks/nested/module.py").touch()
    assert run_benchmark() == len(RUN_SETTINGS)


def test_device_change_invalidates_cache(run_benchmark, monkeypatch):
    assert run_benchmark("cuda") == len(RUN_SETTINGS)
    assert run_benchmark("cuda") == run_benchmark("cpu") == 0
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "GPU B")
    monkeypatch.setattr(cpuinfo, "get_cpu_info", lambda: {"brand_raw": "CPU B"})
    assert run_benchmark("cuda") == run_benchmark("cpu") == len(RUN_SETTINGS)


def test_backend_scene_and_settings_changes_invalidate_cache(run_benchmark, monkeypatch):
    assert run_benchmark(scenes="other") == run_benchmark(iterations=20) == len(RUN_SETTINGS)
    monkeypatch.setenv("GS_ADDONS_BACKEND", "torch")
    assert run_benchmark() == len(RUN_SETTINGS)
