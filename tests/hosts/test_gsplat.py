"""The hooks as a strategy of the real gsplat package, rendered by the CPU rasterizer."""

import copy
import functools
import shutil
import subprocess
import sys

import pytest
import torch
from harness import PAPER_SHARP_HOOKS, TRAINERS_DIRECTORY, TrainingRecorder, has_every_hook_fired
from signal_probes import GradientProbe, SignalProbe

from gs_addons.cuda_emulation.gsplat import disable_cuda_build, list_replacements

if not torch.cuda.is_available():
    disable_cuda_build()
gsplat = pytest.importorskip("gsplat")

from gsplat.cuda._torch_impl import _fully_fused_projection, _quat_scale_to_covar_preci
from gsplat.strategy import DefaultStrategy, MCMCStrategy
from gsplat_example import Config, Runner

import gs_addons as ga
import gs_addons.gsplat
from gs_addons.cli import main
from gs_addons.conformance import check_host
from gs_addons.gsplat.example import build_strategy

parametrize_strategy = pytest.mark.parametrize("mcmc", [False, True])
FAILING_HOOK_SOURCE = """
import gs_addons as ga

class Pruner(ga.Hook):
    def after_step(self, run):
        return ga.Edit(prune=run.primitives.finite) if run.iteration == 2 else None
"""


@pytest.fixture(autouse=True)
def emulated_gsplat(monkeypatch):
    for replacement in list_replacements():
        monkeypatch.setattr(*replacement)


def make_trainer(hooks, budget=None, strategy=(), **config):
    torch.manual_seed(0)
    trainer = Runner(Config(**config))
    vars(trainer.cfg.strategy).update(strategy)
    if hooks is not None:
        trainer.cfg.strategy = build_strategy(trainer, ga.preset(hooks) if isinstance(hooks, str) else hooks, budget)
    return trainer


def has_equal_splats(expected, actual):
    return all(torch.equal(expected.splats[name], actual.splats[name]) for name in expected.splats)


def test_emulated_projection_matches_gsplat():
    trainer = Runner(Config())
    pose, intrinsics, _ = trainer.load_batch(1)
    intrinsics[0, 0, 2] += 3
    means = torch.tensor([[0.03, -0.01, -1.9]]) + pose[:, :3, 3] * torch.tensor([1, 1, 0])  # depth < 0.2
    quats, scales = torch.tensor([[0.9, 0.1, 0.3, 0.2]]), torch.tensor([[0.004, 0.008, 0.002]])
    image, alpha, _ = gsplat.rasterization(
        means,
        quats,
        scales,
        torch.tensor([0.8]),
        torch.ones(1, 3),
        pose.inverse(),
        intrinsics,
        64,
        48,
        render_mode="RGB+ED",
    )
    covariances = _quat_scale_to_covar_preci(quats, scales, compute_preci=False)[0]
    _, center, depth, conic, _ = _fully_fused_projection(means, covariances, pose.inverse(), intrinsics, 64, 48)
    x, y = torch.arange(64) + 0.5 - center[0, 0, 0], (torch.arange(48) + 0.5 - center[0, 0, 1])[:, None]
    a, b, c = conic[0, 0]
    expected = 0.8 * (-0.5 * (a * x * x + c * y * y) - b * x * y).exp()
    assert expected.sum() > 10
    torch.testing.assert_close(alpha[0, ..., 0], expected, atol=1 / 250, rtol=0)
    torch.testing.assert_close(image[0, ..., 3][expected > 0.1].mean(), depth[0, 0])


@pytest.mark.parametrize(
    "config", [{}, {"mcmc": True}, {"strategy": {"refine_scale2d_stop_iter": 25, "reset_every": 20}}]
)
def test_no_op_hooks_leave_model_identical(config):
    baseline = make_trainer(None, **config).train()
    actual = make_trainer([ga.BlurDensifier(threshold=20)], **config).train()
    assert actual.cfg.strategy.addons.run.counts["BlurDensifier"]["blur updates"]
    assert baseline.counts[-1] > baseline.counts[0]
    assert has_equal_splats(baseline, actual)


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"mcmc": True},
        {"packed": True, "batch_size": 2, "strategy": {"absgrad": True}},
        {"packed": True, "sparse_grad": True},
        {"app_opt": True},
        {"strategy_first": True},
    ],
)
@pytest.mark.parametrize("addons", ["sharp+denoise", "compact"])
def test_every_hook_fires_within_budget(addons, config):
    settings = ["attenuation.every=5"]
    trainer = make_trainer(ga.preset(addons, settings), 260, **config).train()
    runner = trainer.cfg.strategy.addons
    assert isinstance(trainer.cfg.strategy, MCMCStrategy if config.get("mcmc") else DefaultStrategy)
    assert has_every_hook_fired(runner), runner.summary()
    assert 192 < max(trainer.counts) <= 260
    assert not any(parameter.isnan().any() for parameter in trainer.splats.values())


