import pytest
import torch
from harness import ScriptedEditHook, TrainerHarness
from hypothesis import given
from hypothesis import strategies as st

import gs_addons as ga
from gs_addons.engine import rows
from gs_addons.engine.rows import Column, Write, edit_rows


def create_columns():
    parameter = torch.nn.Parameter(torch.arange(12.0).view(4, 3))
    return [Column(parameter), Column(torch.arange(1.0, 5), 0.0), Column(torch.arange(4))]


def apply_mixed_edit(columns):
    write = Write(columns[0].tensor, torch.tensor([1, 5]), torch.full((2, 3), -1.0))
    edit_rows(columns, torch.tensor([2, 1]), [write], keep=torch.tensor([False, True, True, False, True, True]))


def test_edit_appends_then_writes_then_drops():
    columns = create_columns()
    apply_mixed_edit(columns)
    assert columns[0].tensor[:, 0].tolist() == [-1, 6, 6, -1]
    assert columns[1].tensor.tolist() == [2, 3, 0, 0]
    assert columns[2].tensor.tolist() == [1, 2, 2, 1]


def test_parameter_keeps_identity_and_trains_while_old_graph_exists():
    columns = create_columns()
    old_loss = columns[0].tensor.square().sum()
    old_loss.backward()
    edit_rows(columns, parents=torch.tensor([0]))
    columns[0].tensor.sum().backward()
    assert torch.equal(columns[0].tensor.grad, torch.ones(5, 3))


@pytest.mark.parametrize("failing_call", range(6))
@pytest.mark.parametrize("error", [RuntimeError("out of memory"), KeyboardInterrupt()])
def test_failed_edit_restores_all_tensors(monkeypatch, failing_call, error):
    calls, replace = iter(range(100)), rows._replace_storage

    def replace_or_fail(tensor, contents):
        if next(calls) == failing_call:
            raise error
        replace(tensor, contents)

    monkeypatch.setattr(rows, "_replace_storage", replace_or_fail)
    columns = create_columns()
    with pytest.raises(type(error)):
        apply_mixed_edit(columns)
    assert all(torch.equal(actual.tensor, expected.tensor) for actual, expected in zip(columns, create_columns()))


class PendingEditHook(ga.Hook):
    """Returns the edit in `pending`, and stores a tag for each row."""

    pending = None

    def setup(self, run):
        run.rows.declare("tag", -1.0)

    def after_step(self, run):
        edit, self.pending = self.pending, None
        return edit


@given(
    st.lists(
        st.tuples(st.sampled_from(["trainer", "prune", "split", "both", "restore", "step"]), st.integers(0, 999)),
        max_size=12,
    )
)
def test_any_edit_sequence_keeps_rows_aligned_and_within_budget(actions):
    with pytest.MonkeyPatch.context() as monkeypatch:
        harness, hook = (
            TrainerHarness(monkeypatch, columns=6, iterations=1000, densify_until_iter=800),
            PendingEditHook(),
        )
        model, state = harness.model, harness.attach_hooks([hook], max_gaussians=40).run.rows
        harness.train_iterations([1])
        for iteration, (action, seed) in enumerate(actions, start=2):
            row_count = len(model._xyz)
            # Tag each row in a parameter, an Adam moment, a trainer buffer and the hook state.
            tags = torch.arange(1.0, row_count + 1)
            model._features_rest.data[:, 0, 0] = state["tag"][:] = model.max_radii2D[:, 0] = tags
            model.optimizer.state[model._features_rest]["exp_avg"][:, 0, 0] = tags
            samples = torch.rand(row_count, generator=torch.Generator().manual_seed(seed))
            split = ga.Split((samples > 0.6).nonzero()[:, 0], {}, {}) if action in ("split", "both") else None
            hook.pending = ga.Edit(split=split, prune=samples < 0.3 if action in ("prune", "both") else None)
            if action == "restore":
                model.restore(model.capture(), harness.opt)
            harness.addons.after_backward(iteration, None, None, None)
            if action == "trainer":
                model.xyz_gradient_accum[:, 0], model.denom[:] = samples, 1
                with torch.no_grad():
                    model.densify_and_prune(0.5, 0.005, 4.0 + seed % 2 * 40, None)
            harness.addons.after_step(iteration)

            tags, is_old = model._features_rest[:, 0, 0].detach(), state["tag"] > 0
            moments = model.optimizer.state[model._features_rest]["exp_avg"][:, 0, 0]
            assert 0 < len(tags) <= 40
            assert {len(tensor) for tensor in [*model.get_rows(), model.denom, moments, is_old]} == {len(tags)}
            assert torch.equal(state["tag"][is_old], tags[is_old])
            assert torch.equal(moments, tags * is_old)
            assert action == "trainer" or torch.equal(model.max_radii2D[:, 0], tags)
            if action == "step":
                model.optimizer.zero_grad(set_to_none=True)
                harness.render(harness.views[0])["render"].sum().backward()
                model.optimizer.step()
                model.optimizer.zero_grad(set_to_none=True)


def test_change_resets_only_moments_of_changed_field(monkeypatch):
    harness = TrainerHarness(monkeypatch)
    harness.attach_hooks(
        [
            ScriptedEditHook(
                [2], lambda run: ga.Edit(ga.Change(torch.tensor([150]), {"opacity_logits": torch.tensor([3.0])}))
            )
        ]
    )
    model = harness.train_iterations([1, 2]).model
    assert model._opacity[150] == 3
    assert (model.optimizer.state[model._opacity]["exp_avg"][149:152, 0] == 0).tolist() == [False, True, False]
    assert model.optimizer.state[model._xyz]["exp_avg"][150].any()


def test_edit_resizes_parameter_in_second_optimizer(monkeypatch):
    harness = TrainerHarness(monkeypatch)
    model = harness.model
    model.sh_optimizer = torch.optim.Adam([model.optimizer.param_groups.pop(2)])
    harness.attach_hooks([ScriptedEditHook([2], lambda run: ga.Edit(prune=torch.arange(320) < 20))])
    harness.run_backward(1)
    model.sh_optimizer.step()
    harness.train_iterations([1, 2, 3])
    assert len(model._features_rest) == len(model.sh_optimizer.state[model._features_rest]["exp_avg"]) == 300
