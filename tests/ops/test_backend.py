import math
import subprocess
import sys
import threading

import pytest
import torch
from cuda_standin import use_driver
from gs_addons.kernels import driver, launcher
from hypothesis import given, settings
from hypothesis import strategies as st

from gs_addons import AddonsError
from gs_addons.cli import main
from gs_addons.ops import backend, blur_fallback, photometric_error, photometric_loss, variable_blur
from gs_addons.ops.langevin import GradientMoments, LangevinParameters, compute_langevin_shift

LANGEVIN_PARAMETERS = LangevinParameters(
    drift=0.3, denoise=2.0, noise=0, noise_limit=1, variance_correction=0.5, eps=1e-15
)
UNSUPPORTED_PTX, OUT_OF_MEMORY = 222, 2


def run_operations():
    image, sigma = torch.rand(3, 9, 9, requires_grad=True), torch.ones(9, 9, requires_grad=True)
    photometric_loss(variable_blur(image, sigma), torch.rand(3, 9, 9)).backward()
    compute_langevin_shift(torch.zeros(2, 3), torch.ones(2, 4), torch.zeros(2), None, None, LANGEVIN_PARAMETERS, 0)
    assert torch.allclose(variable_blur(torch.ones(1, 4, 4), torch.ones(4, 4)), torch.ones(1, 4, 4))


def get_doctor_kernel_line(capsys):
    assert main(["doctor"]) == 0
    return next(line for line in capsys.readouterr().out.splitlines() if line.startswith("kernels"))


def test_parity_test_runs_once_and_preserves_global_rng(monkeypatch, caplog):
    controls, rng_state = use_driver(monkeypatch), torch.get_rng_state()
    assert [operation.get_kernel_error(torch.device("cpu")) for operation in backend.OPERATIONS] == [None] * 8
    assert torch.equal(torch.get_rng_state(), rng_state)
    controls.launches = 0
    run_operations()
    assert controls.launches == 7 and not caplog.text


@pytest.mark.parametrize(
    ("status", "cause"),
    [(None, "cannot load the NVIDIA driver"), (UNSUPPORTED_PTX, "unsupported toolchain"), (OUT_OF_MEMORY, "of memory")],
)
def test_driver_failure_warns_once_and_falls_back(monkeypatch, caplog, capsys, status, cause):
    controls = use_driver(monkeypatch)
    if status is None:
        monkeypatch.setattr(driver, "LIBRARY", "libcuda.so.absent")
    else:
        controls.load_status = status
    run_operations()
    run_operations()
    (warning,) = caplog.messages
    assert cause in warning and "slower PyTorch fallback" in warning and not controls.launches
    assert "PyTorch fallback, because" in get_doctor_kernel_line(capsys)
    monkeypatch.setenv("GS_ADDONS_BACKEND", "cuda")
    with pytest.raises(AddonsError, match=cause):
        run_operations()


@pytest.mark.parametrize("error_factor", [1.01, math.nan])
def test_only_mismatching_kernel_falls_back(monkeypatch, caplog, capsys, error_factor):
    controls, kernel = use_driver(monkeypatch), blur_fallback.gather_blur._kernel
    monkeypatch.setattr(blur_fallback.gather_blur, "_kernel", lambda image, *rest: kernel(image * error_factor, *rest))
    run_operations()
    controls.launches = 0
    run_operations()
    (warning,) = caplog.messages
    assert "gather_blur differs from its PyTorch fallback" in warning and controls.launches == 5
    assert "PyTorch fallback for gather_blur and CUDA for the rest" in get_doctor_kernel_line(capsys)


def test_doctor_reports_active_backend(monkeypatch, capsys):
    assert ("all 7 agree" if torch.cuda.is_available() else "need an NVIDIA GPU") in get_doctor_kernel_line(capsys)
    monkeypatch.setenv("GS_ADDONS_BACKEND", "torch")
    assert "GS_ADDONS_BACKEND requests it" in get_doctor_kernel_line(capsys)