@parametrize_strategy
def test_gsplat_adapter_passes_conformance_check(mcmc):
    check_host(lambda hooks, budget: make_trainer(hooks, budget, mcmc=mcmc).train().cfg.strategy.addons)


def test_hooks_skip_step_zero_and_prune_leaves_recovery_iterations():
    recorder = TrainingRecorder()
    make_trainer([ga.FisherPruner(), recorder], strategy={"refine_stop_iter": 15_000}, max_steps=61).train()
    assert min(recorder.counts) == 1
    assert recorder.get_event_iterations("FisherPruner", "pruned") == [50]


def test_attenuation_replaces_opacity_reset_and_refine_pause():
    hooks = ga.preset(PAPER_SHARP_HOOKS)
    trainer = make_trainer(hooks, strategy={"reset_every": 20, "pause_refine_after_reset": 25}).train(stop=21)
    assert trainer.counts[10] > trainer.counts[9]
    assert trainer.splats["opacities"].sigmoid().max() > 0.4
    assert trainer.cfg.strategy.reset_every == 20


def test_mcmc_noise_is_added_once(monkeypatch):
    scalers = []

    def record_scale(scaler=0, noise_scale=0, **_):  # renamed after gsplat 1.5.3
        scalers.append(scaler + noise_scale)

    monkeypatch.setattr("gsplat.strategy.mcmc.inject_noise_to_position", record_scale)
    runner = make_trainer("denoise", mcmc=True).train().cfg.strategy.addons
    assert runner.run.counts["MomentumSGLD"]["steps"] == 49
    assert not any(scalers[1:])


def test_hook_state_resumes_from_optimizer_state():
    hooks = ga.preset("compact+gs_addons:LongAxisSplitter")  # gsplat's built-in split is random
    uninterrupted = make_trainer(hooks, 300).train(stop=26)
    resumed = make_trainer(None)
    resumed.state = copy.deepcopy(uninterrupted.state)
    for name, parameter in resumed.splats.items():
        parameter.data = uninterrupted.splats[name].detach().clone()
        resumed.optimizers[name].load_state_dict(copy.deepcopy(uninterrupted.optimizers[name].state_dict()))
    resumed.cfg.strategy = build_strategy(resumed, hooks, 300)
    assert has_equal_splats(uninterrupted.train(26), resumed.train(26))


def test_attach_reports_invalid_arguments():
    trainer = make_trainer(None)
    strategy, splats, optimizers = trainer.cfg.strategy, trainer.splats, trainer.optimizers
    with pytest.raises(ga.AddonsError, match="BlurDensifier needs render= and views="):
        gs_addons.gsplat.attach(strategy, "sharp", splats, optimizers, iterations=50)
    with pytest.raises(ga.AddonsError, match="neither a DefaultStrategy"):
        gs_addons.gsplat.attach(object(), "none", splats, optimizers, iterations=50)
    splats["quats"] = torch.nn.Parameter(splats["quats"].detach())
    with pytest.raises(ga.AddonsError, match="'quats' does not hold params"):
        gs_addons.gsplat.attach(strategy, "none", splats, optimizers, iterations=50)


def test_gsplat_example_patches_runs_and_reverts(tmp_path):
    script = tmp_path / "simple_trainer.py"
    shutil.copy(TRAINERS_DIRECTORY / "gsplat_example.py", script)
    shutil.copy(TRAINERS_DIRECTORY / "toy.py", tmp_path)
    original = script.read_bytes()
    assert main(["patch", str(tmp_path)]) == 0
    assert len(script.read_bytes().splitlines()) == len(original.splitlines()) + 4
    flags = "--packed", "--addons", "compact", "--final_gaussians", "100"
    command = [sys.executable, "-m", "gs_addons", "run", "--cpu", str(script), *flags]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert result.stdout.split()[-2:] == ["100", "Gaussians"], result.stderr
    (tmp_path / "failing.py").write_text(FAILING_HOOK_SOURCE)
    launcher = "from gs_addons.cuda_emulation.install import install_emulation; install_emulation('gsplat')"
    (tmp_path / "direct.py").write_text(f"{launcher}\n{script.read_text()}")
    result = subprocess.run([sys.executable, "direct.py", "--addons=failing:Pruner"], capture_output=True, cwd=tmp_path)
    assert (result.returncode, result.stdout.split()[-1]) == (3, b"Gaussians"), result.stderr
    assert main(["patch", str(tmp_path), "--revert"]) == 0
    assert script.read_bytes() == original


