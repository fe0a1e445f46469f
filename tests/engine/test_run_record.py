import json
import shutil
import subprocess
import sys

import pytest
import torch
from harness import TRAINERS_DIRECTORY, ScriptedEditHook, TrainerHarness, TrainingRecorder, load_trainer, run_trainer

import gs_addons as ga
from gs_addons.cli import main
from gs_addons.engine.run_record import RECORD_FILENAME, _read_commit

FLAGS = "--addons", "sharp", "--addons_set", "blur.threshold=1.75", "--max_gaussians", 4321, "--iterations", 40


def read_record(directory):
    return json.loads((directory / RECORD_FILENAME).read_text())


def exhaust_memory(_):
    raise MemoryError


def test_record_describes_the_run(monkeypatch, tmp_path):
    recorder = TrainingRecorder()
    model, _ = run_trainer(monkeypatch, "vanilla_2023", *FLAGS, "-m", tmp_path, extra_hooks=[recorder])
    record = read_record(tmp_path)
    settings = {hook["name"]: hook["settings"] for hook in record["hooks"]}
    assert (record["status"], record["iteration"], record["seed"]) == ("finished", 40, 0)
    assert record["flags"]["addons"] == "sharp" and record["max_gaussians"] == 4321 and record["command"] == sys.argv
    assert settings["BlurDensifier"]["threshold"] == 1.75 and record["versions"]["gs_addons"] == ga.__version__
    assert record["count_history"][0] == [0, 320] and record["count_history"][-1][1] == len(model._xyz)
    assert record["peak_count"] == max(recorder.counts.values()) > 320
    assert 0 < record["hook_seconds"] < record["training_seconds"] and record["peak_memory_bytes"] > 0


def test_history_and_degraded_status_survive_a_resume(monkeypatch, tmp_path):
    hooks, resumed_directory = [ScriptedEditHook([5], exhaust_memory)], tmp_path / "resumed"
    run_trainer(monkeypatch, "vanilla_2023", *FLAGS, "-m", tmp_path, "--checkpoint_iterations", 25, extra_hooks=hooks)
    flags = "--iterations", 40, "-m", resumed_directory, "--start_checkpoint", tmp_path / "chkpnt25.pth"
    _, runner = run_trainer(monkeypatch, "vanilla_2023", *flags, extra_hooks=hooks)
    expected, actual = read_record(tmp_path), read_record(resumed_directory)
    assert runner.status == actual["status"] == "degraded" and actual["count_history"] == expected["count_history"]
    assert [event["iteration"] for event in actual["events"] if event["code"] == "out_of_memory"] == [5]


def test_frequent_checkpoints_do_not_rewrite_the_record(monkeypatch, tmp_path):
    harness = TrainerHarness(monkeypatch)
    addons = harness.attach_hooks([ga.StagedPruner(keep=0.5)], output_directory=tmp_path)
    monkeypatch.setattr("time.perf_counter", lambda: 4.0 * addons.run.iteration)
    stored_iterations = []
    for iteration in range(1, 6):
        harness.train_iterations([iteration]).model.optimizer.state_dict()
        stored_iterations.append(read_record(tmp_path)["iteration"])
    assert stored_iterations == [1, 1, 1, 4, 4] and read_record(tmp_path)["hooks"][0]["settings"]["keep"] == 0.5


def test_unwritable_record_does_not_stop_training(monkeypatch, tmp_path, caplog):
    (tmp_path / RECORD_FILENAME).mkdir()
    run_trainer(monkeypatch, "vanilla_2023", "--addons", "denoise", "--iterations", 3, "-m", tmp_path)
    assert (tmp_path / "model.pt").is_file() and f"cannot write {tmp_path / RECORD_FILENAME}" in caplog.text


@pytest.mark.parametrize(("failing_iteration", "exit_status"), [(2, 3), (99, 0)])
def test_run_command_keeps_the_model_and_reports_a_degraded_run(monkeypatch, tmp_path, failing_iteration, exit_status):
    load_trainer(monkeypatch, "vanilla_2023")  # installs the emulated extensions
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    for name in ("argv", "path"):
        monkeypatch.setattr(sys, name, list(getattr(sys, name)))
    edit = ga.Edit(prune=torch.ones(320, dtype=torch.bool))
    monkeypatch.setattr(ga.FisherPruner, "after_step", lambda _, r: edit if r.iteration == failing_iteration else None)
    script = str(TRAINERS_DIRECTORY / "vanilla_2023.py")
    assert main(["run", script, "--addons", "denoise", "--iterations", "4", "-m", str(tmp_path)]) == exit_status
    assert (tmp_path / "model.pt").is_file()


@pytest.mark.skipif(not shutil.which("git"), reason="needs Git")
def test_commit_is_reported_only_for_a_tracked_script(tmp_path):
    def run_git(*arguments):
        identity = "-c", "user.name=test", "-c", "user.email=test@example.com"
        return subprocess.check_output(["git", *identity, *arguments], cwd=tmp_path, text=True).strip()

    for name in ("train.py", "untracked.py"):
        (tmp_path / name).write_text("pass")
    for arguments in (["init"], ["add", "train.py"], ["commit", "-m", "Add the script"], ["tag", "-am", "v1", "v1"]):
        run_git(*arguments)
    (tmp_path / "train.py").write_text("print()")
    assert _read_commit(tmp_path / "train.py") == f"{run_git('rev-parse', 'HEAD')}-dirty"
    assert _read_commit(tmp_path / "untracked.py") is None


@pytest.mark.parametrize(
    "text",
    [
        "--wandb_key S3CRET", "--wandb-key=S3CRET", "--hf_token S3CRET", "--apiKey S3CRET", "--password -S3CRET",
        "--API_KEY=a=S3CRET", "logger.client_secret=S3CRET", "--url https://user:S3CRET@example.org/a",
        "--url=https://example.org/?access_token=S3CRET&a=1", '--config {"apikey":"S3CRET"}',
        "--addons_set blur.threshold=1,Uploader.token=S3CRET", "--login hf_S3CRETS3CRETS3CRETS3CRET",
    ],
)  # fmt: skip
def test_secrets_are_redacted_and_other_arguments_are_kept(monkeypatch, text):
    class Uploader(ga.Hook):
        token, label = "S3CRET", "kept"

    kept = ["train.py", "-s", "data/monkey", "--keyframes", "5", "--use_auth", "--eval", "--tokenizer=bert"]
    monkeypatch.setattr("sys.argv", [*kept, *text.split(), "-r", "2"])
    record = TrainerHarness(monkeypatch).attach_hooks([Uploader()]).build_record()
    assert "S3CRET" not in json.dumps(record) and record["hooks"][0]["settings"]["label"] == "kept"
    assert record["command"][: len(kept)] == kept and record["command"][-2:] == ["-r", "2"]
