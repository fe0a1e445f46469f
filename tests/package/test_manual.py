"""Runs the manual's code blocks on a small trainer and scene, and checks its links and settings tables."""

import configparser
import importlib.util
import os
import re
import shlex
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from harness import TRAINERS_DIRECTORY, TrainerHarness
from processes import CPU_LAUNCHER, run_forked

pytest.importorskip("pycolmap")

from scenes import colmap_original, run_cli  # noqa: F401

import gs_addons as ga
from gs_addons.hooks.presets import PRESETS

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
SMALL_RUN_FLAGS = "--iterations", 30, "--max-side", 24, "--max-gaussians", 200
EXTRA_FLAGS_BY_COMMAND = {
    "train": SMALL_RUN_FLAGS,
    "compare": (*SMALL_RUN_FLAGS, "--seeds", 1),
    "prune": ("--max-side", 24, "--fine-tune", 2),
}


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.S)


def collect_code_blocks(language):
    return [
        pytest.param(code, id=f"{page.stem}-{index}")
        for page in PAGES
        for index, code in enumerate(read_code_blocks(page, language))
    ]


@pytest.mark.parametrize("code", collect_code_blocks("python"))
def test_python_block_runs(monkeypatch, code):
    from gsplat_example import Config, Runner

    harnesses = []

    def build_small_scene():
        harnesses.append(TrainerHarness(monkeypatch, columns=10, iterations=40, densify_until_iter=35))
        return harnesses[-1].model, harnesses[-1].opt, harnesses[-1].views, harnesses[-1].render

    def run_training_loop(addons):
        harnesses[-1].addons = addons
        harnesses[-1].train_iterations(range(1, 41), densify=True)

    gaussians, opt, views, render_view = build_small_scene()
    gsplat_runner = Runner(Config())
    namespace = {
        **locals(),
        "__name__": "__main__",
        "ga": ga,
        "torch": torch,
        "scene": type("Scene", (), {"getTrainCameras": lambda _: views})(),
        "groups": [{"name": group["name"], "params": group["params"]} for group in gaussians.optimizer.param_groups],
        "splats": gsplat_runner.splats,
        "optimizers": gsplat_runner.optimizers,
        "image": torch.rand(3, 8, 8),
        "target": torch.rand(3, 8, 8),
        "sigma": torch.ones(8, 8),
    }
    predefined_names = set(namespace)
    exec(code, namespace)
    assert set(namespace) - predefined_names - {"__builtins__"}


