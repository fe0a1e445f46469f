"""End-to-end tests of the patched small trainers, covering each family and its pitfalls."""

import functools
import json
import sys

import pytest
import torch
import toy
from harness import (
    FAMILIES,
    PAPER_SHARP_HOOKS,
    SELECTING_HOOKS,
    ScriptedEditHook,
    TrainerHarness,
    TrainingRecorder,
    has_equal_parameters,
    has_every_hook_fired,
    run_trainer,
)

import gs_addons as ga
from gs_addons.conformance import check_host
from gs_addons.hosts import InriaHost

parametrize_family = pytest.mark.parametrize("family", FAMILIES)
# The other families resume exactly as vanilla 3DGS does.
parametrize_resume_family = pytest.mark.parametrize("family", ["vanilla_2023", "vanilla_2024", "mip_splatting", "mcmc"])
SHARP_FLAGS = "--addons", PAPER_SHARP_HOOKS, "--addons_set", "attenuation.every=20"


@parametrize_family
@pytest.mark.parametrize("flags", [[], ["--addons", PAPER_SHARP_HOOKS, "--addons_set", "blur.threshold=20"]])
def test_no_op_hooks_leave_model_identical(monkeypatch, family, flags):
    """blur.threshold=20 measures blur but selects nothing, so gradients, statistics and RNG state must not change."""
    common_flags = "--random_background", "--opacity_reset_interval", 1000
    baseline, _ = run_trainer(monkeypatch, family, *common_flags, patch=False)
    actual, runner = run_trainer(monkeypatch, family, *common_flags, *flags)
    assert len(baseline._xyz) > 320
    assert has_equal_parameters(baseline, actual)
    assert runner.run.counts["BlurDensifier"]["blur updates"] if flags else runner is None


@parametrize_family
@pytest.mark.parametrize("addons", ["sharp", "denoise", "compact"])
def test_preset_trains_and_every_hook_fires(monkeypatch, caplog, family, addons):
    settings = ["--addons_set", "attenuation.every=10"] if addons != "denoise" else []
    model, runner = run_trainer(monkeypatch, family, "--addons", addons, *settings)
    assert all(values.isfinite().all() for values in model.get_rows())
    assert has_every_hook_fired(runner), runner.summary()
    assert runner.summary() in caplog.text


@parametrize_family
@pytest.mark.parametrize(
    ("addons", "max_shortfall"), [("none", 0), (f"{SELECTING_HOOKS}+denoise", 0), ("sharp+denoise", 6)]
)
@pytest.mark.parametrize("budget", [100, 360])
def test_budget_is_reached_and_never_exceeded(monkeypatch, family, addons, max_shortfall, budget):
    """A grid split adds up to seven Gaussians at once."""
    counts = []
    monkeypatch.setattr(toy, "save_checkpoint", lambda model, *_: counts.append(len(model._xyz)))
    run_trainer(monkeypatch, family, "--addons", addons, "--max_gaussians", budget, "--densify_grad_threshold", 1e-5)
    assert budget - max_shortfall <= max(counts) <= budget


@parametrize_resume_family
def test_resumed_run_matches_uninterrupted_run(monkeypatch, tmp_path, family):
    # Mip-Splatting does not save xyz_gradient_accum_abs, so it resumes exactly only right after a densification.
    checkpoint_iteration = 30 if family == "mip_splatting" else 36
    # It also recomputes its 3D filter on resuming, whereas GridDensifier's children inherit their parent's.
    addons = f"{SELECTING_HOOKS}+denoise" if family == "mip_splatting" else "sharp+denoise"
    flags = "--addons", addons, "--addons_set", "attenuation.every=20", "--max_gaussians", 500, "-m", tmp_path
    uninterrupted, uninterrupted_runner = run_trainer(
        monkeypatch, family, *flags, "--checkpoint_iterations", checkpoint_iteration
    )
    resumed, runner = run_trainer(
        monkeypatch, family, *flags, "--start_checkpoint", tmp_path / f"chkpnt{checkpoint_iteration}.pth"
    )
    assert has_equal_parameters(uninterrupted, resumed)
    assert runner.summary() == uninterrupted_runner.summary()


