"""Typed events, and `doctor`'s verdict on them."""

import json
import logging

import pytest
from harness import TrainerHarness

import gs_addons as ga
from gs_addons.engine.events import EVENT_FILE_VARIABLE, MESSAGES, Event, EventCode, format_event, read_events
from gs_addons.patching.smoke_test import find_failure, run_smoke_test

# Not imported from smoke_test, so that removing a code there fails a test.
FAILURE_VALUES = "hooks_disabled", "densification_missed", "zero_scores", "hook_never_fired"
FAILURE_VALUES += "out_of_memory", "full_prune_ignored", "late_edit_ignored", "final_count_missed"
FINISHED = Event(EventCode.RUN_FINISHED, None, 60, {"row_count": 1})
SCRIPT = """
from types import SimpleNamespace
from gs_addons.engine.events import MESSAGES, EventCode, EventLog

MESSAGES.update(dict.fromkeys(EventCode, (30, {message!r})))
for code in {codes!r}:
    EventLog(SimpleNamespace(iteration=60)).emit_event(EventCode(code), "SomeHook", cause="a cause", row_count=1)
"""


@pytest.mark.parametrize("message", ["all is well", "turned off, disabled, has not densified, never fired"])
@pytest.mark.parametrize("code", EventCode)
def test_verdict_depends_on_code_and_not_on_message(monkeypatch, code, message):
    monkeypatch.setitem(MESSAGES, code, (logging.WARNING, message))
    failure = find_failure([Event(code, "SomeHook", 7, {}), FINISHED], has_hooks=True)
    assert failure == (message if code.value in FAILURE_VALUES else None)


def test_verdict_requires_finished_run_only_with_hooks():
    assert "before the hooks reached the last iteration" in find_failure([], has_hooks=True)
    assert find_failure([], has_hooks=False) is None


@pytest.mark.parametrize(
    ("codes", "message", "expected"),
    [
        (["zero_scores", "run_finished"], "all is well", "SomeHook skipped pruning at iteration 60: a cause"),
        (["run_finished"], "SomeHook: never fired, turned off", None),
    ],
)
def test_smoke_test_reads_subprocess_events_and_ignores_its_log(tmp_path, codes, message, expected):
    script = tmp_path / "train.py"
    script.write_text(SCRIPT.format(message=message, codes=codes))
    assert run_smoke_test(script, [], tmp_path / "output", on_cpu=False) == expected


def test_runner_events_match_event_file_log_and_summary(monkeypatch, tmp_path, caplog):
    monkeypatch.setenv(EVENT_FILE_VARIABLE, str(tmp_path / "events.jsonl"))
    harness = TrainerHarness(monkeypatch, iterations=32, densify_until_iter=32)
    runner = harness.attach_hooks([ga.LongAxisSplitter()], max_gaussians=300)
    harness.train_iterations(range(1, 33))
    assert [(event.code.value, event.hook, event.iteration) for event in runner.events] == [
        ("budget_enforced", "Budget", 0),
        ("hook_never_fired", "LongAxisSplitter", 32),
        ("run_finished", None, 32),
    ]
    assert read_events(tmp_path / "events.jsonl") == runner.events
    assert json.loads(json.dumps(runner.events[0]._asdict()))["details"] == {"row_count": 320, "budget": 300}
    assert caplog.messages == [format_event(runner.events[0]), runner.summary()]
