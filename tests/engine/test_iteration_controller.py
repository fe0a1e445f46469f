import math

import pytest
import torch
from harness import (
    SELECTING_HOOKS,
    ScriptedEditHook,
    TrainerHarness,
    TrainingRecorder,
    get_row_state_tensors,
    has_equal_parameters,
)

import gs_addons as ga
from gs_addons.core.count_policy import CountPolicy
from gs_addons.core.schedule import Schedule
from gs_addons.core.training_state import TrainingState
from gs_addons.ops.ranking import select_top_k

DEFAULT = Schedule(30_000, 500, 15_000, 100)


def test_default_schedule_and_recovery_time():
    assert Schedule.create_default(30_000) == DEFAULT == DEFAULT.reserve_recovery_time()
    assert list(DEFAULT.densifications) == list(range(600, 15_000, 100))
    assert [DEFAULT.get_next_densification(step) for step in (1, 600, 601, 14_901)] == [600, 600, 700, None]
    assert Schedule(7000, 500, 15_000, 100).reserve_recovery_time().growth_end == 5833


def test_budget_limit_follows_square_root_curve():
    states = (
        TrainingState(DEFAULT, 1.0, None, 13_000, start_count=1000, iteration=i) for i in (600, 4100, 14_900, 20_000)
    )
    assert [CountPolicy(state).get_remaining_capacity(0) for state in states] == [2000, 7000, 13_000, 13_000]


def test_ranking_is_stable_and_puts_nan_last():
    priority = torch.tensor([1, math.nan, 5, 5, 9, 1])
    assert select_top_k(priority, priority != 9, 10).tolist() == [2, 3, 0, 5, 1]


def test_budget_densifies_highest_gradients_first(monkeypatch):
    harness = TrainerHarness(monkeypatch, densify_until_iter=21)
    harness.attach_hooks("none", max_gaussians=330)
    model = harness.model
    harness.addons.after_backward(20, None, None, None)
    model.xyz_gradient_accum[:, 0], model.denom[:] = torch.arange(320.0), 1
    with torch.no_grad():
        model.densify_and_prune(1, 0.005, 1000.0, None)
    assert torch.equal(model._xyz[320:], model._xyz[310:320])


def test_untrained_model_over_budget_is_subsampled_uniformly(monkeypatch):
    harness = TrainerHarness(monkeypatch)
    harness.attach_hooks("none", max_gaussians=100)
    assert len(harness.model._xyz) == 100
    assert 35 < (harness.model._xyz[:, 0] > 0).sum() < 65


def test_trained_model_over_budget_loses_invisible_gaussians(monkeypatch):
    harness = TrainerHarness(monkeypatch).train_iterations([1, 2])
    harness.model._xyz.data[::8] += 50
    harness.attach_hooks("none", max_gaussians=280)
    assert harness.train_iterations([3]).model._xyz.abs().max() < 2


def test_pruning_every_gaussian_is_rejected(monkeypatch, caplog):
    harness = TrainerHarness(monkeypatch)
    harness.attach_hooks([ScriptedEditHook([1], lambda run: ga.Edit(prune=torch.ones(320, dtype=torch.bool)))])
    assert len(harness.train_iterations([1]).model._xyz) == 320
    assert "every Gaussian" in caplog.text
    with pytest.raises(ga.AddonsError, match="about to prune every Gaussian"):
        harness.model.prune_points(torch.ones(320, dtype=torch.bool))


def test_out_of_memory_in_hook_is_reported_and_training_continues(monkeypatch, caplog):
    reference, harness = TrainerHarness(monkeypatch).train_iterations(range(1, 6)), TrainerHarness(monkeypatch)

    def exhaust_memory(run):
        with run.renderer.paint(harness.views[0], torch.full((320,), 0.5)):
            torch.empty(1 << 50)

    harness.attach_hooks([ScriptedEditHook([2], exhaust_memory)])
    assert has_equal_parameters(harness.train_iterations(range(1, 6)).model, reference.model)
    assert "ScriptedEditHook ran out of memory at iteration 2" in caplog.text
    assert "1 calls skipped" in harness.addons.summary()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (ga.Edit(prune=torch.tensor([3])), "bool mask of shape"),
        (ga.Edit(change=ga.Change(torch.tensor([320]), {})), "indices below 320"),
        (ga.Edit(change=ga.Change(torch.tensor([1]), {"opacity": torch.ones(1)})), "sets 'opacity'"),
        (ga.Edit(split=ga.Split(torch.tensor([1]), {"means": torch.ones(2, 3)}, {})), "2 means for 1 rows"),
        (torch.ones(320), "must return an Edit"),
    ],
)
def test_malformed_edit_error_names_hook(monkeypatch, edit, message):
    harness = TrainerHarness(monkeypatch)
    harness.attach_hooks([ScriptedEditHook([1], lambda run: edit)])
    with pytest.raises(ga.AddonsError, match=f"ScriptedEditHook.*{message}"):
        harness.train_iterations([1])