def test_parity_test_suspends_deterministic_algorithms(monkeypatch):
    use_driver(monkeypatch)
    deterministic_flags, bmm = [], torch.bmm
    monkeypatch.setattr(
        torch, "bmm", lambda a, b: deterministic_flags.append(torch.are_deterministic_algorithms_enabled()) or bmm(a, b)
    )
    torch.use_deterministic_algorithms(True)
    try:
        variable_blur(torch.ones(1, 4, 4), torch.ones(4, 4))
        assert deterministic_flags and not any(deterministic_flags) and torch.are_deterministic_algorithms_enabled()
    finally:
        torch.use_deterministic_algorithms(False)


def test_dssim_weight_accepts_tensor(kernels, device):
    a, b = torch.rand(2, 1, 5, 5, device=device)
    assert torch.equal(
        photometric_error(a, b, None, torch.tensor(0.5, device=device)), photometric_error(a, b, None, 0.5)
    )


def test_rocm_device_uses_fallback(monkeypatch):
    assert backend.has_driver(torch.device("cuda", 0))
    monkeypatch.setattr(torch.version, "hip", "6.2")
    assert not backend.has_driver(torch.device("cuda", 0))


def test_unknown_backend_is_rejected(monkeypatch):
    monkeypatch.setenv("GS_ADDONS_BACKEND", "triton")
    with pytest.raises(AddonsError, match="auto, cuda or torch, not 'triton'"):
        variable_blur(torch.ones(1, 4, 4), torch.ones(4, 4))


def test_launch_from_new_thread_leaves_no_current_context(kernels, device):
    image, sigma, results = torch.rand(3, 8, 8, device=device), torch.ones(8, 8, device=device), []
    expected = variable_blur(image, sigma)
    blurred, current = torch.empty_like(image), driver.c_void_p(1)

    def launch_without_torch():
        launcher.launch_kernel("blur", "blur_gather", (1, 1), image, sigma, None, blurred, None, None, 3, 8, 8)
        results.append(driver.ctypes.CDLL(driver.LIBRARY).cuCtxGetCurrent(driver.byref(current)))

    thread = threading.Thread(target=launch_without_torch)
    thread.start()
    thread.join()
    assert results == [0] and current.value is None and torch.equal(blurred, expected)


def run_both_backends(function, *tensors):
    """Yield the result and gradients of the kernels that the fixture selected, then those of the PyTorch fallback."""
    for name in ("cuda", "torch"):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("GS_ADDONS_BACKEND", name)
            inputs = [tensor.detach().requires_grad_() for tensor in tensors]
            result = function(*inputs)
            grad_output = torch.linspace(-1, 2, result.numel(), device=result.device).view(result.shape)
            yield [result, *(torch.autograd.grad(result, inputs, grad_output) if result.requires_grad else ())]


def assert_backends_match(function, *tensors):
    for actual, expected in zip(*run_both_backends(function, *tensors)):
        tolerance = max(2e-4, 2 * torch.finfo(actual.dtype).eps) * float(
            expected.detach().float().nan_to_num(0).abs().sum().clamp(0, 5)
        )
        torch.testing.assert_close(actual.float(), expected.float(), rtol=2e-3, atol=tolerance + 1e-5, equal_nan=True)


SPECIAL_VALUES = st.sampled_from([None, math.nan, math.inf, -math.inf, 0.0])
EDGE_CASE_INPUTS = {
    "dtype": st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
    "value": SPECIAL_VALUES,
    "seed": st.integers(0, 99),
}
SHAPES = st.tuples(st.integers(1, 4), st.sampled_from([1, 2, 17, 35]), st.sampled_from([1, 3, 33, 121]))


def make_edge_case(tensor, dtype, value, device):
    """Return `tensor` as a strided, misaligned tensor of `dtype`, with `value` at a random index."""
    if value is not None and tensor.numel():
        tensor.view(-1)[torch.randint(tensor.numel(), (1,))] = value
    return torch.stack([tensor, tensor], -1).to(device, dtype)[..., 1]


@settings(max_examples=15)
@given(shape=SHAPES, masked=st.booleans(), sigma_value=SPECIAL_VALUES, **EDGE_CASE_INPUTS)
def test_blur_kernel_matches_fallback_on_edge_cases(kernels, device, shape, masked, sigma_value, dtype, value, seed):
    torch.manual_seed(seed)
    image, sigma = (
        make_edge_case(torch.rand(shape), dtype, value, device),
        make_edge_case(3 * torch.rand(shape[1:]), dtype, sigma_value, device),
    )
    mask = make_edge_case((torch.rand(shape[1:]) - 0.3).clamp(min=0), dtype, None, device) if masked else None
    assert_backends_match(lambda image, sigma: variable_blur(image, sigma, mask), image, sigma)


