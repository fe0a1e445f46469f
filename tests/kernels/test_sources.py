"""Tests of the CUDA sources that need no GPU: their PTX, and their memory accesses under AddressSanitizer."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cuda_standin
import pytest
import torch
from gs_addons.kernels import blur, build, launcher

from gs_addons.ops import backend

TESTS_DIRECTORY = Path(__file__).parents[1]
parametrize_sources = pytest.mark.parametrize("source", build.SOURCES, ids=lambda source: source.stem)


def get_ptx_path(source):
    return launcher.PTX_DIRECTORY / f"{source.stem}.ptx"


@parametrize_sources
def test_packaged_ptx_matches_source(source):
    cuda_standin.find_wheel_directory("cuda_nvrtc")
    with ThreadPoolExecutor(1) as pool:  # NVRTC sets its thread's locale to ASCII, which would affect later tests
        ptx = pool.submit(build.compile_to_ptx, source).result()
    is_current = ptx == get_ptx_path(source).read_text("ascii")
    assert is_current, "run python -m gs_addons.kernels.build"


@parametrize_sources
@pytest.mark.parametrize("architecture", [61, 75, 86, 90, 120])
def test_ptx_assembles_without_spills(source, architecture):
    command = [cuda_standin.find_wheel_directory("cuda_nvcc") / "bin" / "ptxas", "-v", f"-arch=sm_{architecture}"]
    report = subprocess.run(
        [*command, get_ptx_path(source), "-o", "/dev/null"], capture_output=True, text=True, check=True
    )
    local_bytes = re.findall(
        r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads", report.stderr
    )
    assert len(local_bytes) == get_ptx_path(source).read_text().count(".entry ")
    # The occupancy limits of `sort_tiles` and `project_backward_general` are tuned for later GPUs.
    spilling_count = int(architecture == 61 and source.stem in ("binning", "projection"))
    assert sum(counts != ("0", "0", "0") for counts in local_bytes) <= spilling_count


def run_with_sanitizer(*arguments):
    cuda_standin.build_driver(sanitized=True)
    environment = {
        **cuda_standin.make_sanitizer_environment(),
        "CUDA_VISIBLE_DEVICES": "",
        "PYTHONPATH": str(TESTS_DIRECTORY / "support"),
    }
    return subprocess.run(
        [sys.executable, *arguments], cwd=TESTS_DIRECTORY, env=environment, capture_output=True, text=True
    )


def test_operation_tests_pass_under_address_sanitizer():
    selection = "-k", "shuffled and not (thin or layout)", "ops", "rasterizer/test_rasterizer.py"
    result = run_with_sanitizer("-m", "pytest", "-qs", "-p", "no:cacheprovider", *selection)
    assert result.returncode == 0 and "skipped" not in result.stdout, result.stdout[-3000:] + result.stderr[-3000:]


@pytest.mark.parametrize(
    ("change", "report"),
    [
        (("if (index >= count) return;", "if (index > count) return;"), "heap-buffer-overflow"),
        (("if (threadIdx.x >= SSIM_TILE_X ||", "if (threadIdx.x > SSIM_TILE_X ||"), "index 128 out of bounds"),
    ],
    ids=["global", "shared"],
)
def test_sanitizer_detects_injected_out_of_bounds_index(change, report):
    code = (
        "import cuda_standin, pytest, torch; from gs_addons.ops import backend\n"
        f"cuda_standin.use_driver(pytest.MonkeyPatch(), {cuda_standin.build_driver([change], sanitized=True)!r})\n"
        "[operation.get_kernel_error(torch.device('cpu')) for operation in backend.OPERATIONS]"
    )
    result = run_with_sanitizer("-c", code)
    assert result.returncode and report in result.stderr and ".cu:" in result.stderr


def test_emulated_built_ins_keep_float_operands(tmp_path):
    source = (
        '#include "device.h"\n'
        "Index threadIdx;\n"
        "int exchange_bits(unsigned, int bits, int, int) { return bits; }\n"
        "int main() { return __shfl_xor_sync(~0u, 0.5f, 1) + min(0.25f, 2) + max(NAN, 1.5f) != 2.25f; }"
    )
    command = ["g++", "-std=c++17", f"-I{cuda_standin.SOURCE_DIRECTORY}", "-x", "c++", "-", "-o", tmp_path / "main"]
    subprocess.run(command, input=source.encode(), check=True)
    assert subprocess.run([tmp_path / "main"]).returncode == 0


def find_failing_operations(monkeypatch, changes=()):
    """Return the names of the operations whose parity test fails under any thread order."""
    names = set()
    for order in range(len(cuda_standin.THREAD_ORDERS)):
        cuda_standin.use_driver(monkeypatch, cuda_standin.build_driver(changes)).order = order
        names |= {operation.name for operation in backend.OPERATIONS if operation.get_kernel_error(torch.device("cpu"))}
    return names


@pytest.mark.parametrize(
    ("preceding_code", "operations"),
    [
        ("if (lane == 0) warp_radii[warp] = pixels.warp_radius;\n    ", {"gather_blur"}),
        ("step, steps, right};\n            ", {"gather_blur"}),
        ("= y_sums[row].data[k];\n    ", {"compute_error_map", "compute_error_gradient"}),
        ("width, read_pixel, write_pixel);\n        ", {"compute_error_map"}),
    ],
    ids=["before a read", "between stages", "in both passes", "before a rewrite"],
)
def test_parity_test_detects_injected_missing_barrier(monkeypatch, preceding_code, operations):
    assert find_failing_operations(monkeypatch, [(f"{preceding_code}__syncthreads();", preceding_code)]) == operations


@pytest.mark.parametrize(
    ("code", "report"),
    [("if (lane) __syncthreads();", "divergent block"), ("if (lane) reduce_warp_max(0);", "divergent warp")],
)
def test_parity_test_detects_injected_divergent_synchronization(monkeypatch, caplog, code, report):
    assert find_failing_operations(monkeypatch, [("if (lane == 0)", f"{code} if (lane == 0)")]) == {"gather_blur"}
    assert report in caplog.text


def test_parity_test_detects_swapped_arguments(monkeypatch):
    assert not find_failing_operations(monkeypatch)
    monkeypatch.setattr(blur, "launch_kernel", lambda *args: launcher.launch_kernel(*args[:-2], args[-1], args[-2]))
    monkeypatch.setattr(backend, "OPERATIONS", [o for o in backend.OPERATIONS if o.name != "compute_sigma_gradient"])
    assert find_failing_operations(monkeypatch) == {"gather_blur", "scatter_blur"}
