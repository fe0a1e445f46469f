"""Every preset, integration and command on a mock GPU, using cuda:1 wherever the device can be chosen."""

import json
import re
import shutil
import sys

import pytest
import torch

if torch.__version__ < "2.7" or torch.cuda.is_available():
    pytest.skip("the mock GPUs require torch >= 2.7 and no real GPU", allow_module_level=True)

from harness import COMBINED_PRESETS, FAMILIES, TRAINERS_DIRECTORY, TrainerHarness, TrainingRecorder, run_trainer
from pretend_gpu import GSPLAT_RUNS, install_extensions, mock_cuda_devices
from scenes import colmap_original, run_cli  # noqa: F401

import gs_addons as ga
from gs_addons.conformance import check_host
from gs_addons.hooks.presets import PRESETS

SHORT_SCHEDULE = "--iterations", 45, "--densify_until_iter", 35
FREE_BYTES = 500_000


@pytest.fixture
def gpus(monkeypatch):
    monkeypatch.setenv("GS_ADDONS_BACKEND", "cuda")
    monkeypatch.setattr("harness.DEVICE", "cuda")
    with mock_cuda_devices(monkeypatch) as gpus:
        torch.cuda.set_device(1)
        yield gpus


@pytest.mark.parametrize(
    ("operation", "message"),
    [
        (lambda tensor: tensor + torch.ones(3), "same device"),
        (lambda tensor: tensor + tensor.to("cuda:0"), "same device"),
        (lambda tensor: torch.ones(3)[tensor.long()], "same device"),
        (lambda tensor: tensor.index_select(0, torch.tensor([0])), "same device"),
        (lambda tensor: tensor.normal_(generator=torch.Generator()), "received a generator on cpu"),
        (lambda tensor: tensor[1:].numpy(), "to numpy"),
    ],
)
def test_mock_gpu_rejects_invalid_device_operations(gpus, operation, message):
    with pytest.raises((RuntimeError, TypeError), match=message):
        operation(torch.ones(3, device="cuda"))


@pytest.mark.parametrize("read", ["float(x[0])", "x.nonzero()", "x.cpu()", "x[x > 0]"])
def test_device_read_in_steady_state_iteration_is_detected(gpus, monkeypatch, read):
    injected_code = compile(read, ga.__file__, "eval")

    class DeviceReadHook(ga.Hook):
        def after_backward(self, run):
            eval(injected_code, {"x": run.primitives.opacities})

    harness = TrainerHarness(monkeypatch)
    harness.attach_hooks([DeviceReadHook()])
    with pytest.raises(AssertionError, match="iteration 2 read from the GPU"):
        harness.train_iterations([1, 2])


def test_kernel_launches_on_tensor_device_and_current_stream(gpus):
    gpus.streams[:] = 0x7F00_0000_1000, 0x7F00_0000_2000
    for gpu in (0, 1):
        image = torch.rand(3, 4, 4, device=f"cuda:{gpu}", requires_grad=True)
        ga.ops.photometric_loss(image, image.detach() / 2).backward()
        assert (gpus.driver.device, gpus.driver.stream, image.grad.device.index) == (gpu, gpus.streams[gpu], gpu)


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        *((family, [COMBINED_PRESETS[0], "--max_gaussians", 400]) for family in FAMILIES),
        *((family, [COMBINED_PRESETS[1], "--max_gaussians", 400]) for family in ("vanilla_2024", "mcmc")),
        *(("vanilla_2024", [preset, "--optimizer_type", "sparse_adam", "--train_test_exp"]) for preset in PRESETS),
        ("vanilla_2024", ["sharp", "--white_background", "--max_gaussians", 200]),
        ("mcmc", ["sharp+denoise"]),
        *(("vanilla_2023", ["denoise", "--final_gaussians", count]) for count in (100, 2000)),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(map(str, value[:2])),
)
def test_patched_trainer_trains_and_resumes(gpus, monkeypatch, tmp_path, caplog, family, flags):
    flags = *SHORT_SCHEDULE, "--addons", *flags, "-m", tmp_path
    model, runner = run_trainer(monkeypatch, family, *flags, "--checkpoint_iterations", 27)
    assert model._xyz.device == torch.device("cuda:1")
    assert runner is None or (
        gpus.driver.launches and gpus.driver.device == 1 and gpus.reads.steady_iteration_count > 25
    )
    if family in ("vanilla_2024", "mcmc"):
        resumed, _ = run_trainer(monkeypatch, family, *flags, "--start_checkpoint", tmp_path / "chkpnt27.pth")
        assert resumed._xyz.is_cuda and "reinitialized" not in caplog.text


def test_run_and_doctor_commands_succeed(gpus, monkeypatch, tmp_path, capsys, caplog):
    script = shutil.copy(TRAINERS_DIRECTORY / "vanilla_2023.py", tmp_path / "train.py")
    for owner, name in ((sys, "argv"), (sys, "stdout")):
        monkeypatch.setattr(owner, name, getattr(owner, name))
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    monkeypatch.setattr("toy.DEVICE", "cuda")
    install_extensions(monkeypatch, "GaussianRasterizer")
    assert run_cli("doctor", tmp_path) == 0
    assert "CUDA on cuda:1; all 8 agree" in capsys.readouterr().out
    assert run_cli("run", script, *SHORT_SCHEDULE, "--addons", "sharp+denoise") == 0
    assert "blur updates" in caplog.text and gpus.reads.steady_iteration_count > 25


