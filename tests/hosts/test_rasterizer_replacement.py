"""The presets replace a trainer's compiled rasterizer only while gs_addons' gives the same results."""

import itertools
import sys

import pytest
from harness import TrainerHarness, has_equal_parameters, run_trainer

import gs_addons as ga
from gs_addons.hosts import rasterizer_replacement
from gs_addons.ops import backend
from gs_addons.rasterizer.variants import MODULE_NAME


@pytest.fixture(autouse=True)
def simulate_gpu(monkeypatch):
    """Replace on the CPU back end, with a clock by which the trainer's rasterizer takes 3 s and gs_addons' 1 s."""
    monkeypatch.setattr("gs_addons.hosts.runner.backend", type("Backend", (), {**vars(backend), "has_driver": bool}))
    set_durations(monkeypatch, 3, 1)


def set_durations(monkeypatch, trainer_seconds, own_seconds):
    readings = itertools.cycle([0, trainer_seconds, 0, own_seconds])
    monkeypatch.setattr(rasterizer_replacement, "_read_clock", lambda _: next(readings))


def train_fork(monkeypatch, edit_inputs=dict, edit_image=lambda image, _: image, hook=None, members=()):
    """Return the harness, and the iterations in which the fork's rasterizer rendered the training image."""
    harness, iterations = TrainerHarness(monkeypatch), []
    module = sys.modules[MODULE_NAME]
    vars(module).update(members)
    original = module.GaussianRasterizer.forward

    def forward(self, **inputs):
        image, radii = original(self, **edit_inputs(inputs))
        return edit_image(image, self.raster_settings), radii

    forward.__signature__ = original.__signature__
    module.GaussianRasterizer.forward = forward
    runner = harness.attach_hooks([hook or ga.KernelFusion()])
    for iteration in range(1, 41):
        harness.model.active_sh_degree = int(iteration > 20)
        render_count = runner.run.counts["KernelFusion"].get("renders", 0)
        harness.train_iterations([iteration])
        iterations += [iteration] * (runner.run.counts["KernelFusion"].get("renders", 0) == render_count)
    return harness, iterations


def scale_gradient(name, factor):
    def edit_inputs(inputs):
        return {**inputs, name: inputs[name] * factor - inputs[name].detach() * (factor - 1)}

    return edit_inputs


def test_matching_rasterizer_is_replaced_until_run_ends(monkeypatch, caplog):
    harness, iterations = train_fork(monkeypatch)
    assert iterations == [1, 2] and "at 3.0 times its speed" in caplog.text
    harness.addons.finish()
    assert not hasattr(sys.modules[MODULE_NAME].GaussianRasterizer.forward, "gs_addons_original")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        *(
            ({"edit_inputs": scale_gradient(name, 1.05)}, f"its gradient of {name} differs")
            for name in ("means3D", "means2D", "opacities", "scales", "rotations", "shs")
        ),
        ({"edit_image": lambda image, _: 1.01 * image}, "its image differs"),
        ({"members": {"set_phase": print}}, "its interface is modified"),
        ({"hook": ga.KernelFusion(rasterizer=False)}, ""),
    ],
)
def test_modified_rasterizer_is_kept(monkeypatch, caplog, options, cause):
    assert len(train_fork(monkeypatch, **options)[1]) == 40 and cause in caplog.text


def test_faster_rasterizer_is_kept(monkeypatch, caplog):
    set_durations(monkeypatch, 1, 2)
    assert len(train_fork(monkeypatch)[1]) == 40 and "because it is faster" in caplog.text


def test_rasterizer_that_differs_in_later_phase_renders_all_of_that_phase(monkeypatch):
    _, iterations = train_fork(monkeypatch, edit_image=lambda image, settings: image * (1 + 0.1 * settings.sh_degree))
    assert iterations == [1, 2, *range(21, 41)]


def test_difference_without_new_arguments_is_found_by_periodic_comparison(monkeypatch):
    calls = itertools.count()  # the first three iterations make seven calls
    _, iterations = train_fork(monkeypatch, edit_image=lambda image, _: image * (1 + 0.1 * (next(calls) > 7)))
    assert iterations[:2] == [1, 2] and 3 < iterations[2] < 15 and iterations[2:] == list(range(iterations[2], 41))


@pytest.mark.parametrize("family", ["vanilla_2023", "vanilla_2024", "mip_splatting", "pixel_gs", "mcmc"])
def test_preset_replaces_each_variant(monkeypatch, family):
    counts = run_trainer(monkeypatch, family, "--addons", "fast", "--iterations", 30)[1].run.counts
    assert counts["KernelFusion"]["renders"] > 25


def test_baseline_after_abandoned_run_is_unchanged(monkeypatch):
    harness, _ = train_fork(monkeypatch)
    render_count = harness.addons.run.counts["KernelFusion"]["renders"]
    ga.attach(harness.model, "none", opt=harness.opt)
    harness.render(harness.views[0])
    assert harness.addons.run.counts["KernelFusion"]["renders"] == render_count


def test_comparison_leaves_training_unchanged(monkeypatch):
    models = [train_fork(monkeypatch, hook=ga.KernelFusion(rasterizer=flag))[0].model for flag in (True, False)]
    assert has_equal_parameters(*models)
