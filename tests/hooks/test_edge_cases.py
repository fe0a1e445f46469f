"""End-to-end runs on edge cases. Each must end with a finite model within its budget, or with a clear error."""

import math
import weakref

import pytest
import torch
import toy
from error_densifier import ErrorDensifier
from harness import (
    PAPER_SHARP_HOOKS,
    SELECTING_HOOKS,
    TrainerHarness,
    TrainingRecorder,
    get_row_state_tensors,
    has_equal_parameters,
    run_trainer,
)

import gs_addons as ga
from gs_addons.engine import rows as row_editing
from gs_addons.hooks.presets import select_settings
from gs_addons.hosts import wrap_method
from gs_addons.hosts.lazy_views import LazyViews

SHORT_SCHEDULE = {"iterations": 40, "densify_from_iter": 5, "densify_until_iter": 25}
parametrize_presets = pytest.mark.parametrize("addons", ["sharp+denoise", "compact", SELECTING_HOOKS, "fast+compact"])


def create_hooks(addons):
    return ga.preset(addons, select_settings(addons, ["attenuation.every=10"]))


def train_and_validate(harness, addons, **options):
    run = harness.attach_hooks(create_hooks(addons), max_gaussians=400, **options).run
    harness.train_iterations(range(1, 41), densify=True)
    assert 0 < len(harness.model._xyz) <= 400
    assert all(tensor.isfinite().all() for tensor in [*harness.model.get_rows(), *get_row_state_tensors(run.rows)])
    return harness


def keep_gaussians(harness, count):
    harness.model.prune_points((torch.arange(320) - 150) % 320 >= count)
    return harness


@parametrize_presets
@pytest.mark.parametrize("count", [1, 3])
def test_training_succeeds_with_very_few_gaussians(monkeypatch, addons, count):
    train_and_validate(keep_gaussians(TrainerHarness(monkeypatch, **SHORT_SCHEDULE), count), addons)


def test_empty_model_is_rejected(monkeypatch):
    with pytest.raises(ga.AddonsError, match="the model has no Gaussians"):
        keep_gaussians(TrainerHarness(monkeypatch), 0).attach_hooks("compact")


@parametrize_presets
def test_nonfinite_rows_are_never_copied_and_are_pruned_first(monkeypatch, addons):
    harness, nonfinite_counts = TrainerHarness(monkeypatch, **SHORT_SCHEDULE), []

    class FiniteStateChecker(ga.Hook):
        def after_update(self, run):
            assert all(tensor.isfinite().all() for tensor in get_row_state_tensors(run.rows))
            nonfinite_counts.append(int((~run.primitives.finite).sum()))

    model = harness.model
    model._xyz.data[150], model._scaling.data[151], model._opacity.data[152] = math.inf, math.nan, math.nan
    model._rotation.data[153] = -math.inf
    harness.attach_hooks([*create_hooks(addons), FiniteStateChecker()])
    harness.train_iterations(range(1, 41), densify=True)
    assert (max(nonfinite_counts), nonfinite_counts[-1]) == (4, 0)


@parametrize_presets
@pytest.mark.parametrize("empty_view_count", [1, 5])
def test_training_succeeds_when_views_contain_no_gaussians(monkeypatch, addons, empty_view_count):
    harness = TrainerHarness(monkeypatch, **SHORT_SCHEDULE)
    for view in harness.views[:empty_view_count]:
        view.world_view_transform[3, 2] = -50
    assert len(train_and_validate(harness, addons).model._xyz) >= 70


@parametrize_presets
@pytest.mark.parametrize("intensity", [0.0, 0.9])
def test_error_decreases_on_constant_images(monkeypatch, addons, intensity):
    harness = TrainerHarness(monkeypatch, **SHORT_SCHEDULE)
    for view in harness.views:
        view.original_image.fill_(intensity)
    before = harness.compute_error()
    assert train_and_validate(harness, addons).compute_error() < before


@parametrize_presets
def test_training_succeeds_with_mixed_image_sizes_down_to_one_pixel(monkeypatch, addons):
    harness = TrainerHarness(monkeypatch, **SHORT_SCHEDULE)
    harness.views[1:] = [toy.Camera(1, 1, 48), toy.Camera(2, 64, 1), toy.Camera(3, 1, 1), toy.Camera(4, 97, 131)]
    train_and_validate(harness, addons)


def test_hook_state_is_finite_on_4k_image(monkeypatch):
    harness = TrainerHarness(
        monkeypatch, columns=4, densify_from_iter=0, densification_interval=1, densify_until_iter=2
    )
    harness.views[:] = [toy.Camera(0, 3840, 2160)]
    state = harness.attach_hooks([ga.BlurDensifier(), ErrorDensifier()]).run.rows
    harness.run_backward(1)
    assert all(state[name].isfinite().all() and state[name].any() for name in ("blur.momentum", "error.sum"))


