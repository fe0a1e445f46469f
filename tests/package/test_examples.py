import re
import runpy
from pathlib import Path

import pytest
import torch
import toy
from harness import TrainerHarness, run_trainer

EXAMPLES = Path(__file__).parents[2] / "examples"
# Example name: (min_count, max_count, max_loss).
EXPECTED = {
    "custom_hook": (500, 500, 0.01),
    "decorated_optimizer": (4014, 4014, 0.01),
    "own_trainer": (1400, 1500, 0.12),
}
HOOK_NAMES = {
    "abs_gs": "AbsoluteGradientSelector",
    "error_densifier": "ErrorDensifier",
    "mini_splatting": "DepthReinitializer",
    "revising_densification": "ErrorSelector",
}


def load_hook(example, **settings):
    return runpy.run_path(str(EXAMPLES / f"{example}.py"))[HOOK_NAMES[example]](**settings)


def test_every_example_is_tested_and_hooks_are_under_40_lines():
    assert {path.stem for path in EXAMPLES.glob("*.py")} == {*EXPECTED, *HOOK_NAMES}
    assert all(len((EXAMPLES / f"{name}.py").read_bytes().splitlines()) < 40 for name in HOOK_NAMES)


@pytest.mark.parametrize("example", EXPECTED)
def test_example_reaches_expected_count_and_loss(capsys, example):
    runpy.run_path(str(EXAMPLES / f"{example}.py"), run_name="__main__")
    count, loss = re.fullmatch(r"(\d+) Gaussians, loss (.+)\n", capsys.readouterr().out).groups()
    min_count, max_count, max_loss = EXPECTED[example]
    assert min_count <= int(count) <= max_count
    assert float(loss) < max_loss


def test_error_selector_adds_five_percent_in_textured_half(monkeypatch):
    harness = TrainerHarness(monkeypatch)
    harness.attach_hooks([load_hook("revising_densification")])
    y = harness.train_iterations(range(1, 21), densify=True).model._xyz[:, 1]
    assert len(y) == 336 and (y[320:] > 0).all()


def test_absolute_gradient_selector_densifies_where_signed_gradient_is_below_threshold(monkeypatch):
    flags, counts = ("--iterations", 26, "--densify_until_iter", 21, "--densify_grad_threshold", 1), []
    for threshold in (1, 0.002):
        hook = load_hook("abs_gs", threshold=threshold)
        counts.append(len(run_trainer(monkeypatch, "mip_splatting", *flags, extra_hooks=[hook])[0]._xyz))
    assert counts[0] == 320 < counts[1] < 640
    with pytest.raises(SystemExit, match="needs a trainer with an absolute screen gradient"):
        run_trainer(monkeypatch, "vanilla_2023", *flags, extra_hooks=[hook])


def test_depth_reinitializer_moves_hidden_gaussians_to_surface(monkeypatch):
    pytest.importorskip("scipy")
    harness = TrainerHarness(monkeypatch, densify_grad_threshold=1)
    model = harness.model
    model._xyz.data[:16, 2] = -50  # behind the cameras
    harness.attach_hooks([load_hook("mini_splatting", every=20)])
    harness.train_iterations(range(1, 21), densify=True)
    x, y, z = model._xyz.detach().unbind(1)
    assert len(z) == 320 and z.abs().max() < 0.05 and x.std() > 0.4
    colors = 0.5 + 0.2821 * model._features_dc.detach()[:, 0]
    assert (colors - toy.compute_wall_texture(x, y).T).abs().median() < 0.01
    torch.testing.assert_close(model._opacity.sigmoid(), torch.full((320, 1), 0.1))
