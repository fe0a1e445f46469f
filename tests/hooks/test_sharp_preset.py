import pytest
import torch
import torch.nn.functional as F
from harness import PAPER_SHARP_HOOKS, TrainerHarness, TrainingRecorder, run_trainer
from oracles import compute_reference_blur, compute_reference_photometric_error

import gs_addons as ga
from gs_addons.core.run import Frame
from gs_addons.hooks.blur_densifier import get_blur_levels
from gs_addons.hooks.blur_objective import compute_blur_map_gradient, compute_detail_weight

SINGLE_INTERVAL = {
    "iterations": 400,
    "densify_from_iter": 150,
    "densify_until_iter": 201,
    "densification_interval": 100,
}


def fit_blur_levels(harness):
    """Fit the colors of a fixed grid that is too coarse for the texture, through one interval of blur updates."""
    for group in harness.model.optimizer.param_groups:
        group["lr"] *= group["name"] == "f_dc"
    harness.model._opacity.data += 3
    harness.attach_hooks([ga.BlurDensifier()])
    return harness.train_iterations(range(1, 201)).addons.run


def select_gaussians(run, gradient=0.5):
    gradients = torch.full_like(run.primitives.opacities, gradient)
    return ga.BlurDensifier().select(run, ga.Candidates(gradients >= 1, gradients, gradients)).picked


def get_region_masks(run):
    x, y, _ = run.primitives.means.unbind(1)
    return (x.abs() < 0.9) & (y > 0.15) & (y < 0.7), (x.abs() < 0.9) & (y < -0.3) & (y > -0.7)


@pytest.mark.parametrize(
    ("family", "background"), [("vanilla_2023", 0.0), ("vanilla_2024", 1.0), ("mip_splatting", 0.0)]
)
def test_blur_densifier_selects_underresolved_texture_but_not_flat_sky(monkeypatch, family, background):
    run = fit_blur_levels(TrainerHarness(monkeypatch, family, background, **SINGLE_INTERVAL))
    texture, sky = get_region_masks(run)
    assert select_gaussians(run)[texture].float().mean() > 0.3
    assert not select_gaussians(run)[sky].any()
    # The trainer's selection is kept, and a blurred Gaussian needs 0.05 of the gradient threshold.
    assert select_gaussians(run, 1.0).all()
    assert torch.equal(select_gaussians(run, 0.05), select_gaussians(run))
    assert not select_gaussians(run, 0.049).any()


def test_blur_densifier_does_not_select_resolved_texture(monkeypatch):
    harness = TrainerHarness(monkeypatch, **SINGLE_INTERVAL)
    harness.model._features_dc.data.normal_()
    harness.model._opacity.data += 3
    for view in harness.views:
        view.original_image = harness.render(view)["render"].detach()
    harness.model._opacity.data -= 3
    assert not select_gaussians(fit_blur_levels(harness)).any()


def test_masked_pixels_do_not_count_as_blur(monkeypatch):
    harness = TrainerHarness(monkeypatch, **SINGLE_INTERVAL)
    for view in harness.views:
        view.alpha_mask = (torch.arange(64) < 32).float().expand(1, 48, 64)
    run = fit_blur_levels(harness)
    x, texture = run.primitives.means[:, 0], get_region_masks(run)[0]
    assert select_gaussians(run)[texture & (x < -0.1)].float().mean() > 0.3
    assert not select_gaussians(run)[x > 0.35].any()


def test_blur_level_is_resolution_independent_above_reference_pixels(monkeypatch):
    def measure_median_level(factor, reference):
        harness = TrainerHarness(monkeypatch, size={"width": 64 * factor, "height": 48 * factor}, **SINGLE_INTERVAL)
        view = harness.views[0]
        target = F.interpolate(
            torch.rand(1, 3, 12, 16, generator=torch.Generator().manual_seed(0)),
            scale_factor=4 * factor,
            mode="bicubic",
        )[0]
        blurred = ga.ops.variable_blur(target, torch.full_like(target[0], 1.2 * factor))
        harness.model._opacity.data += 5
        hook = ga.BlurDensifier(reference_pixels=reference)
        return float(
            hook.measure_blur_map(
                harness.attach_hooks([hook]).run.renderer, Frame(view, blurred, target, None), 320
            ).median()
        )

    assert measure_median_level(1, 64 * 48) == pytest.approx(1.2, rel=0.35)
    assert measure_median_level(3, 64 * 48) == pytest.approx(measure_median_level(1, 64 * 48), rel=0.15)
    assert measure_median_level(3, 10**6) != pytest.approx(measure_median_level(1, 10**6), rel=0.5)


def test_blur_objective_matches_paper():
    image, target, levels = torch.rand(3, 30, 40), torch.rand(3, 30, 40), 0.15 * torch.rand(30, 40)
    exact = levels.double().requires_grad_()
    loss = compute_reference_photometric_error(
        image.double(), compute_reference_blur(target.double(), 20 * exact)
    ).mean()
    (0.9 * loss + 0.1 * ((1 - compute_detail_weight(target, None)) * exact).mean()).backward()
    gradient = compute_blur_map_gradient(Frame(None, image, target, None), levels, 0.1, 10**6)
    assert (gradient - exact.grad).norm() < 1e-3 * exact.grad.norm()


def test_detail_weight_approximates_full_resolution_definition(monkeypatch):
    target = TrainerHarness(monkeypatch, size={"width": 130, "height": 100}).views[0].original_image
    error = compute_reference_photometric_error(target, ga.ops.variable_blur(target, torch.full((100, 130), 20.0)))
    assert (compute_detail_weight(target, None) - error / error.max()).abs().mean() < 0.01