@parametrize_resume_family
def test_checkpoints_are_compatible_with_unpatched_trainer(monkeypatch, tmp_path, caplog, family):
    def train_stage(start, end, *flags, patch=True):
        resume = ["--start_checkpoint", tmp_path / f"chkpnt{start}.pth"] if start else []
        caplog.clear()
        return run_trainer(
            monkeypatch, family, "-m", tmp_path, "--checkpoint_iterations", end, *resume, *flags, patch=patch
        )

    train_stage(0, 15, *SHARP_FLAGS)
    train_stage(15, 25, patch=False)
    _, runner = train_stage(25, 35, *SHARP_FLAGS)
    assert "no hook state" in caplog.text  # the hook state in the stock checkpoint is 10 iterations stale
    assert runner.run.counts["SoftOpacityAttenuator"]["attenuations"] == 1
    train_stage(35, 45, *SHARP_FLAGS)
    assert "reinitialized" not in caplog.text


@pytest.mark.parametrize("addons", ["sharp", "denoise"])
def test_presets_work_with_sparse_adam_exposure_and_separate_sh(monkeypatch, addons):
    flags = "--optimizer_type", "sparse_adam", "--train_test_exp", "--white_background", "--addons", addons
    model, runner = run_trainer(monkeypatch, "vanilla_2024", *flags)
    assert all(values.isfinite().all() for values in model.get_rows())
    assert model._exposure.shape == (5, 3, 4)
    assert runner.run.counts[type(runner.hooks[0]).__name__]


def test_flag_abbreviations_and_config_files_still_work(monkeypatch, tmp_path):
    _, runner = run_trainer(monkeypatch, "vanilla_2024", "--a", "--m", tmp_path, "--iter=30", "--max_gaussians=330")
    assert (tmp_path / "model.pt").exists()
    assert runner.run.budget == 330
    config = tmp_path / "config.json"
    config.write_text(json.dumps({"cap_max": 340, "addons": PAPER_SHARP_HOOKS, "addons_set": ["blur.threshold=3"]}))
    model, runner = run_trainer(monkeypatch, "mcmc", "--config", config)
    assert len(model._xyz) == 340
    assert runner.hooks[0].threshold == 3


def test_help_lists_addon_flags_and_invalid_preset_fails_before_scene_loading(monkeypatch, capsys):
    monkeypatch.setattr(toy, "Scene", None)
    with pytest.raises(SystemExit, match="unknown preset 'shrap'"):
        run_trainer(monkeypatch, "vanilla_2023", "--addons", "shrap")
    with pytest.raises(SystemExit):
        run_trainer(monkeypatch, "vanilla_2023", "--help")
    assert "--max_gaussians" in capsys.readouterr().out


@parametrize_family
def test_edit_resizes_every_buffer_even_if_trainer_prune_would_fail(monkeypatch, family):
    def prune_even_rows(run):
        return ga.Edit(prune=torch.arange(len(run.primitives.means)) % 2 == 0)

    recorder = TrainingRecorder()
    run_trainer(monkeypatch, family, extra_hooks=[ScriptedEditHook([25], prune_even_rows), recorder])
    assert recorder.counts[25] == recorder.counts[24] // 2


@parametrize_family
def test_short_run_ends_densification_early_and_keeps_pruned_count(monkeypatch, tmp_path, family):
    recorder = TrainingRecorder()
    flags = "--addons", "denoise", "--densify_until_iter", 15000, "--iterations", 120, "-m", tmp_path
    model, _ = run_trainer(monkeypatch, family, *flags, extra_hooks=[recorder])
    assert recorder.get_event_iterations("FisherPruner", "pruned") == [100]
    assert recorder.counts[119] < 0.91 * recorder.counts[99]
    assert len(torch.load(tmp_path / "model.pt")["_xyz"]) == len(model._xyz)


