"""Stored files: compatibility with earlier releases, untrusted checkpoints and interrupted writes."""

import json
import os
import pathlib
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from harness import PAPER_SHARP_HOOKS, SELECTING_HOOKS, TRAINERS_DIRECTORY, TrainingRecorder, run_trainer

from gs_addons import Hook, SoftOpacityAttenuator, StagedPruner
from gs_addons.cli import main
from gs_addons.engine.events import parse_event
from gs_addons.hooks.presets import PRESETS
from gs_addons.hosts.options import RunOptions
from gs_addons.hosts.resuming import resolve_run

FIXTURES = pathlib.Path(__file__).parents[1] / "fixtures"
# The command that wrote format_1.pt, which was interrupted in iteration 37.
TRAIN_FLAGS = "train --iterations 120 --max-side 32 --max-gaussians 120 --addons sharp+denoise --device cpu --output"
requires_trainer = pytest.mark.skipif(sys.version_info < (3, 9), reason="the built-in trainer needs Python 3.9")


def run_train(output):
    return main([*TRAIN_FLAGS.split(), str(output)])


@requires_trainer
def test_format_1_checkpoint_restores_all_state_and_resumes(tmp_path, caplog):
    from gs_addons.datasets.demo import demo_scene
    from gs_addons.trainer.loop import Trainer
    from gs_addons.trainer.settings import TrainerConfig

    stored, checkpoint = (torch.load(FIXTURES / "format_1.pt", weights_only=True) for _ in range(2))
    settings = TrainerConfig("sharp+denoise", iterations=120, max_side=32, max_gaussians=120, sh_degree=0)
    restored = Trainer(demo_scene(32), settings, torch.device("cpu"), checkpoint).build_checkpoint()
    for key in ("parameters", "statistics", "generator"):
        torch.testing.assert_close(restored[key], stored[key], rtol=0, atol=0)
    torch.testing.assert_close(restored["optimizer"]["state"], stored["optimizer"]["state"], rtol=0, atol=0)
    hook_state = stored["optimizer"]["gs_addons"]
    del hook_state["surplus"]  # only the removed usage pruner read this and the `usage` rows
    hook_state["rows"] = {name: rows for name, rows in hook_state["rows"].items() if not name.startswith("usage")}
    assert hook_state["format"] == 1 and hook_state["rows"]["blur.momentum"].any()
    actual = restored["optimizer"]["gs_addons"]
    for name in ("Annealer", "FewViewRegularizer", "GridDensifier", "KernelFusion"):  # added after the fixture
        assert not actual["counts"].pop(name)
    added_rows = [name for name in actual["rows"] if name not in hook_state["rows"]]
    assert not any(actual["rows"].pop(name).any() for name in added_rows)
    torch.testing.assert_close({key: actual[key] for key in hook_state}, hook_state, rtol=0, atol=0)

    shutil.copy(FIXTURES / "format_1.pt", tmp_path / "checkpoint.pt")
    assert run_train(tmp_path) == 0
    assert "resuming from" in caplog.text and caplog.text.count("reinitialized") == 2
    assert caplog.text.count(f"reinitialized {', '.join(added_rows)}:") == 2  # once for each load


@requires_trainer
def test_old_compact_checkpoint_resumes_without_settings_of_removed_hooks(tmp_path, caplog):
    checkpoint = torch.load(FIXTURES / "format_1.pt", weights_only=True)
    checkpoint["run"].update(addons="compact", addons_set=["error.views=3, prune.stages=2", "pace.full_run=1"])
    torch.save(checkpoint, tmp_path / "checkpoint.pt")
    assert main([*TRAIN_FLAGS.split(), str(tmp_path), "--addons", "compact"]) == 2
    assert main([*TRAIN_FLAGS.split(), str(tmp_path), "--addons", "compact", "--addons-set", "prune.stages=2"]) == 0
    assert "resuming from" in caplog.text


def test_previous_sharp_checkpoint_is_not_pruned_again_after_densification(monkeypatch, tmp_path):
    """Until 0.3.0, `sharp` had these hooks, and SoftOpacityAttenuator pruned at the end of densification."""
    previous = "--addons", f"{PAPER_SHARP_HOOKS}+gs_addons:Annealer", "--checkpoint_iterations", 70, "-m", tmp_path
    expected, _ = run_trainer(monkeypatch, "vanilla_2023", *previous)
    resumed = "--addons", "sharp", "--start_checkpoint", tmp_path / "chkpnt70.pth"
    actual, runner = run_trainer(monkeypatch, "vanilla_2023", *resumed)
    assert runner.status == "finished" and len(actual._xyz) == len(expected._xyz)