@pytest.mark.parametrize("preset", [*PRESETS][1:])
def test_decorated_optimizer_handles_masked_cpu_images(gpus, monkeypatch, preset):
    harness = TrainerHarness(monkeypatch, iterations=45, densify_until_iter=35)
    views = [type("View", (), {**vars(view), "original_image": view.original_image.cpu()}) for view in harness.views]
    for view in views:
        view.alpha_mask = (torch.arange(64) > 9).float().expand(1, 48, 64)
    options = {
        "model": harness.model,
        "opt": harness.opt,
        "views": views,
        "render": harness.render,
        "max_gaussians": 400,
    }
    runner = ga.with_hooks(
        ga.preset(preset, ["attenuation.every=10"] * (preset in ("sharp", "compact", "sharpgs"))), **options
    )(harness.model.optimizer).addons
    harness.train_iterations(range(1, 46), densify=True)
    assert all(runner.run.counts.values()) and gpus.reads.steady_iteration_count > 25


@pytest.mark.parametrize("preset", ["fast", "sharpgs"])
def test_free_memory_limits_the_count_unless_a_budget_is_set(gpus, monkeypatch, caplog, preset):
    def train_peak_count(free_bytes, *flags):
        caplog.clear()
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda *_: (free_bytes, 10**10))
        recorder = TrainingRecorder()
        flags = *SHORT_SCHEDULE, "--addons", preset, "--densify_grad_threshold", 1e-5, *flags
        run_trainer(monkeypatch, "vanilla_2023", *flags, extra_hooks=[recorder])
        return max(recorder.counts.values()), re.findall(r"GPU memory limits the count to (\d+)", caplog.text)

    unlimited_count, messages = train_peak_count(10**10)
    assert not messages
    count, (limit,) = train_peak_count(FREE_BYTES)
    assert 320 < int(limit) <= count + 20 < 0.8 * unlimited_count
    assert train_peak_count(0) == (320, ["320"])  # the limit never prunes
    assert train_peak_count(0, "--max_gaussians", 400) == (pytest.approx(400, abs=20), [])


def test_conformance_check_passes(gpus, monkeypatch):
    def train_model(hooks, budget):
        harness = TrainerHarness(monkeypatch, columns=10, iterations=40, densify_until_iter=35)
        harness.attach_hooks(hooks, max_gaussians=budget)
        return harness.train_iterations(range(1, 41), densify=True).addons

    check_host(train_model)
    assert gpus.reads.steady_iteration_count > 100


@pytest.mark.parametrize(("hooks", "config"), GSPLAT_RUNS)
def test_gsplat_strategies_train_within_budget(gpus, monkeypatch, hooks, config):
    pytest.importorskip("gsplat")
    from gsplat_example import Config, Runner

    from gs_addons.gsplat.example import build_strategy

    install_extensions(monkeypatch, "gsplat")
    trainer = Runner(Config(**config, device="cuda:1"))
    trainer.cfg.strategy = build_strategy(trainer, ga.preset(hooks), 260)
    assert 192 < max(trainer.train().counts) <= 260
    assert gpus.driver.launches and gpus.reads.steady_iteration_count > 30


@pytest.mark.parametrize(
    "flags",
    [
        ["--addons", "sharp+denoise", "--sh-degree", 0],
        ["--addons", "denoise", "--densify", "mcmc", "--device", "cuda:1"],
        ["--addons", "none"],
        *(["--addons", addons, "--device", "cuda:1"] for addons in COMBINED_PRESETS),
    ],
)
def test_built_in_trainer_matches_cpu_without_extensions(gpus, colmap_original, tmp_path, flags):
    common_flags = "--iterations", 30, "--max-side", 24, "--max-gaussians", 300
    results = []
    for name, device in (("gpu", []), ("cpu", ["--device", "cpu"])):
        assert run_cli("train", colmap_original, *common_flags, *flags, *device, "--output", tmp_path / name) == 0
        results.append(json.loads((tmp_path / name / "metrics.json").read_text()))
    assert [metrics["device"] for metrics in results] == ["mock GPU", "cpu"]
    assert abs(results[0]["psnr"] - results[1]["psnr"]) < 0.5 and gpus.reads.steady_iteration_count > 20


def test_built_in_trainer_survives_empty_views(gpus):
    from gs_addons.datasets.demo import demo_scene
    from gs_addons.trainer.loop import Trainer
    from gs_addons.trainer.settings import TrainerConfig

    device = torch.device("cuda:1")
    trainer = Trainer(demo_scene(24).to(device), TrainerConfig("sharp", iterations=20, max_gaussians=99), device)
    trainer.model.parameters["xyz"].data[:, 1] += 1e4
    assert all(trainer.step().isfinite() for _ in range(20))


def test_resume_compare_and_prune_commands_succeed(gpus, colmap_original, tmp_path, monkeypatch, caplog):
    common_flags = colmap_original, "--max-side", 32, "--device", "cuda:1"
    train_flags = *common_flags, "--iterations", 90, "--max-gaussians", 600
    with monkeypatch.context() as patch:
        patch.setattr("gs_addons.trainer.job.evaluate_model", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        assert run_cli("train", *train_flags, "--output", tmp_path / "run") == 130
    assert run_cli("train", *train_flags, "--output", tmp_path / "run") == 0
    assert "already contains" not in caplog.text
    assert run_cli("compare", *train_flags, "--seeds", 1, "--addons", "none,compact", "--output", tmp_path) == 0
    for score in ("removal", "trace"):
        assert (
            run_cli("prune", tmp_path / "run" / "point_cloud.ply", *common_flags, "--fine-tune", 3, "--score", score)
            == 0
        )
