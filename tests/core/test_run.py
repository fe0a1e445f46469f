import re

import pytest
from harness import TRAINERS_DIRECTORY, ScriptedEditHook, TrainerHarness

import gs_addons as ga

MANUAL = (TRAINERS_DIRECTORY.parents[1] / "docs" / "writing-hooks.md").read_text("utf-8")


def test_run_exposes_only_documented_attributes_and_rejects_assignment(monkeypatch):
    received, harness = [], TrainerHarness(monkeypatch)
    harness.attach_hooks([ScriptedEditHook([1], received.append)])
    harness.train_iterations([1])
    (run,) = received
    table = MANUAL[MANUAL.index("| `run.` |") :].split("\n\n")[0]
    documented = {name for row in table.splitlines()[2:] for name in re.findall(r"`(\w+)", row.split("|")[1])}
    assert {name for name in dir(run) if name[0] != "_"} == documented
    assert {name for name in dir(run.rows) if name[0] != "_"} == {"declare", "reset"}
    with pytest.raises(AttributeError, match=r"cannot set run\.budget"):
        run.budget = 5
    assert isinstance(run, ga.Run)
