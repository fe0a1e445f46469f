"""The order of the hook stages, for each entry point."""

import itertools
import re
from inspect import signature

import pytest
import torch
from bare_optimizer import compute_quadratic_loss, get_group_parameters, make_groups, run_optimizer_steps
from harness import TRAINERS_DIRECTORY, TrainerHarness, run_trainer

import gs_addons as ga

MANUAL = (TRAINERS_DIRECTORY.parents[1] / "docs" / "writing-hooks.md").read_text("utf-8")
STAGES = [name for name, member in vars(ga.Hook).items() if callable(member) and "run" in signature(member).parameters]
EMPTY_SPLIT = ga.Edit(split=ga.Split(torch.zeros(0, dtype=torch.long), {}, {}))


def create_recording_hook(calls):
    def create_stage(name):
        def record_call(hook, run, *rest):
            calls.append((name, run.iteration))
            return EMPTY_SPLIT if name == "plan_densification" else getattr(ga.Hook, name)(hook, run, *rest)

        return record_call

    return type("StageRecorder", (ga.Hook,), {name: create_stage(name) for name in STAGES})()


def test_documented_loop_matches_trainer_call_order(monkeypatch):
    actual, documented = [], []
    run_trainer(
        monkeypatch,
        "vanilla_2023",
        "--iterations",
        40,
        "--densify_until_iter",
        31,
        extra_hooks=[create_recording_hook(actual)],
    )

    scope = {"last": 40, "iteration": 0, "densifies": lambda iteration: iteration in (20, 30)}
    calls = {name: lambda *_, name=name: documented.append((name, scope["iteration"])) for name in STAGES}
    scope.update(dict.fromkeys(("run", "candidates", "max_count", "rows")), hook=type("Hook", (), calls))
    (loop,) = re.findall(r"```text\n(.*?)```", MANUAL, re.S)
    exec(re.sub(r"<.*?>", "pass", loop), scope)
    assert documented == actual and {name for name, _ in actual} == set(STAGES)


def test_decorated_optimizer_calls_after_backward_after_step():
    calls = []
    run_optimizer_steps(ga.with_hooks(create_recording_hook(calls), iterations=2)(torch.optim.Adam(make_groups())), 2)
    iteration = ["render_offsets", "extra_gradients", "learning_rates", "after_backward", "after_update"]
    assert [name for name, _ in calls] == ["setup", *iteration, "after_step", "final_edit", *iteration, "finish"]


@pytest.mark.parametrize("step_count", [19, 20])
def test_decorated_trainer_finishes_once_with_or_without_last_step(monkeypatch, step_count):
    calls, harness = [], TrainerHarness(monkeypatch, iterations=20)
    ga.with_hooks(create_recording_hook(calls), model=harness.model, opt=harness.opt)(harness.model.optimizer)
    harness.train_iterations(range(1, step_count + 1))
    assert [name for name, _ in calls].count("finish") == 1


def test_finish_runs_once_after_early_stop(monkeypatch, caplog):
    calls, harness = [], TrainerHarness(monkeypatch)
    addons = harness.attach_hooks([create_recording_hook(calls)])
    harness.train_iterations([1, 2])
    addons.finish()
    addons.finish()
    assert calls.count(("finish", 2)) == 1 and addons.summary() in caplog.text


class LateEditHook(ga.Hook):
    def final_edit(self, run):
        return ga.Edit(prune=torch.arange(len(run.primitives.means)) >= 77)

    finish = final_edit


def test_final_edit_is_saved_and_edit_from_finish_is_ignored(monkeypatch, tmp_path, caplog):
    run_trainer(monkeypatch, "vanilla_2024", "--iterations", 25, "-m", tmp_path, extra_hooks=[LateEditHook()])
    assert len(torch.load(tmp_path / "model.pt")["_xyz"]) == 77
    assert "ignored the return value of LateEditHook.finish" in caplog.text


def compute_penalty(opacities, scales):
    return 300 * opacities.mean() + 200 * scales.mean()


