"""`fast` shortens the small trainers' 100 iterations to 20."""

import json

import pytest
from harness import has_equal_parameters, run_trainer

from gs_addons import patched


def test_checkpoint_beyond_the_planned_length_trains_further(monkeypatch, tmp_path):
    run_trainer(monkeypatch, "vanilla_2023", "--iterations", 25, "--checkpoint_iterations", 25, "-m", tmp_path)
    flags = "--addons", "fast", "--start_checkpoint", tmp_path / "chkpnt25.pth", "-m", tmp_path / "resumed"
    _, runner = run_trainer(monkeypatch, "vanilla_2023", *flags)
    assert runner.run.iteration == 45 and (tmp_path / "resumed" / "model.pt").is_file()


def test_later_models_of_earlier_runs_are_moved_and_kept(monkeypatch, tmp_path):
    names = "iteration_7", "iteration_20", "iteration_100"
    for path in [*(f"point_cloud/{name}" for name in names), "point_cloud_previous/iteration_100"]:
        (tmp_path / path).mkdir(parents=True)
        (tmp_path / path / "point_cloud.ply").write_text(path)
    run_trainer(monkeypatch, "vanilla_2023", "--addons", "fast", "-m", tmp_path)
    assert {path.name for path in (tmp_path / "point_cloud").iterdir()} == {"iteration_7", "iteration_20"}
    archived = {path.parent.name: path.read_text() for path in tmp_path.glob("point_cloud_previous/*/*.ply")}
    assert archived == {
        "iteration_100": "point_cloud_previous/iteration_100",
        "iteration_100.1": "point_cloud/iteration_100",
    }


@pytest.mark.parametrize("config", [{"addons": "fast"}, {"addons": "fast", "iterations": 12}])
def test_config_file_equals_flags(monkeypatch, tmp_path, config):
    (tmp_path / "config.json").write_text(json.dumps(config))
    actual, runner = run_trainer(monkeypatch, "mcmc", "--config", tmp_path / "config.json")
    expected, _ = run_trainer(monkeypatch, "mcmc", *(f"--{name}={value}" for name, value in config.items()))
    assert runner.run.iteration == config.get("iterations", 20) and has_equal_parameters(expected, actual)


def test_length_from_an_unknown_config_format_is_refused(monkeypatch, tmp_path):
    monkeypatch.setattr(patched, "read_json_config", lambda _: {})
    (tmp_path / "config.json").write_text('{"iterations": 12}')
    with pytest.raises(SystemExit, match="changed --addons or --iterations after parsing"):
        run_trainer(monkeypatch, "mcmc", "--addons", "fast", "--config", tmp_path / "config.json")
