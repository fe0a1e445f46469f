"""`fast` shortens a run by skipping iteration numbers."""

import json
import pickle

import pytest
import torch
from harness import TRAINERS_DIRECTORY, has_equal_parameters, run_trainer
from hypothesis import given, settings
from hypothesis import strategies as st

import gs_addons as ga
from gs_addons.core import Schedule
from gs_addons.engine.iteration_selector import IterationSelector
from gs_addons.gsplat.example import build_step_arguments

LOOP_HEADER = "    for step in steps:\n"
LOOP_HEADERS = {
    "range in a variable": LOOP_HEADER,
    "range": "    for step in range(steps.start, options.iterations + 1):\n",
    "progress bar": "    for step in __import__('tqdm').tqdm(range(1, options.iterations + 1)):\n",
    "progress bar in a variable": "    bar = __import__('tqdm').tqdm(steps)\n    for step in bar:\n",
    "while": "    step = 0\n    while step < options.iterations:\n        step += 1\n",
}
# Tests of the counter that real forks have, each with the iterations at which it must run.
CONDITIONS = [
    (lambda i: i == 29_999, [29_999]),
    (lambda i: i == (15_000 + 20_006) // 2, [17_503]),
    (lambda i: i - 2 == 10_000 or i == 10_000 + 1, [10_001, 10_002]),
    (lambda i: i in [7001, 16_007], [7001, 16_007]),
    (lambda i: i > 15_000 and i == 15_003, [15_003]),
    (lambda i: 7000 < i < 7002, [7001]),
    (lambda i: i % 3000 == 333, range(333, 30_000, 3000)),
    (lambda i: (i - 1) % 50 == 0, range(1, 30_000, 50)),
    (lambda i: not i % 777, range(777, 30_000, 777)),
    (lambda i: i >= 6000 and i % 1234 == 0, range(6170, 30_000, 1234)),
]


def select_all(step_count, observe=lambda iteration: None):
    selector, selected = IterationSelector(Schedule(30_000, 375, 15_000, 750, stride=30_000 / step_count)), [0]
    while selected[-1] < 30_000:
        iteration = selector.select_iteration(selected[-1] + 1)
        observe(iteration)
        selected.append(int(iteration))
    return selected[1:]


@pytest.mark.parametrize("step_count", [3000, 6500])
@pytest.mark.parametrize(("condition", "expected"), CONDITIONS)
def test_every_iteration_that_the_loop_tests_for_is_selected(condition, expected, step_count):
    actual = []
    selected = select_all(step_count, lambda iteration: condition(iteration) and actual.append(int(iteration)))
    assert actual == list(expected) and step_count <= len(selected) <= 1.02 * step_count


@settings(max_examples=15)
@given(st.integers(3000, 29_999), st.integers(2, 160))
def test_selection_is_increasing_and_covers_every_view_index(step_count, view_count):
    indices, views = set(), list(range(view_count))
    selected = select_all(step_count, lambda iteration: indices.add(views[iteration % view_count]))
    assert selected == sorted(set(selected)) and selected[0] == 1 and selected[-2:] == [29_999, 30_000]
    assert len(indices) == view_count and step_count <= len(selected) <= 1.01 * step_count


def test_membership_in_a_range_selects_only_its_ends():
    selected = select_all(3000, lambda iteration: iteration in range(2000, 2600))
    assert {2000, 2599} <= set(selected) and len(selected) < 3050


def test_probe_is_pickled_as_an_integer():
    probe = IterationSelector(Schedule.create_default(100)).select_iteration(1)
    assert type(probe) is not int and type(pickle.loads(pickle.dumps(probe))) is int


@pytest.fixture
def write_script(tmp_path):
    """The model of the script that it writes has the lists `steps` and `events`."""

    def write_variant(header=LOOP_HEADER):
        source = (TRAINERS_DIRECTORY / "vanilla_2023.py").read_text()
        body = (
            "        model.steps.append(int(step))\n"
            "        model.events += [int(step)] * (step == options.iterations - 13 or step in {43, 44})\n"
        )
        source = source.replace(LOOP_HEADER, f"    model.steps, model.events = [], []\n{header}{body}")
        (tmp_path / "train.py").write_text(source)
        return tmp_path / "train.py"

    return write_variant


@pytest.mark.parametrize("loop", LOOP_HEADERS)
def test_loop_keeps_its_iteration_numbers(monkeypatch, tmp_path, caplog, write_script, loop):
    flags = "--addons", "fast", "-m", tmp_path, "--checkpoint_iterations", 77
    model, runner = run_trainer(monkeypatch, write_script(LOOP_HEADERS[loop]), *flags)
    assert model.events == [43, 44, 87] and model.steps[-1] == 100 and len(model.steps) < 45
    assert (tmp_path / "model.pt").is_file() and type(torch.load(tmp_path / "chkpnt77.pth")[1]) is int
    assert runner.status == "finished" and runner.run.counts["GridDensifier"]["pruned"]
    assert caplog.text.count("training for about 10 steps") == 1


def test_loop_over_another_iterable_is_refused_at_the_start(monkeypatch, write_script):
    script = write_script("    for step in map(int, toy.prepare_steps(model, options)):\n")
    with pytest.raises(SystemExit, match=r"cannot skip iterations .* --iterations 10 "):
        run_trainer(monkeypatch, script, "--addons", "fast")
    assert run_trainer(monkeypatch, script, "--addons", "fast", "--iterations", 10)[1].status == "finished"


@pytest.mark.parametrize(("flags", "step_count"), [(["--iter", 100], 100), (["--iterations=7"], 7)])
def test_explicit_iteration_count_runs_every_step(monkeypatch, caplog, write_script, flags, step_count):
    model, _ = run_trainer(monkeypatch, write_script(), "--addons", "fast", *flags)
    assert model.steps == list(range(1, step_count + 1)) and "training for" not in caplog.text


def test_shortened_run_resumes_at_the_next_number(monkeypatch, tmp_path, caplog, write_script):
    run_trainer(monkeypatch, write_script(), "--addons", "fast", "-m", tmp_path, "--checkpoint_iterations", 33)
    model, runner = run_trainer(monkeypatch, write_script(), "--start_checkpoint", tmp_path / "chkpnt33.pth")
    assert model.steps[0] == 34 and model.events == [43, 44, 87] and len(model.steps) < 30
    assert runner.status == "finished" and "reinitialized" not in caplog.text


@pytest.mark.parametrize("config", [{"addons": "fast"}, {"addons": "fast", "iterations": 12}])
def test_config_file_equals_flags(monkeypatch, tmp_path, config):
    (tmp_path / "config.json").write_text(json.dumps(config))
    actual, runner = run_trainer(monkeypatch, "mcmc", "--config", tmp_path / "config.json")
    expected, _ = run_trainer(monkeypatch, "mcmc", *(f"--{name}={value}" for name, value in config.items()))
    assert runner.run.schedule.step_count == config.get("iterations", 10) and has_equal_parameters(expected, actual)


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("images.bin", (75).to_bytes(8, "little")),
        ("images.txt", b"# header\r\n" + b"1 1 0 0 0 0 0 0 1 a.png\r\n\r\n" * 75),
    ],
)
def test_gsplat_example_is_scaled_by_its_registered_views(tmp_path, name, contents):
    (tmp_path / "sparse" / "0").mkdir(parents=True)
    (tmp_path / "sparse" / "0" / name).write_bytes(contents)
    flag, scaler = build_step_arguments(ga.preset("fast"), ["default", "--data_dir", str(tmp_path)])
    assert flag == "--steps-scaler" and int(30_000 * float(scaler)) == 4000
    assert not build_step_arguments(ga.preset("fast"), ["--max_steps=5"])
    assert not build_step_arguments(ga.preset("sharp"), [])