@settings(max_examples=15)
@given(shape=SHAPES, **EDGE_CASE_INPUTS)
def test_photometric_kernel_matches_fallback_on_edge_cases(kernels, device, shape, dtype, value, seed):
    torch.manual_seed(seed)
    assert_backends_match(
        photometric_error,
        make_edge_case(torch.rand(shape), dtype, value, device),
        make_edge_case(torch.rand(shape), dtype, 0, device),
    )


@settings(max_examples=25)
@given(count=st.sampled_from([0, 1, 300]), **EDGE_CASE_INPUTS)
def test_langevin_kernel_matches_fallback_on_edge_cases(kernels, device, count, dtype, value, seed):
    torch.manual_seed(seed)
    row_shapes = [(3,), (4,), (), *[(3,)] * 5]
    tensors = [
        make_edge_case(torch.rand(count, *row) - 0.4 * (i not in (5, 7)), dtype, value, device)
        for i, row in enumerate(row_shapes)
    ]
    stepped_rows = make_edge_case(torch.rand(count).round(), torch.uint8, None, device)
    assert_backends_match(
        torch.no_grad()(
            lambda *t: compute_langevin_shift(*t[:3], GradientMoments(*t[3:]), stepped_rows, LANGEVIN_PARAMETERS, 0)
        ),
        *tensors,
    )


def test_launcher_rejects_tensors_beyond_index_limits(monkeypatch):
    controls = use_driver(monkeypatch)
    huge = torch.empty(1, 2**16, 2**15, device="meta")
    with pytest.raises(AddonsError, match=r"up to 2,147,418,112 elements, not \[1, 65536, 32768\]"):
        blur_fallback.kernels.gather_blur(huge, huge[0], None, False, False)
    with pytest.raises(AddonsError, match="too many channels"):
        blur_fallback.kernels.scatter_blur(torch.ones(2**16, 1, 1), torch.ones(1, 1))
    assert not controls.launches


@pytest.mark.parametrize("sigma_derivative", [torch.ones(3, 4, 4).double(), torch.ones(3, 4, 4).transpose(1, 2)])
def test_launcher_rejects_wrong_dtype_or_strides(monkeypatch, sigma_derivative):
    use_driver(monkeypatch)
    with pytest.raises(AddonsError, match="requires contiguous float32"):
        blur_fallback.kernels.compute_sigma_gradient(torch.ones(3, 4, 4), sigma_derivative)


def test_langevin_shift_rejects_mismatched_row_counts(backend, device):
    with pytest.raises(AddonsError, match=r"quaternions must have shape \[5, 4\]"):
        compute_langevin_shift(
            *(torch.ones(shape, device=device) for shape in ((5, 3), (4, 4), 5)), None, None, LANGEVIN_PARAMETERS, 0
        )


def test_tf32_is_disabled_during_operation_and_restored(monkeypatch, device):
    monkeypatch.setenv("GS_ADDONS_BACKEND", "torch")
    image, sigma = torch.rand(3, 64, 64, device=device), torch.rand(64, 64, device=device) * 4
    exact = variable_blur(image, sigma)
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        assert torch.equal(variable_blur(image, sigma), exact)
        assert torch.backends.cuda.matmul.allow_tf32
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_kernels_run_on_current_stream():
    image, sigma = torch.rand(3, 512, 512, device="cuda"), torch.rand(512, 512, device="cuda") * 6
    expected, delayed_image = variable_blur(image, sigma), torch.zeros_like(image)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        blurred = variable_blur(delayed_image.copy_(image), sigma)
    torch.cuda.synchronize()
    assert torch.equal(blurred, expected)


def test_package_import_loads_no_optional_dependency():
    code = "import sys, torch; before = set(sys.modules); import gs_addons; print(*set(sys.modules) - before)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "gs_addons.engine.iteration_controller" in loaded
    optional_modules = "numba", "scipy", "libcst", "pycolmap", "gs_addons.cpu", "gs_addons.trainer"
    assert not [name for name in loaded if name.startswith(optional_modules)]