def test_edits_resize_frozen_parameter_without_optimizer():
    trainer = make_trainer(None, strategy={"refine_start_iter": 100})
    trainer.splats["labels"] = torch.nn.Parameter(trainer.splats["means"].detach().clone(), requires_grad=False)
    trainer.cfg.strategy = build_strategy(trainer, [ga.FisherPruner(0.5)], None)
    splats = trainer.train(stop=37).splats
    assert len(splats["labels"]) == 96 and (splats["labels"] - splats["means"]).abs().max() < 0.1


@parametrize_strategy
def test_fast_replaces_strategy_densification(mcmc):
    trainer = make_trainer("fast", 400, mcmc=mcmc).train()
    counts = trainer.cfg.strategy.addons.run.counts["GridDensifier"]
    assert counts["grid splits"] and 192 < max(trainer.counts) <= 400
    assert all(parameter.isfinite().all() for parameter in trainer.splats.values())


def test_extra_gradients_sees_the_current_gradient():
    gradients = []

    class GradientReader(ga.Hook):
        def extra_gradients(self, run):
            gradients.append(run.gradient("means"))
            return {}

    make_trainer([GradientReader()], max_steps=4).train()
    assert len(gradients) == 4 and all(gradient is not None and gradient.any() for gradient in gradients)


def test_noise_stops_at_noise_injection_stop_iter():
    hooks = [ga.MomentumSGLD(drift=0, denoise=0)]
    trainer = make_trainer(hooks, strategy={"noise_injection_stop_iter": 4}, mcmc=True, max_steps=8).train()
    assert trainer.cfg.strategy.addons.run.counts["MomentumSGLD"] == {"steps": 3}


def test_torch_sparse_adam_is_bias_corrected():
    trainer = make_trainer([ga.MomentumSGLD()], max_steps=3, packed=True, sparse_grad=True).train()
    run = trainer.cfg.strategy.addons.run
    assert run.is_bias_corrected and run.stepped_rows is not None


@pytest.mark.parametrize("config", [{"absgrad": True}, {"mcmc": True}, {"app_opt": True, "packed": True}])
def test_depth_and_error_sums_leave_model_identical(config):
    probe = SignalProbe()
    assert has_equal_splats(*(make_trainer(hooks, **config).train(stop=12) for hooks in (None, [probe])))
    probe.check_wall(tolerance=0.1)  # splits displace the children by about 0.08


def test_absolute_gradient_is_available_only_with_absgrad():
    probe = GradientProbe()
    make_trainer([probe])
    assert not probe.is_available
    make_trainer([probe], absgrad=True).train(stop=11)
    state = make_trainer(None, strategy={"refine_start_iter": 99}, absgrad=True).train(stop=11).state
    assert state["grad2d"].any() and torch.equal(probe.values[0], state["grad2d"] / state["count"].clamp(min=1))


@pytest.mark.parametrize(("reset_every", "is_reported"), [(3000, False), (25, True)])
def test_refine_pause_is_reported_only_if_it_never_ends(reset_every, is_reported):
    """Splatfacto pauses for as many steps as it has images, plus one interval."""
    strategy = {"pause_refine_after_reset": 25, "reset_every": reset_every}
    trainer = make_trainer("gs_addons:BlurDensifier", strategy=strategy).train(stop=31)
    assert any(event.code == "densification_missed" for event in trainer.cfg.strategy.addons.events) == is_reported
    assert (trainer.counts[-1] == 192) == is_reported


def attach_scene(trainer):
    """Pass a scene to each `step_post_backward`, like the example trainer after gsplat 1.5.3."""
    scene_class = pytest.importorskip("gsplat.scene").GaussianScene
    scene = scene_class.from_splats(trainer.splats, "scene", {"x": trainer.splats["means"].detach()[:, 0].clone()})
    return scene, lambda strategy: vars(strategy).update(
        step_post_backward=functools.partial(strategy.step_post_backward, scene=scene)
    )


@parametrize_strategy
def test_scene_tensors_stay_aligned_through_edits(mcmc):
    trainer = make_trainer("compact+denoise", 260, mcmc=mcmc, strategy={"noise_lr": 0})
    scene, pass_scene_to = attach_scene(trainer)
    pass_scene_to(trainer.cfg.strategy)
    x = trainer.train().splats["means"][:, 0]
    scene.validate()
    assert len(x) < 192 < max(trainer.counts) and (scene.signal["x"] - x).abs().max() < 0.4


def test_scene_built_before_initial_prune_is_rejected():
    trainer = make_trainer(None)
    _, pass_scene_to = attach_scene(trainer)
    trainer.cfg.strategy = gs_addons.gsplat.attach(
        trainer.cfg.strategy, [], trainer.splats, trainer.optimizers, iterations=50, max_gaussians=100
    )
    pass_scene_to(trainer.cfg.strategy)
    with pytest.raises(ga.AddonsError, match="build the scene after attach"):
        trainer.train()