def test_edits_are_ignored_at_last_iteration(monkeypatch):
    pruner = ScriptedEditHook([100], lambda run: ga.Edit(prune=run.primitives.means[:, 0] > 0))
    assert run_trainer(monkeypatch, "vanilla_2023", extra_hooks=[pruner])[1].run.counts["ScriptedEditHook"] == {}


@pytest.mark.parametrize(("addons", "expected_call_count"), [("none", 99), ("sharp", 99), ("denoise", 0)])
def test_mcmc_noise_is_added_once(monkeypatch, addons, expected_call_count):
    calls, randn_like = [], torch.randn_like
    monkeypatch.setattr(torch, "randn_like", lambda tensor: calls.append(1) or randn_like(tensor))
    _, runner = run_trainer(monkeypatch, "mcmc", "--addons", addons)
    assert len(calls) == expected_call_count
    assert bool(runner and runner.adds_noise) == (expected_call_count == 0)


class RowTagHook(ga.Hook):
    def setup(self, run):
        run.rows.declare("tag", -1.0)


class RowSelectionHook(ga.Hook):
    def __init__(self, rows):
        self.rows = rows

    def select(self, run, candidates):
        extra = torch.zeros_like(candidates.picked).index_fill_(0, self.rows, True)
        return candidates._replace(picked=candidates.picked | extra, priority=candidates.priority + 1e6 * extra)


@torch.no_grad()
def test_mcmc_relocation_resets_hook_state_and_uses_hook_priorities(monkeypatch):
    harness = TrainerHarness(monkeypatch, "mcmc")
    run = harness.attach_hooks([RowTagHook(), RowSelectionHook(torch.tensor([7]))]).run
    run.rows["tag"].fill_(1)
    dead = torch.arange(320) >= 317
    harness.model.relocate_gs(dead_mask=dead)
    harness.model.add_new_gs(cap_max=325)
    assert run.rows["tag"].tolist() == [1] * 317 + [-1] * 8
    assert (harness.model._xyz[317:] == harness.model._xyz[7]).all()


def test_mip_splatting_adds_one_row_per_extra_selection(monkeypatch):
    def count_rows_after_densification(rows):
        harness = TrainerHarness(monkeypatch, "mip_splatting")
        harness.attach_hooks([RowSelectionHook(rows)])
        harness.model.xyz_gradient_accum[:, 0], harness.model.denom[:] = torch.arange(320.0), 1
        harness.model.xyz_gradient_accum_abs[:, 0] = torch.arange(320.0).roll(-30)
        with torch.no_grad():
            harness.model.densify_and_prune(300, 0.005, 4.0, None)
        return len(harness.model._xyz)

    assert count_rows_after_densification(torch.arange(0)) == 320 + 40
    assert count_rows_after_densification(torch.arange(100)) == 320 + 140


@pytest.mark.parametrize("family", ["vanilla_2023", "vanilla_2024", "mcmc"])
def test_restore_after_attach_keeps_hooks(monkeypatch, family):
    harness = TrainerHarness(monkeypatch, family)
    addons = harness.attach_hooks([RowTagHook(), ga.MomentumSGLD()])
    harness.train_iterations(range(1, 4))
    addons.run.rows["tag"].fill_(5)
    harness.model.restore(harness.model.capture(), harness.opt)
    harness.train_iterations(range(4, 6))
    assert addons.run.counts["MomentumSGLD"]["steps"] == 5
    assert (addons.run.rows["tag"] == 5).all()
    assert "gs_addons" in harness.model.optimizer.state_dict()