@parametrize_presets
def test_masked_pixels_do_not_affect_model(monkeypatch, addons):
    def train_model(masked_content):
        harness = TrainerHarness(monkeypatch, **SHORT_SCHEDULE)
        clean = {view: view.original_image.clone() for view in harness.views}
        mask = (torch.arange(64) >= 24).float().expand(1, 48, 64)
        for view in harness.views:
            view.alpha_mask = mask
        runner = harness.attach_hooks(create_hooks(addons), max_gaussians=400, seed=0)
        wrap_method(
            runner,
            "after_backward",
            lambda call, i, v, image, _: call(i, v, image, clean[v] + masked_content * (1 - mask)),
        )
        return harness.train_iterations(range(1, 41), densify=True).model

    assert has_equal_parameters(train_model(0), train_model(torch.rand(3, 48, 64)))


@pytest.mark.parametrize("background", ["--white_background", "--random_background"])
def test_compact_supports_nonblack_backgrounds(monkeypatch, background):
    model, _ = run_trainer(monkeypatch, "vanilla_2023", "--addons", "compact", "--final_gaussians", 150, background)
    assert len(model._xyz) == 150 and all(values.isfinite().all() for values in model.get_rows())


@pytest.mark.parametrize(("addons", "min_load_count"), [("sharp+denoise", 250), ("fast", 20)])
def test_five_thousand_views_are_loaded_lazily(monkeypatch, addons, min_load_count):
    harness, live_views, live_counts = (
        TrainerHarness(monkeypatch, columns=4, size={"width": 8, "height": 6}, **SHORT_SCHEDULE),
        weakref.WeakSet(),
        [],
    )

    def load_view(index):
        live_counts.append(len(live_views))
        view = toy.Camera.__new__(toy.Camera)
        vars(view).update(vars(harness.views[index % 5]))
        live_views.add(view)
        return view

    train_and_validate(harness, addons, views=LazyViews(5000, load_view))
    assert min_load_count < len(live_counts) < 2000 and max(live_counts) <= 2  # a grid split loads every eighth


@parametrize_presets
def test_autocast_and_tf32_do_not_affect_model(monkeypatch, request, addons):
    reference = train_and_validate(TrainerHarness(monkeypatch, **SHORT_SCHEDULE), addons, seed=0)
    torch.backends.cuda.matmul.allow_tf32 = True
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", False))
    harness = TrainerHarness(monkeypatch, **SHORT_SCHEDULE)
    runner = harness.attach_hooks(create_hooks(addons), max_gaussians=400, seed=0)
    for owner, name in ((runner, "after_backward"), (runner, "after_step"), (harness.model.optimizer, "step")):
        monkeypatch.setattr(owner, name, torch.autocast("cpu")(getattr(owner, name)))
    assert has_equal_parameters(harness.train_iterations(range(1, 41), densify=True).model, reference.model)


@pytest.mark.parametrize("addons", [f"{PAPER_SHARP_HOOKS}+denoise", SELECTING_HOOKS])
def test_default_schedule_with_200_iterations_warns_and_prunes(monkeypatch, caplog, addons):
    default_flags = "--densify_from_iter", 500, "--densify_until_iter", 15_000, "--opacity_reset_interval", 3000
    recorder = TrainingRecorder()
    flags = "--iterations", 200, "--addons", addons, *default_flags
    model, _ = run_trainer(monkeypatch, "vanilla_2023", *flags, extra_hooks=[recorder])
    assert "too short for any densification" in caplog.text
    assert recorder.counts[165] == 320 > recorder.counts[166]
    assert all(values.isfinite().all() for values in model.get_rows())


@parametrize_presets
@pytest.mark.parametrize("failing_operation", ["render", "edit"])
def test_intermittent_out_of_memory_keeps_model_consistent(monkeypatch, caplog, addons, failing_operation):
    harness, calls = TrainerHarness(monkeypatch, **SHORT_SCHEDULE), []

    def inject_oom(function):
        def call_or_raise(*arguments):
            calls.append(None)
            if len(calls) % (7 if failing_operation == "render" else 3) == 0:
                raise RuntimeError("CUDA out of memory")
            return function(*arguments)

        return call_or_raise

    if failing_operation == "edit":
        monkeypatch.setattr(row_editing, "_write_rows", inject_oom(row_editing._write_rows))
    train_and_validate(
        harness, addons, render=inject_oom(harness.render) if failing_operation == "render" else harness.render
    )
    model = harness.model
    moments = [
        tensor
        for state in model.optimizer.state.values()
        for tensor in state.values()
        if torch.is_tensor(tensor) and tensor.dim()
    ]
    assert {len(tensor) for tensor in [*model.get_rows(), *moments, model.denom]} == {len(model._xyz)}
    assert "ran out of memory" in caplog.text