@pytest.mark.parametrize("shape", [(3, 1, 50), (3, 50, 1), (3, 20, 20)])
@pytest.mark.parametrize("masked", [False, True])
def test_blur_gradient_is_finite_on_black_thin_and_masked_images(shape, masked):
    black, mask = torch.zeros(shape), torch.zeros(shape[1:], dtype=torch.bool) if masked else None
    assert compute_blur_map_gradient(Frame(None, black, black, mask), black[0], 0.1, 30).isfinite().all()


@pytest.mark.parametrize("family", ["vanilla_2023", "vanilla_2024", "pixel_gs"])
def test_paint_ignores_background_and_sh_and_gathers_with_same_weights(monkeypatch, family):
    values, pixels, maps = torch.rand(320), torch.rand(48, 64), []
    for background in (0.0, 1.0):
        harness = TrainerHarness(monkeypatch, family, background)
        harness.model._features_rest.data += background
        with harness.attach_hooks("sharp").run.renderer.paint(harness.views[0], values) as (painted, gather_pixels):
            assert float(gather_pixels(pixels) @ values) == pytest.approx(float((painted * pixels).sum()), rel=1e-4)
            maps.append(painted)
    assert torch.allclose(*maps, atol=1e-5)
    assert 0.3 < maps[0].mean() < 0.5


def test_blur_update_preserves_trainer_gradients_and_rng_state(monkeypatch):
    states = []
    for hooks in ("none", ga.preset(PAPER_SHARP_HOOKS)):
        torch.manual_seed(0)
        harness = TrainerHarness(monkeypatch, "vanilla_2024")
        addons = harness.attach_hooks(
            hooks, render=lambda view, harness=harness: torch.rand(1).numel() and harness.render(view)
        )
        harness.run_backward(20)
        states.append(
            [*(p.grad for g in harness.model.optimizer.param_groups for p in g["params"]), torch.get_rng_state()]
        )
    assert addons.run.counts["BlurDensifier"] == {"blur updates": 1}
    assert all(torch.equal(*pair) for pair in zip(*states))


def test_hooks_run_at_expected_iterations_of_default_schedule(monkeypatch):
    default_schedule = {
        "iterations": 30_000,
        "densify_from_iter": 500,
        "densify_until_iter": 15_000,
        "densification_interval": 100,
    }
    harness, recorder, resets = TrainerHarness(monkeypatch, columns=4, **default_schedule), TrainingRecorder(), []
    monkeypatch.setattr(ga.BlurDensifier, "_update_logits", lambda *_: None)
    monkeypatch.setattr(type(harness.model), "reset_opacity", lambda model: resets.append(1))
    addons, image = (
        harness.attach_hooks([ga.preset(PAPER_SHARP_HOOKS), recorder]),
        torch.zeros(3, 1, 1),
    )
    for iteration in range(1, 15_600):
        addons.after_backward(iteration, None, image, image)
        with torch.no_grad():
            if 500 < iteration < 15_000 and iteration % 100 == 0:
                harness.model.densify_and_prune(2e-4, 0.005, 4.0, None)
            if iteration % 3000 == 0:
                harness.model.reset_opacity()
        addons.after_step(iteration)
    updates = list(range(501, 14_901))
    assert recorder.get_event_iterations("BlurDensifier", "blur updates") == updates
    assert recorder.get_event_iterations("SoftOpacityAttenuator", "attenuations") == list(range(1000, 15_000, 500))
    assert not resets


def test_attenuation_is_deferred_to_next_densification(monkeypatch):
    recorder = TrainingRecorder()
    flags = (
        "--addons",
        PAPER_SHARP_HOOKS,
        "--addons_set",
        "attenuation.every=25",
        "--densify_until_iter",
        81,
    )
    run_trainer(monkeypatch, "vanilla_2023", *flags, extra_hooks=[recorder])
    assert recorder.get_event_iterations("SoftOpacityAttenuator", "attenuations") == [30, 50, 80]


@pytest.mark.parametrize("raise_opacity", [False, True])
def test_attenuation_matches_formula_with_blur_levels_before_reset(monkeypatch, raise_opacity):
    harness = TrainerHarness(monkeypatch, columns=4)
    run = harness.attach_hooks(
        [ga.BlurDensifier(threshold=20), ga.SoftOpacityAttenuator(every=20, raise_opacity=raise_opacity)]
    ).run
    assert torch.allclose(get_blur_levels(run), torch.tensor(0.3))
    harness.run_backward(20)
    opacities, levels = torch.linspace(0.006, 0.999, 16), torch.linspace(0.1, 19, 16)
    harness.model._opacity.data[:, 0], run.rows["blur.logit"][:] = opacities.logit(), (levels / 20).logit()
    with torch.no_grad():
        harness.model.densify_and_prune(1.0, 0.005, 4.0, None)
    harness.addons.after_step(20)
    weights = (levels / 20) ** 0.01
    expected = (1 - weights) * opacities + weights * 0.5
    assert torch.allclose(run.primitives.opacities, expected if raise_opacity else torch.minimum(expected, opacities))
    assert torch.allclose(get_blur_levels(run), torch.tensor(0.3))


@pytest.mark.parametrize(("copies", "hidden_count"), [(1, 0), (1000, 10)])
def test_least_used_gaussians_are_recycled_only_after_one_epoch(monkeypatch, copies, hidden_count):
    harness = TrainerHarness(monkeypatch, densify_grad_threshold=4e-3)
    harness.model._xyz.data[:10, 2] = -50  # behind the cameras
    harness.attach_hooks("sharp", views=harness.views * copies)
    harness.train_iterations(range(1, 45), densify=True)
    assert (harness.model._xyz[:, 2] < -40).sum() == hidden_count