@pytest.mark.parametrize("iteration", [30, 65, 90])  # before, during and after the previous recipe's pruning
def test_previous_compact_checkpoint_is_pruned_once(monkeypatch, tmp_path, iteration):
    """Until 0.3.0, `compact` had these hooks, and pruned after the trainer's own densification."""
    recorder, previous = TrainingRecorder(), ("--addons", SELECTING_HOOKS, "--checkpoint_iterations", iteration)
    run_trainer(monkeypatch, "vanilla_2023", *previous, "-m", tmp_path, extra_hooks=[recorder])
    resumed = "--addons", "compact", "--start_checkpoint", tmp_path / f"chkpnt{iteration}.pth"
    model, runner = run_trainer(monkeypatch, "vanilla_2023", *resumed)
    expected = min(recorder.counts[iteration], 0.37 * recorder.counts[min(iteration, 59)])
    assert runner.status == "finished" and len(model._xyz) == pytest.approx(expected, abs=1)


def test_script_patched_by_first_release_runs_and_reverts(tmp_path):
    script = shutil.copy(FIXTURES / "patched_mcmc.py.txt", tmp_path / "train.py")
    shutil.copy(TRAINERS_DIRECTORY / "toy.py", tmp_path)
    command = [sys.executable, "-m", "gs_addons", "run", "--cpu", "train.py", "--addons", "denoise"]
    assert "MomentumSGLD: 99 steps" in subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr
    lines = script.read_text().splitlines()
    assert main(["patch", str(tmp_path), "--revert"]) == 0
    assert script.read_text().splitlines() == [line for line in lines if not line.endswith("# gs_addons")]


