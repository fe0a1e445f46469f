"""A preset densifies at the same iterations through every interface."""

import pytest
import torch
import toy
from harness import FAMILIES, TrainerHarness, run_trainer

import gs_addons as ga
from gs_addons.core import Schedule
from gs_addons.core.planning import plan_schedule

# The trainer would densify 22 times, from iteration 16.
OPTIONS = {"iterations": 80, "densify_from_iter": 14, "densify_until_iter": 60, "densification_interval": 2}
SETTINGS = ["grid.steps=5", "grid.growth_end=0.45"]
EXPECTED = [6, 14, 20, 28, 34]


class DensificationRecorder(ga.Hook):
    def __init__(self):
        self.iterations = []

    def before_densify(self, run):
        self.iterations.append(int(run.iteration))


@pytest.mark.parametrize(
    ("addons", "first", "count"), [("fast", 700, 19), ("sharp", 300, 39), ("compact", 300, 19), ("denoise", 600, 144)]
)
def test_planned_densifications_are_among_those_of_3dgs(addons, first, count):
    densifications = plan_schedule(ga.preset(addons), Schedule.create_default(30_000)).densifications
    assert (densifications[0], len(densifications)) == (first, count)
    assert all(iteration % 100 == 0 for iteration in densifications)


def test_growth_end_beyond_the_trainers_statistics_is_an_error():
    with pytest.raises(ga.AddonsError, match="needs a densify_until_iter of 21000"):
        plan_schedule([ga.GridDensifier(growth_end=0.7)], Schedule.create_default(30_000))


@pytest.mark.parametrize("family", FAMILIES)
def test_patched_script_keeps_its_options_and_follows_the_plan(monkeypatch, caplog, family):
    recorder, flags = DensificationRecorder(), [f"--{name}={value}" for name, value in OPTIONS.items()]
    flags += "--addons=compact", f"--addons_set={','.join(SETTINGS)}"
    _, runner = run_trainer(monkeypatch, family, *flags, extra_hooks=[recorder])
    history = runner.build_record()["count_history"]
    growth_iterations = {after[0] for before, after in zip(history, history[1:]) if after[1] > before[1]}
    assert recorder.iterations == EXPECTED and {EXPECTED[0]} < growth_iterations <= set(EXPECTED)
    assert OPTIONS.items() <= vars(runner._host.opt).items()
    assert "GridDensifier replaces the trainer's densification, and densifies 5 times" in caplog.text


@pytest.mark.parametrize("interface", ["attach", "with_hooks"])
def test_python_interfaces_follow_the_plan(monkeypatch, interface):
    harness, recorder, prune_calls = TrainerHarness(monkeypatch, **OPTIONS), DensificationRecorder(), []
    monkeypatch.setattr(toy.Model, "remove_rows", lambda *a, f=toy.Model.remove_rows: prune_calls.append(1) or f(*a))
    hooks = [*ga.preset("compact", SETTINGS), recorder]
    if interface == "attach":
        harness.attach_hooks(hooks)
    else:
        options = {"model": harness.model, "opt": harness.opt, "views": harness.views, "render": harness.render}
        ga.with_hooks(*hooks, **options)(harness.model.optimizer)
    harness.train_iterations(range(1, 61), densify=True)
    assert recorder.iterations == EXPECTED and len(prune_calls) == 2 * 3  # the trainer's other calls are skipped


def test_attach_shortens_a_loop_over_select_iterations(monkeypatch):
    harness, recorder = TrainerHarness(monkeypatch, **OPTIONS), DensificationRecorder()
    runner = harness.attach_hooks([*ga.preset("fast", SETTINGS), recorder])
    harness.train_iterations(runner.select_iterations(range(1, 81)), densify=True)
    assert recorder.iterations == EXPECTED and runner.status == "finished"
    assert runner.run.counts["ShortSchedule"]["steps"] < 30


@pytest.mark.parametrize("is_mcmc", [False, True])
def test_gsplat_strategy_follows_the_plan(monkeypatch, is_mcmc):
    pytest.importorskip("gsplat")
    from gs_addons.cuda_emulation.gsplat import list_replacements
    from gs_addons.gsplat.example import build_strategy

    for owner, name, replacement in list_replacements():
        monkeypatch.setattr(owner, name, replacement)
    import gsplat_example

    trainer, recorder = gsplat_example.Runner(gsplat_example.Config(is_mcmc, max_steps=81)), DensificationRecorder()
    vars(trainer.cfg.strategy).update(refine_start_iter=14, refine_stop_iter=60, refine_every=2)
    trainer.cfg.strategy = build_strategy(trainer, [*ga.preset("compact", SETTINGS), recorder], None)
    with torch.random.fork_rng(devices=[]):
        trainer.train(stop=61)
    assert recorder.iterations == EXPECTED and trainer.cfg.strategy.addons.run.counts["FewViewRegularizer"]["steps"]
