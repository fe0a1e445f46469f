"""Checkpoints store the add-on flags and the hook state."""

import pytest
from harness import SELECTING_HOOKS, TrainingRecorder, has_equal_parameters, run_trainer


@pytest.fixture
def train(monkeypatch, tmp_path):
    def run_stage(*flags, save=0, start=0, **options):
        resume = ["--start_checkpoint", tmp_path / f"chkpnt{start}.pth"] * bool(start)
        return run_trainer(
            monkeypatch, "vanilla_2023", "-m", tmp_path, "--checkpoint_iterations", save, *resume, *flags, **options
        )

    return run_stage


def test_resume_uses_checkpoint_flags_unless_overridden(train, caplog):
    uninterrupted, _ = train(
        "--addons", "sharp", "--addons_set", "blur.threshold=1", "--max_gaussians", "0.4k", save=30
    )
    assert has_equal_parameters(uninterrupted, train(start=30)[0]) and "--max_gaussians 0.4k" in caplog.text
    assert train("--max_gaussians", 500, start=30)[1].run.budget == 500
    assert train("--addons", "denoise", start=30)[1].run.budget == 400
    assert "SoftOpacityAttenuator, which this run does not use" in caplog.text
    assert train("--addons", "none", start=30, save=40)[1] is None
    assert train(start=40)[1] is None


def test_checkpoint_never_imports_user_hook(train):
    train("--addons", "harness:TrainingRecorder", "--iterations", 5, save=3)
    with pytest.raises(SystemExit, match="repeat --addons harness:TrainingRecorder"):
        train(start=3)


@pytest.mark.parametrize(("addons", "kept_fraction"), [("compact", 0.37), ("denoise", 0.91)])
def test_stock_checkpoint_saved_after_prune_iterations_is_still_pruned(train, addons, kept_fraction):
    baseline, _ = train(save=85, patch=False)
    assert len(train("--addons", addons, start=85)[0]._xyz) == pytest.approx(
        kept_fraction * len(baseline._xyz), rel=0.03
    )


@pytest.mark.parametrize("addons", ["compact", "denoise"])
def test_extended_run_without_densification_does_not_prune_again(train, addons):
    flags = "--addons", addons, "--densify_until_iter", 30
    saved_count = len(train(*flags, "--iterations", 50, save=50)[0]._xyz)
    assert saved_count - 1 <= len(train(*flags, start=50)[0]._xyz) <= saved_count + 5


def test_extended_run_with_densification_keeps_one_third_of_new_peak(train):
    flags, recorder = (
        ("--addons", SELECTING_HOOKS, "--densify_until_iter", 9999, "--densify_grad_threshold", 1e-4),
        TrainingRecorder(),
    )
    saved_count = len(train(*flags, "--iterations", 30, save=30)[0]._xyz)
    final_count = len(train(*flags, "--iterations", 90, start=30, extra_hooks=[recorder])[0]._xyz)
    assert final_count > saved_count and final_count == pytest.approx(recorder.counts[74] / 3, abs=1)
