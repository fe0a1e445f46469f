"""On gs_addons' rasterizer, hooks get the same signals without extra renders."""

import sys

import pytest
import torch
from harness import TrainerHarness, has_equal_parameters

import gs_addons as ga
from gs_addons.rasterizer.variants import MODULE_NAME, VARIANTS, build_module_members


class SignalRecorder(ga.Hook):
    def __init__(self):
        self.signals = []

    def setup(self, run):
        run.require(self, frames=True, absolute_gradient=self.reads_gradient)

    def after_backward(self, run):
        frame = run.frame()
        with run.renderer.paint(frame.view, run.primitives.opacities) as (image, gather_pixels):
            self.signals += [image, gather_pixels(frame.target), run.renderer.compute_error_sums(frame, 0.2)]

    reads_gradient = False


def create_harness(monkeypatch, family="vanilla_2023", variant=None):
    """With `variant`, the trainer uses gs_addons' rasterizer. The harness counts its renders."""
    harness = TrainerHarness(monkeypatch, family, background=1.0)
    if variant:
        vars(sys.modules[MODULE_NAME]).update(build_module_members(VARIANTS[variant]))
    render, harness.rendered_views = harness.render, []
    harness.render = lambda view: harness.rendered_views.append(view) or render(view)
    return harness


def test_signals_equal_those_of_extra_renders(monkeypatch):
    results = []
    for variant in (None, "GaussianRasterizer"):
        harness, recorder = create_harness(monkeypatch, variant=variant), SignalRecorder()
        harness.attach_hooks([recorder])
        harness.train_iterations([1]).rendered_views.clear()
        depth_map = harness.train_iterations([2, 3]).addons.run.renderer.render_depth(harness.views[0])
        results.append((harness.model, len(harness.rendered_views), [*recorder.signals, depth_map.depth]))
    (expected_model, expected_count, expected), (model, render_count, actual) = results
    assert (expected_count, render_count) == (10, 3) and has_equal_parameters(expected_model, model)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3)


def test_pass_is_not_reused_if_trainer_warps_its_image(monkeypatch):
    harness = create_harness(monkeypatch, variant="GaussianRasterizer")
    render = harness.render
    harness.render = lambda view: {"render": render(view)["render"].flip(2)}
    runner = harness.attach_hooks([SignalRecorder()])
    harness.train_iterations(range(1, 7))
    assert not runner.run.renderer.reuses_passes


class GradientReader(SignalRecorder):
    reads_gradient = True

    def before_densify(self, run):
        self.gradient = run.absolute_gradient.clone()


def test_absolute_gradient_is_mean_of_mip_splattings_third_column(monkeypatch):
    harness, reader, sums = create_harness(monkeypatch, variant="GaussianRasterizer"), GradientReader(), 0
    variant = VARIANTS["GaussianRasterizer"]._replace(options=VARIANTS["MipRasterizer"].options)
    harness.attach_hooks([reader])
    for iteration in range(1, 21):
        view = harness.views[iteration % 5]
        with monkeypatch.context() as patch:
            patch.setattr(
                sys.modules[MODULE_NAME], "GaussianRasterizer", build_module_members(variant)["GaussianRasterizer"]
            )
            outputs = harness.render(view)
        loss = (outputs["render"] - view.original_image).abs().mean()
        sums += torch.stack([torch.autograd.grad(loss, outputs["screen"])[0][:, 2], outputs["visible"].float()])
        harness.train_iterations([iteration], densify=True)
    assert reader.gradient.any()
    torch.testing.assert_close(reader.gradient, sums[0] / sums[1].clamp(min=1))


def test_reader_is_disabled_if_rasterizer_stops_giving_absolute_gradient(monkeypatch, caplog):
    harness = create_harness(monkeypatch)
    opaque_class = sys.modules[MODULE_NAME].GaussianRasterizer
    vars(sys.modules[MODULE_NAME]).update(build_module_members(VARIANTS["GaussianRasterizer"]))
    harness.attach_hooks([GradientReader()])
    harness.train_iterations([1])
    monkeypatch.setattr(sys.modules[MODULE_NAME], "GaussianRasterizer", opaque_class)
    harness.train_iterations(range(2, 13))
    assert "continues with GradientReader disabled" in caplog.text


def test_absolute_gradient_needs_frames(monkeypatch):
    harness = create_harness(monkeypatch, variant="GaussianRasterizer")
    decorate = ga.with_hooks(GradientReader(), iterations=9, views=harness.views, render=harness.render)
    with pytest.raises(ga.AddonsError, match="absolute screen gradient"):
        decorate(harness.model.optimizer)