@pytest.fixture(scope="module")
def finished_run(colmap_original, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("finished")
    flags = *SMALL_RUN_FLAGS, "--iterations", 200, "--max-gaussians", 900, "--output", output_directory
    assert run_cli("train", colmap_original, *flags) == 0
    return output_directory


def create_placeholder_files(directory, scene, finished_run):
    """Create the files that the shell blocks name, such as path/to/trainer, SCENE and MODEL.ply."""
    for path in (".", "path/to/trainer", "path/to/gaussian-splatting"):
        (directory / path).mkdir(parents=True, exist_ok=True)
        shutil.copy(TRAINERS_DIRECTORY / "vanilla_2023.py", directory / path / "train.py")
        (directory / path / "render.py").write_text("import diff_gaussian_rasterization")
    (directory / "my_hooks.py").write_text(read_code_blocks(ROOT / "docs" / "writing-hooks.md", "python")[0])
    toy = (TRAINERS_DIRECTORY / "toy.py").read_text()
    (directory / "toy.py").write_text(
        toy.replace("    return parser", "    parser.add_argument('-s'), parser.add_argument('-r')\n    return parser")
    )
    for path in ("examples", "path/to/gsplat/examples"):
        (directory / path).mkdir(parents=True)
        shutil.copy(TRAINERS_DIRECTORY / "gsplat_example.py", directory / path / "simple_trainer.py")
        shutil.copy(TRAINERS_DIRECTORY / "toy.py", directory / path)
    for name in ("a1", "a2", "b1", "b2", "run"):
        shutil.copytree(finished_run, directory / "output" / name)
    shutil.copy(finished_run / "point_cloud.ply", directory / "MODEL.ply")
    for name in ("SCENE", "garden", "room"):
        shutil.copytree(scene, directory / name)


def run_script_on_cpu(script, *arguments):
    flags = [token for token in arguments if token != "default"] + ["--iterations", "20"] * (script == "train.py")
    flags = ["200" if previous == "--final_gaussians" else token for previous, token in zip(["", *flags], flags)]
    result = run_forked(*CPU_LAUNCHER, script, *flags)
    assert result.returncode == 0, result.stderr


def assert_help_lists_arguments(script, *arguments):
    with mock.patch.dict(os.environ, COLUMNS="999"):
        result = run_forked(ROOT / script, "--help")
    assert result.returncode == 0, result.stderr
    expected = {argument for argument in arguments if argument.startswith("--")}
    for flag, value in zip(arguments, arguments[1:]):
        if flag in ("--suites", "--only", "--models", "--runs"):
            expected.update(value.split(","))
    assert expected <= set(re.split(r"[\s,()]+", result.stdout))


def check_shell_line(program, *arguments):
    if program == "gs-addons" and arguments[0] == "run":
        run_script_on_cpu(*(token for token in arguments[1:] if token != "--cpu"))
    elif "--demo" in arguments:  # tests/hosts/test_forks.py runs the slow smoke test
        assert run_cli(*arguments[:-1]) == 0
    elif arguments[0] == "compare" and "--trainer" in arguments:  # tests/report runs the slow jobs
        with mock.patch("gs_addons.commands.compare.run_jobs", side_effect=StopIteration), pytest.raises(StopIteration):
            run_cli(*arguments)
    elif program == "gs-addons":
        assert run_cli(*arguments, *EXTRA_FLAGS_BY_COMMAND.get(arguments[0], ())) == 0
    elif program == "python" and arguments[0].startswith("benchmarks/"):
        assert_help_lists_arguments(*arguments)
    elif program == "python" and arguments[0] == "-m":  # tests/kernels runs the build
        assert importlib.util.find_spec(arguments[1])
    elif program == "python":
        run_script_on_cpu(*arguments)
    elif program == "pip":  # .ci/run and .ci/package test the installation
        setup_config = configparser.ConfigParser()
        setup_config.read(ROOT / "setup.cfg")
        assert set(re.findall(r"[\[,](\w+)", arguments[-1])) <= set(setup_config["options.extras_require"])
    elif program == "pytest":
        assert all((ROOT / token).exists() for token in arguments if not re.match(r"-|\d+$|loadfile", token))
    elif program == "ns-train":  # tests/hosts/test_nerfstudio.py runs it
        assert f"{arguments[0]} = " in (ROOT / "setup.cfg").read_text()
    else:
        assert [program, *arguments] == ["python3", "-m", "venv", ".venv"]


@pytest.mark.parametrize("code", collect_code_blocks("sh"))
def test_shell_block_runs(code, colmap_original, finished_run, tmp_path, monkeypatch, request):
    create_placeholder_files(tmp_path, colmap_original, finished_run)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    request.addfinalizer(lambda: sys.modules.pop("my_hooks", None))
    for line in re.split(r"\n|&&", code.strip()):
        tokens = [token for token in shlex.split(line, comments=True) if not re.match(r"[A-Z_]+=", token)]
        check_shell_line(Path(tokens[0]).name, *tokens[1:])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_resolve_to_files_and_headings(page):
    for relative_path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / relative_path if relative_path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_hooks_page_documents_every_setting():
    sections = (ROOT / "docs" / "hooks.md").read_text("utf-8").split("\n## ")
    for hook in (hook for names in [*PRESETS, "gs_addons:LongAxisSplitter"] for hook in ga.preset(names)):
        (section,) = (text for text in sections if text.startswith(type(hook).__name__))
        assert all(f"`{name}`" in section for name in [f"{hook.key}.", *vars(hook)])
