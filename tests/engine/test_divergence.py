"""A run whose training views get clearly worse ends as degraded."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from harness import TRAINERS_DIRECTORY, ScriptedEditHook, TrainerHarness, run_trainer

import gs_addons as ga

FLAGS = "--iterations", 200, "--densify_until_iter", 0
SCRIPT = """
import sys, gs_addons.common.exit_status
def train():
    gs_addons.common.exit_status.set_exit_status(3)
    print("saved")
try:
    train()
    {}
finally:
    print("closed")
"""


def recolor_model(run):
    rows = torch.arange(len(run.primitives.means))
    return ga.Edit(ga.Change(rows, {"colors": torch.zeros(len(rows), 3)}))


def prune_most_rows(run):
    return ga.Edit(prune=torch.arange(len(run.primitives.means)) % 10 > 0)


@pytest.mark.parametrize(("edit", "status"), [(recolor_model, "degraded"), (prune_most_rows, "finished")])
def test_late_loss_of_fit_degrades_run_unless_pruning_explains_it(monkeypatch, tmp_path, caplog, edit, status):
    run_trainer(monkeypatch, "vanilla_2023", *FLAGS, "-m", tmp_path, extra_hooks=[ScriptedEditHook([198], edit)])
    assert json.loads((tmp_path / "gs_addons_run.json").read_text())["status"] == status
    assert ("training diverged: the PSNR of 4 training views fell from" in caplog.text) == (status == "degraded")


def test_measurements_survive_a_resume(monkeypatch, tmp_path):
    flags, hooks = (*FLAGS, "-m", tmp_path), [ScriptedEditHook([198], recolor_model)]
    run_trainer(monkeypatch, "vanilla_2023", *flags, "--checkpoint_iterations", 150, extra_hooks=hooks)
    flags = *flags, "--start_checkpoint", tmp_path / "chkpnt150.pth"
    assert run_trainer(monkeypatch, "vanilla_2023", *flags, extra_hooks=hooks)[1].status == "degraded"


def test_one_ruined_view_degrades_run(monkeypatch, caplog):
    harness = TrainerHarness(monkeypatch, iterations=1000)
    harness.views *= 4

    def render_view(view):
        is_ruined = view is harness.views[2] and runner.run.iteration > 990
        return harness.render(view)["render"] * (not is_ruined)

    runner = harness.attach_hooks([ga.KernelFusion()], render=render_view)
    harness.train_iterations([*range(1, 32), 999])
    assert "the PSNR of one training view fell" in caplog.text


@pytest.mark.parametrize(("ending", "status"), [("pass", 3), ("sys.exit()", 3), ("sys.exit(5)", 5), ("1 / 0", 1)])
def test_exit_status_is_set_after_script_ends_unless_it_fails(tmp_path, ending, status):
    shutil.copy(TRAINERS_DIRECTORY.parents[1] / "gs_addons" / "common" / "exit_status.py", tmp_path)
    script = SCRIPT.replace("gs_addons.common.", "").format(ending)  # without importing torch
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stdout.split()) == (status, ["saved", "closed"])


def test_patched_script_exits_with_degraded_status(monkeypatch, tmp_path):
    monkeypatch.setattr("harness.DEGRADED_EXIT_STATUS", None)  # the harness then lets the exit through
    with pytest.raises(SystemExit, match="3"):
        run_trainer(monkeypatch, "mcmc", *FLAGS, "-m", tmp_path, extra_hooks=[ScriptedEditHook([198], recolor_model)])
    assert (tmp_path / "model.pt").is_file()
