import itertools
import math

import pytest
import torch
from harness import ERROR_BASED_HOOKS, PAPER_SHARP_HOOKS, ScriptedEditHook, TrainerHarness, has_equal_parameters
from hypothesis import given
from hypothesis import strategies as st

import gs_addons as ga
from gs_addons.core.composition import combine_candidates
from gs_addons.hooks.blur_densifier import get_blur_levels

BUILT_IN_HOOKS = ga.preset(
    "sharp+denoise+compact", ["attenuation.every=10", "blur.threshold=0.8", "coherence.fraction=0.02"]
)


def train_model(monkeypatch, hooks, family="vanilla_2023", **options):
    scene_options = {"columns": 10, "size": {"width": 32, "height": 24}}
    harness = TrainerHarness(
        monkeypatch,
        family,
        **scene_options,
        iterations=26,
        densify_from_iter=0,
        densify_until_iter=16,
        densification_interval=5,
    )
    harness.attach_hooks(hooks, seed=0, **options)
    return harness.train_iterations(range(1, 27), densify=True)


@pytest.mark.parametrize(
    "pair", list(itertools.combinations(BUILT_IN_HOOKS, 2)), ids=lambda pair: "+".join(h.key for h in pair)
)
def test_built_in_hook_pairs_are_order_independent(monkeypatch, pair):
    first, second = (train_model(monkeypatch, list(hooks), max_gaussians=150) for hooks in (pair, pair[::-1]))
    assert has_equal_parameters(first.model, second.model) and first.addons.summary() == second.addons.summary()
    assert all(first.addons.run.counts.values())


def test_all_built_in_hooks_give_same_model_in_reverse_order(monkeypatch):
    assert has_equal_parameters(
        train_model(monkeypatch, BUILT_IN_HOOKS).model, train_model(monkeypatch, BUILT_IN_HOOKS[::-1]).model
    )


@pytest.mark.parametrize(
    "names", [f"{PAPER_SHARP_HOOKS}+{ERROR_BASED_HOOKS}", f"{ERROR_BASED_HOOKS}+{PAPER_SHARP_HOOKS}"]
)
def test_blur_selection_is_densified_together_with_error_selection(monkeypatch, names):
    missed = []

    class Splitter(ga.LongAxisSplitter):
        def select(self, run, candidates):
            blurred = (get_blur_levels(run) >= 0.5) & (candidates.gradient >= 0.05)
            vars(self)["blurred"] = blurred.nonzero()[:, 0].tolist()
            return candidates

        def split(self, run, rows):
            missed.append((len(self.blurred), set(self.blurred) - set(rows.tolist())))
            return super().split(run, rows)

    hooks = ga.preset(names, ["blur.threshold=0.5"])
    train_model(monkeypatch, [Splitter() if hook.key == "split" else hook for hook in hooks])
    assert [rows for _, rows in missed] == [set()] * 3 and sum(count for count, _ in missed) > 15


def create_candidates(picked, priority):
    return ga.Candidates(torch.tensor(picked).bool(), torch.tensor(priority).float(), None)


def test_selections_are_united_and_priority_factors_multiply():
    trainer_candidates = create_candidates([1, 1, 1, 0, 0, 0], [2, 2, 2, 0.5, 0, 0.5])
    replacement = create_candidates([0, 0, 1, 1, 1, 0], [4, 4, 4, 4, 4, 4])
    extension = create_candidates([1, 1, 1, 0, 1, 1], [2, 6, 2, 0.5, 3, 0.5])
    picked, priority, _ = combine_candidates(trainer_candidates, [replacement, extension])
    assert picked.tolist() == [False, True, True, True, True, True]
    assert priority.tolist() == [4, 12, 4, 4, 12, 4]


@pytest.mark.parametrize("other_hook_count", [0, 1])
def test_negative_infinite_priority_vetoes_selection(other_hook_count):
    trainer_candidates, veto = create_candidates([1, 0], [2, 0.5]), create_candidates([1, 0], [-math.inf, -math.inf])
    assert not combine_candidates(
        trainer_candidates, [veto, *[create_candidates([1, 1], [9, 9])] * other_hook_count]
    ).picked.any()


CANDIDATES = st.builds(
    create_candidates, *(st.lists(st.sampled_from(v), min_size=4, max_size=4) for v in ([0, 1], [0, 0.5, 1, 4]))
)


@given(trainer_candidates=CANDIDATES, hook_results=st.lists(CANDIDATES, max_size=3))
def test_combined_candidates_ignore_order_and_no_op_hooks(trainer_candidates, hook_results):
    expected = combine_candidates(trainer_candidates, hook_results)
    for order in itertools.permutations([*hook_results, trainer_candidates]):
        assert all(map(torch.equal, combine_candidates(trainer_candidates, order)[:2], expected[:2]))


class First(ScriptedEditHook):
    pass


class Second(ScriptedEditHook):
    pass


@pytest.mark.parametrize("order", [1, -1])
def test_edits_of_one_iteration_share_indices_and_are_applied_together(monkeypatch, order):
    rows = torch.arange(320)

    def create_edit_callback(pruned, split, logit):
        def create_values(count):
            return {"opacity_logits": torch.full((count,), logit)}

        parents = torch.tensor(split)
        change, children = ga.Change(torch.tensor([50]), create_values(1)), create_values(len(split))
        return lambda run: ga.Edit(
            change, ga.Split(parents, children, children), (rows >= pruned[0]) & (rows < pruned[1])
        )

    harness = TrainerHarness(monkeypatch)
    hooks = [
        First([1], create_edit_callback((0, 10), [12, 20, 21], 7.0)),
        Second([1], create_edit_callback((5, 15), [21, 22, 23], 8.0)),
    ]
    addons = harness.attach_hooks(hooks[::order], max_gaussians=320)
    logits = harness.train_iterations([1]).addons.run.primitives.opacity_logits
    assert addons.run.counts == {
        "First": {"changed": 1, "split": 2, "pruned": 10},
        "Second": {"changed": 1, "split": 2, "pruned": 5},
    }
    assert logits[5:9].tolist() == logits[-4:].tolist() == [7, 7, 8, 8]
    assert (len(logits), logits[35]) == (309, 7)


class CopySplitter(ga.Hook):
    def split(self, run, rows):
        return ga.Split(rows, {}, {})


class CustomBlur(ga.BlurDensifier):
    pass


@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        (
            [ERROR_BASED_HOOKS, CopySplitter()],
            "CopySplitter and LongAxisSplitter cannot work together: each would replace the trainer's split",
        ),
        (["denoise", ga.MomentumSGLD(drift=0)], "MomentumSGLD and MomentumSGLD cannot work together"),
        (["sharp", CustomBlur()], "BlurDensifier and CustomBlur cannot work together: .* row state 'blur.logit'"),
    ],
)
@pytest.mark.parametrize("order", [1, -1])
def test_conflicting_hooks_are_rejected_by_name(monkeypatch, hooks, message, order):
    with pytest.raises(ga.AddonsError, match=message):
        TrainerHarness(monkeypatch).attach_hooks(hooks[::order])