def test_hook_state_tracks_unwrapped_edit(monkeypatch):
    harness = TrainerHarness(monkeypatch)
    rows = harness.attach_hooks("sharp").run.rows
    rows["grid.usage.age"].copy_(torch.arange(320))
    harness.model.remove_rows(torch.arange(320) < 5, harness.model.STATISTICS)
    harness.train_iterations([1])
    assert rows["grid.usage.age"].tolist() == list(range(5, 320))


@pytest.mark.parametrize(("addons", "last_iteration"), [(f"{SELECTING_HOOKS}+denoise", 20), ("sharp+denoise", 9)])
def test_non_finite_rows_do_not_affect_hook_state_or_other_rows(monkeypatch, addons, last_iteration):
    """The preset has not pruned by `last_iteration`."""
    harness = TrainerHarness(monkeypatch, iterations=60, densify_until_iter=30)
    model = harness.model
    model._xyz.data[150], model._scaling.data[151], model._opacity.data[152] = math.nan, math.inf, math.nan
    recorder = TrainingRecorder()
    state = harness.attach_hooks([addons, recorder]).run.rows
    harness.train_iterations(range(1, last_iteration), densify=True)
    assert all(tensor.isfinite().all() for tensor in get_row_state_tensors(state))
    run = harness.train_iterations([last_iteration], densify=True).addons.run
    assert run.primitives.finite.logical_not().sum() == 3
    assert harness.train_iterations(range(last_iteration + 1, 61), densify=True).addons.run.primitives.finite.all()


def test_checkpoint_with_newer_format_is_rejected(monkeypatch):
    harness = TrainerHarness(monkeypatch)
    harness.attach_hooks("sharp")
    saved = harness.train_iterations([1]).model.capture()
    assert set(saved[10]) == {"state", "param_groups", "gs_addons"}
    saved[10]["gs_addons"]["format"] += 1
    with pytest.raises(ga.AddonsError, match="format 2"):
        harness.model.restore(saved, harness.opt)


@pytest.mark.parametrize(
    ("names", "settings", "message"),
    [
        ("blurry", [], "unknown preset 'blurry'; choose from none, sharp"),
        ("sharp", ["blur=2"], "expected e.g. blur.threshold=1.5"),
        ("sharp", ["fisher.fraction=0.2"], "matches no hook of this run; available: blur, attenuation"),
        ("sharp", ["blur.treshold=2"], "blur has no setting 'treshold'"),
        ("sharp", ["blur.threshold=high"], "blur.threshold must be a number, not 'high'"),
        ("sharp", ["blur.threshold=nan"], "blur.threshold must be a number from"),
        ("sharp", ["attenuation.every=2.5"], "must be a whole number"),
        ("denoise", ["fisher.score=svd"], "must be removal or trace"),
    ],
)
def test_invalid_setting_error_names_setting(names, settings, message):
    with pytest.raises(ga.AddonsError, match=message):
        ga.preset(names, settings)


def test_presets_combine_and_accept_settings():
    hooks = ga.preset("sharp + denoise+sharp", ["blur.threshold=1.5,attenuation.raise_opacity=True", "sgld.noise=1e5"])
    by_key = {hook.key: hook for hook in hooks}
    assert by_key["blur"] == ga.BlurDensifier(threshold=1.5, update_every=48)
    assert by_key["sgld"] == ga.MomentumSGLD(noise=1e5)
    assert by_key["attenuation"].raise_opacity and len(hooks) == 9


def test_hook_class_instead_of_instance_is_rejected(monkeypatch):
    with pytest.raises(ga.AddonsError, match=r"pass an instance such as BlurDensifier\(\)"):
        TrainerHarness(monkeypatch).attach_hooks([ga.BlurDensifier])