def test_counters_are_logged_to_tensorboard(monkeypatch, tmp_path):
    event_accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    from torch.utils.tensorboard import SummaryWriter

    harness = TrainerHarness(monkeypatch, iterations=40, densify_until_iter=30)
    with SummaryWriter(str(tmp_path)) as writer:
        addons = harness.attach_hooks("denoise", writer=writer)
        harness.train_iterations(range(1, 41))
    last_event = event_accumulator.EventAccumulator(str(tmp_path)).Reload().Scalars("gs_addons/FisherPruner/pruned")[-1]
    assert (last_event.step, last_event.value) == (40, addons.run.counts["FisherPruner"]["pruned"])


@parametrize_family
def test_adapter_passes_conformance_check(monkeypatch, family):
    def train_model(hooks, budget):
        flags = "--iterations", 45, "--densify_until_iter", 35, *(["--max_gaussians", budget] if budget else [])
        return run_trainer(monkeypatch, family, *flags, extra_hooks=[hooks])[1]

    check_host(train_model)


class MisalignedPruneHost(InriaHost):
    def _intercept_prune(self, prune, mask):
        prune(mask)
        self.runner.run.rows.follow_prune(mask.flip(0))


class IgnoredSelectionHost(InriaHost):
    def _inject_selection(self, arguments, chosen):
        pass


@pytest.mark.parametrize(
    ("family", "adapter", "message"),
    [
        ("vanilla_2023", MisalignedPruneHost, "does not follow"),
        ("vanilla_2023", IgnoredSelectionHost, "no more than the trainer's own selection"),
        ("compact_3dgs", InriaHost, "linearly"),
    ],
)
def test_conformance_check_reports_faulty_adapter(monkeypatch, family, adapter, message):
    def train_model(hooks, budget):
        harness = TrainerHarness(monkeypatch, family, iterations=45, densify_until_iter=35)
        harness.attach_hooks(hooks, max_gaussians=budget, adapter=adapter)
        return harness.train_iterations(range(1, 46), densify=True).addons

    with pytest.raises(ga.AddonsError, match=message):
        check_host(train_model)


@pytest.mark.parametrize(
    "options", [[], ["stationary"], ["no_uncertain"], ["no_eig_cond"], ["no_saddle", "stationary"]]
)
def test_steepgs_selection_is_preserved_for_each_option(monkeypatch, options):
    def train_with_hooks(hooks):
        harness = TrainerHarness(monkeypatch, "steepgs")
        harness.model.options = ["steepest", *options]
        harness.attach_hooks(hooks)
        return harness.train_iterations(range(1, 21), densify=True).model

    baseline = train_with_hooks([])
    assert 320 < len(baseline._xyz) < 640
    assert has_equal_parameters(baseline, train_with_hooks([RowTagHook()]))


def test_network_in_second_optimizer_is_not_resized(monkeypatch):
    harness, weights = TrainerHarness(monkeypatch), torch.nn.Parameter(torch.ones(160))
    harness.model.optimizer_net = torch.optim.Adam([weights])
    harness.attach_hooks(
        [ScriptedEditHook([1, 2], lambda run: ga.Edit(prune=torch.arange(len(run.primitives.means)) % 2 == 0))]
    )
    harness.train_iterations([1, 2])
    assert (len(harness.model._xyz), len(weights)) == (80, 160)


def test_color_linearity_check_accepts_backward_pass_that_omits_gaussians(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", "--optimizer_type=sparse_adam"])  # selects the accelerated variant
    harness = TrainerHarness(monkeypatch, "vanilla_2024", columns=6)
    harness.render = functools.partial(harness.render, separate_sh=True)
    harness.model._scaling.data.fill_(-5)  # sparse coverage, as at the start of 3DGS-MCMC
    run = harness.attach_hooks([ga.BlurDensifier()]).run
    values = torch.full((len(harness.model._xyz),), 0.5)
    with torch.no_grad(), run.renderer.paint(harness.views[0], values) as (image, gather):
        assert 0 < gather(torch.ones_like(image)) @ values < 0.9 * image.sum()
    assert harness.train_iterations(range(1, 20)).addons.run.counts["BlurDensifier"]["blur updates"]
