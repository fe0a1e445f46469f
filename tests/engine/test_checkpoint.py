"""Pins the stored format of the hook state, so that a rename fails here and not when a user resumes."""

from harness import SELECTING_HOOKS, TrainerHarness

import gs_addons as ga
from gs_addons.core.training_state import get_hook_name
from gs_addons.hooks.final_count import FinalCount


def test_stored_keys_schedule_order_and_hook_names_are_unchanged(monkeypatch):
    harness = TrainerHarness(
        monkeypatch, iterations=60, densify_from_iter=4, densify_until_iter=30, densification_interval=5
    )
    harness.attach_hooks(f"{SELECTING_HOOKS}+denoise", max_gaussians=330, final_gaussians=100)
    stored = harness.train_iterations(range(1, 36), densify=True).model.optimizer.state_dict()["gs_addons"]
    keys = "format iteration start_count previous_densification extent counts numbers schedule hooks budget"
    assert set(stored) == {*keys.split(), "final_count", "rows", "generator", "hook_settings", "history"}
    assert stored["schedule"] == [60, 4, 30, 5, 0]
    assert " ".join(stored["hooks"]) == (
        "Annealer BlurDensifier CoherenceSplitter FisherPruner KernelFusion MomentumSGLD SoftOpacityAttenuator "
        "StagedPruner"
    )
    assert "picks held back" in stored["counts"]["Budget"]
    assert get_hook_name(FinalCount(ga.StagedPruner())) == "FinalCount"
    assert "prune.peak" in stored["numbers"]
    assert "runner.chosen" in stored["rows"]


def test_stored_row_keys_of_replaced_densification_are_unchanged(monkeypatch):
    harness = TrainerHarness(monkeypatch)
    harness.attach_hooks([ga.GridDensifier()])
    stored = harness.model.optimizer.state_dict()["gs_addons"]
    assert stored["hooks"] == ["GridDensifier"]
    assert {"runner.picked", "runner.priority", "runner.gradient"} <= set(stored["rows"])
