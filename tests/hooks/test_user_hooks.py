"""User-defined hooks given as module:Class."""

import json
import sys

import pytest
import torch
from harness import run_trainer

import gs_addons as ga
from gs_addons.cli import main

SOURCE = """
from dataclasses import dataclass
import gs_addons as ga

@dataclass(frozen=True)
class FaintPruner(ga.Hook):
    keep: int = 50
    label: str = "faint"
    verbose: bool = False

    def final_edit(self, run):
        return ga.Edit(prune=run.primitives.opacities.argsort(descending=True).argsort() >= self.keep)

class Plain(ga.Hook):
    key = "plain"
    fraction = 0.5

    def __init__(self, start, every=3):
        self.start, self.every, self.limit = start, every, 9

class CopySplitter(ga.Hook):
    def split(self, run, rows):
        return ga.Split(rows, {}, {})

def do_nothing():
    pass
"""
requires_built_in_trainer = pytest.mark.skipif(
    sys.version_info < (3, 9), reason="the built-in trainer needs Python 3.9"
)
SMALL_RUN_FLAGS = "--iterations=20", "--max-side=24", "--max-gaussians=300", "--device=cpu", "--output=out"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    (tmp_path / "my_package").mkdir()
    for name in ("my_hooks.py", "my_package/more.py"):
        (tmp_path / name).write_text(SOURCE)
    (tmp_path / "broken.py").write_text("import a_package_that_is_absent")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path])
    yield
    for name in ("my_hooks", "my_package", "my_package.more"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    "module", ["my_hooks", "my_hooks.py", "./my_hooks.py", "my_package.more", "my_package/more.py"]
)
def test_hook_class_is_loaded_from_working_directory(module):
    hooks = ga.preset(
        f"Sharp + {module}:FaintPruner", ["FaintPruner.keep=7,FaintPruner.label=none", "blur.threshold=3"]
    )
    assert (hooks[0].threshold, hooks[-1].keep, hooks[-1].label) == (3, 7, "none")


def test_hook_class_is_loaded_from_installed_package_and_deduplicated():
    assert ga.preset("gs_addons:FisherPruner") == [ga.FisherPruner()]
    assert ga.preset("gs_addons:FisherPruner+denoise") == ga.preset("denoise")


def test_settings_apply_to_arguments_and_attributes_of_plain_class():
    (hook,) = ga.preset("my_hooks:Plain", ["plain.start=1", "Plain.every=4", "plain.fraction=0.25", "plain.limit=2"])
    assert vars(hook) == {"start": 1, "every": 4, "limit": 2, "fraction": 0.25}


@pytest.mark.parametrize(
    ("names", "settings", "message"),
    [
        ("my_hook:FaintPruner", [], "no module my_hook in"),
        (
            "my_hooks:faintpruner",
            [],
            r"my_hooks\.py: faintpruner is not defined; available hooks: FaintPruner, Plain, CopySplitter",
        ),
        ("my_hooks:do_nothing", [], r"do_nothing is not a subclass of gs_addons\.Hook"),
        ("my_hooks:", [], "expected e.g. my_hooks:FaintPruner"),
        ("my_hooks.FaintPruner", [], "module:Class"),
        ("my_hooks:Plain", [], "Plain needs a value for start"),
        ("my_hooks:FaintPruner", ["FaintPruner.kep=1"], "no setting 'kep'; choose from keep, label, verbose"),
        ("my_hooks:FaintPruner", ["FaintPruner.keep=many"], "must be a number, not 'many'"),
        ("my_hooks:FaintPruner", ["FaintPruner.verbose=1"], "must be true or false"),
        ("my_hooks:FaintPruner", ["faint.keep=1"], "available: FaintPruner"),
        (
            "gs_addons:LongAxisSplitter+my_hooks:CopySplitter",
            [],
            "CopySplitter and LongAxisSplitter cannot work together",
        ),
    ],
)
def test_invalid_name_or_setting_raises_clear_error(names, settings, message):
    with pytest.raises(ga.AddonsError, match=message):
        ga.preset(names, settings)


def test_import_error_inside_hook_module_is_propagated():
    with pytest.raises(ModuleNotFoundError, match="a_package_that_is_absent"):
        ga.preset("broken:Hook")


def test_patched_trainer_accepts_user_hook(monkeypatch):
    flags = "--addons", "sharp+my_hooks:FaintPruner", "--addons_set", "FaintPruner.keep=33", "--iterations", 25
    assert len(run_trainer(monkeypatch, "vanilla_2023", *flags)[0]._xyz) == 33


@requires_built_in_trainer
def test_compare_retrains_user_hook_after_source_change(tmp_path):
    names = "compact,my_hooks:FaintPruner+my_hooks:CopySplitter"
    arguments = ["compare", *SMALL_RUN_FLAGS, "--seeds=1", "--addons", names, "--addons-set", "FaintPruner.keep=33"]

    def get_result_mtimes():
        assert main(arguments) == 0
        return {path: path.stat().st_mtime_ns for path in tmp_path.glob("out/scenes/*/*/seed_0-*/metrics.json")}

    first = get_result_mtimes()
    results = json.loads((tmp_path / "out" / "results.json").read_text())
    assert [run["name"] for run in results["runs"]] == names.split(",") and results["runs"][1]["gaussians"] == 33
    assert get_result_mtimes() == first and not any(":" in path.parts[-3] for path in first)
    (tmp_path / "my_hooks.py").write_text(f"{SOURCE}\n# edited")
    assert len(get_result_mtimes().items() - first.items()) == 1


@requires_built_in_trainer
def test_checkpoint_does_not_trigger_hook_import(tmp_path, capsys):
    (tmp_path / "out").mkdir()
    torch.save({"format": 1, "run": {"addons": "my_hooks:FaintPruner"}}, tmp_path / "out" / "checkpoint.pt")
    assert main(["train", *SMALL_RUN_FLAGS]) == 2
    assert (
        "is from a run with addons 'my_hooks:FaintPruner'" in capsys.readouterr().err and "my_hooks" not in sys.modules
    )