class Regularizer(ga.Hook):
    def extra_gradients(self, run):
        return run.gradients_of(lambda primitives: compute_penalty(primitives.opacities, primitives.scales))


@pytest.mark.parametrize("step_mode", ["plain", "closure", "keyword", "scaled", "fused"])
def test_extra_gradients_equal_same_term_in_loss(step_mode):
    if step_mode in ("scaled", "fused") and not hasattr(torch.amp, "GradScaler"):
        pytest.skip("GradScaler needs a GPU on this torch version")
    options = {"fused": True} if step_mode == "fused" else {}
    reference, optimizer = (torch.optim.SGD(make_groups(), lr=0.01, **options) for _ in range(2))
    ga.with_hooks(Regularizer(), iterations=9)(optimizer)

    def run_backward(scale=lambda loss: loss):
        optimizer.zero_grad()
        scale(compute_quadratic_loss(optimizer)).backward()

    for _ in range(3):
        reference.zero_grad()
        _, scaling, _, opacity = get_group_parameters(reference)
        (compute_quadratic_loss(reference) + compute_penalty(opacity.sigmoid(), scaling.exp())).backward()
        reference.step()
        if step_mode in ("scaled", "fused"):
            scaler = torch.amp.GradScaler("cpu")
            run_backward(scaler.scale)
            scaler.step(optimizer)
        elif step_mode == "plain":
            run_backward()
            optimizer.step()
        else:
            optimizer.step(run_backward) if step_mode == "closure" else optimizer.step(closure=run_backward)
    torch.testing.assert_close(get_group_parameters(optimizer), get_group_parameters(reference))


@pytest.mark.parametrize("config", [{}, {"strategy_first": True}, {"packed": True, "sparse_grad": True}])
def test_gsplat_calls_hooks_once_per_step_and_applies_gradients(monkeypatch, config):
    pytest.importorskip("gsplat")
    from gsplat_example import Config, Runner

    from gs_addons.cuda_emulation.gsplat import list_replacements
    from gs_addons.gsplat.example import build_strategy

    for replacement in list_replacements():
        monkeypatch.setattr(*replacement)
    calls, trainer = [], Runner(Config(max_steps=8, **config))
    trainer.cfg.strategy = build_strategy(trainer, [create_recording_hook(calls), Regularizer()], None)
    assert trainer.train().splats["opacities"].median() < 0.7
    counts = {name: len(list(group)) for name, group in itertools.groupby(sorted(name for name, _ in calls))}
    assert [counts[name] for name in ("extra_gradients", "learning_rates", "final_edit", "finish")] == [8, 8, 1, 1]


def test_extra_gradient_is_added_once_to_each_row_of_a_sparse_gradient():
    hook = type("ConstantHook", (ga.Hook,), {"extra_gradients": lambda *_: {"means": torch.ones(4, 3)}})()
    shapes = {"xyz": 3, "scaling": 3, "rotation": 4, "opacity": 1}
    groups = [{"name": name, "params": [torch.zeros(4, size, requires_grad=True)]} for name, size in shapes.items()]
    optimizer, means = ga.with_hooks(hook, iterations=9)(torch.optim.SGD(groups, lr=1.0)), groups[0]["params"][0]
    torch.nn.functional.embedding(torch.tensor([2, 0, 2]), means, sparse=True).sum().backward()
    optimizer.step()
    assert means[:, 0].tolist() == [-2, 0, -3, 0]


@pytest.mark.parametrize(
    ("extras", "message"),
    [
        ({"opacity": torch.ones(400)}, "unknown field 'opacity'; use means"),
        ({"means": torch.ones(3)}, r"\[400, 3\]"),
    ],
)
def test_malformed_gradient_error_names_hook(extras, message):
    hook = type("MalformedHook", (ga.Hook,), {"extra_gradients": lambda *_: extras})()
    with pytest.raises(ga.AddonsError, match=f"MalformedHook.*{message}"):
        run_optimizer_steps(ga.with_hooks(hook, iterations=9)(torch.optim.Adam(make_groups())), 1)