class CodeExecutionPayload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@requires_trainer
def test_checkpoint_with_pickled_code_is_rejected_without_execution(tmp_path, capsys):
    torch.save({"format": 1, "run": CodeExecutionPayload(tmp_path / "ran")}, tmp_path / "checkpoint.pt")
    assert run_train(tmp_path) == 2
    assert "is not a gs-addons checkpoint" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint.pt"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_sigkill_during_write_preserves_previous_file(tmp_path):
    (tmp_path / "model.ply").write_bytes(b"good")
    code = (
        "import os, pathlib; from gs_addons.common.files import open_atomic\n"
        "with open_atomic(pathlib.Path('model.ply')) as file:\n"
        "    file.write(b'half'); file.flush(); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path).returncode == -signal.SIGKILL
    assert (tmp_path / "model.ply").read_bytes() == b"good"


@requires_trainer
def test_outputs_are_atomic_and_interrupted_evaluation_does_not_retrain(tmp_path, monkeypatch):
    from gs_addons.trainer import job, loop

    renamed, rename = set(), os.replace
    monkeypatch.setattr(os, "replace", lambda old, new: renamed.add(pathlib.Path(new)) or rename(old, new))
    with monkeypatch.context() as patch:
        patch.setattr(job, "evaluate_model", lambda *_: signal.default_int_handler(signal.SIGINT, None))
        assert run_train(tmp_path) == 130
    monkeypatch.setattr(loop.Trainer, "step", None)
    assert run_train(tmp_path) == 0
    assert json.loads((tmp_path / "metrics.json").read_text())["counts"][-1][0] == 120
    assert main(["compare", "--run", "one", str(tmp_path), "--output", str(tmp_path)]) == 0
    assert len(list(tmp_path.iterdir())) == 10 and set(tmp_path.resolve().iterdir()) == renamed


@requires_trainer
def test_previous_fast_checkpoint_resumes_with_stored_iteration_count(tmp_path, caplog):
    """Commit 10f5347 wrote it in iteration 880 of 900, with --addons-set blur.threshold=1.5."""
    shutil.copy(FIXTURES / "previous_fast.pt", tmp_path / "checkpoint.pt")
    flags = "train --max-side 32 --max-gaussians 120 --addons fast --device cpu --output"
    assert main([*flags.split(), str(tmp_path)]) == 0
    assert "resuming from" in caplog.text
    assert json.loads((tmp_path / "metrics.json").read_text())["settings"]["iterations"] == 900


@pytest.mark.skipif(sys.version_info < (3, 9), reason="the checkpoint holds a scalar of NumPy 2")
def test_previous_fast_host_checkpoint_resumes_without_removed_settings(monkeypatch):
    """Commit 10f5347 wrote it in iteration 25 of 50, with --addons_set pace.shorten=0.5 and --max_gaussians 100."""
    model, runner = run_trainer(monkeypatch, "vanilla_2023", "--start_checkpoint", FIXTURES / "previous_fast.pth")
    assert runner.run.iteration == 100 and 5 <= runner.run.counts["ShortSchedule"]["steps"] < 24
    assert len(model._xyz) <= 100 and all(values.isfinite().all() for values in model.get_rows())


@pytest.fixture
def run_stored_script(monkeypatch, tmp_path):
    """Runs the script that commit 378ad55 patched, from one of the checkpoints that it wrote."""
    if sys.version_info < (3, 9):
        pytest.skip("the checkpoints hold a scalar of NumPy 2")
    script = shutil.copy(FIXTURES / "378ad55" / "train.py.txt", tmp_path / "train.py")

    def run_script(name, *flags, **options):
        flags = "-m", tmp_path, "--start_checkpoint", FIXTURES / "378ad55" / name, *flags
        return run_trainer(monkeypatch, script, *flags, patch=False, **options)

    return run_script


class MeansRecorder(Hook):
    means = None

    def after_backward(self, run):
        if self.means is None:
            self.iteration, self.means = int(run.iteration), run.primitives.means.clone()


def test_rescaled_fast_checkpoint_continues_at_same_fraction_without_jitter(run_stored_script, caplog):
    """It is from iteration 25 of 60, and the script's own count is 100."""
    recorder = MeansRecorder()
    _, runner = run_stored_script("fast.pth", extra_hooks=[recorder])
    stored = torch.load(FIXTURES / "378ad55" / "fast.pth")[0]
    offsets = torch.stack([stored[-2]["gs_addons"]["rows"][f"regularize.{axis}"] for axis in "xyz"], dim=1)
    assert recorder.iteration == 42 and offsets.any() and torch.equal(recorder.means, stored[1] - offsets)
    assert (runner.status, runner.run.iteration, runner.run.budget) == ("finished", 100, 100)
    assert "no hook state" not in caplog.text and "does not use" not in caplog.text


def test_resumed_run_keeps_stored_hooks_after_its_preset_changes(run_stored_script, monkeypatch):
    monkeypatch.setitem(PRESETS, "compact", PRESETS["denoise"])
    model, runner = run_stored_script("compact.pth")
    assert runner.status == "finished" and len(model._xyz) == 36  # as in the run that wrote the checkpoint
    assert StagedPruner(keep=0.37, stages=6, span=0.3) in runner.hooks


def test_checkpoint_with_removed_hooks_resumes_with_the_others(run_stored_script, caplog):
    _, runner = run_stored_script("removed_hooks.pth", "--addons", "gs_addons:StagedPruner")
    assert runner.status == "finished" and "ShortRunPacer, SoftOpacityAttenuator, which this run" in caplog.text
    optimizer = SimpleNamespace(**torch.load(FIXTURES / "378ad55" / "removed_hooks.pth")[0][-2])
    hooks, options = resolve_run(optimizer, None, RunOptions())
    assert hooks == [SoftOpacityAttenuator(), StagedPruner()] and options.max_gaussians == 100


def test_run_record_keeps_every_stored_key(monkeypatch, tmp_path):
    stored = json.loads((FIXTURES / "378ad55" / "gs_addons_run.json").read_text())
    record = run_trainer(monkeypatch, "vanilla_2023", "--addons", "fast")[1].build_record()
    assert record["format"] == stored["format"] and stored.keys() <= record.keys()
    assert stored["schedule"].keys() <= record["schedule"].keys() and all(map(parse_event, stored["events"]))


@pytest.mark.skipif(sys.version_info < (3, 9), reason="the checkpoint holds a scalar of NumPy 2")
def test_stored_compact_checkpoint_finishes_pruning_from_its_stored_peak(monkeypatch):
    """Release 0.3.0 wrote it in iteration 65 of 100, when it had pruned from --max_gaussians 120 to 83."""
    model, runner = run_trainer(monkeypatch, "vanilla_2023", "--start_checkpoint", FIXTURES / "previous_compact.pth")
    assert runner.status == "finished" and len(model._xyz) == int(0.37 * 120)
    assert all(values.isfinite().all() for values in model.get_rows())
