import copy
import io

import pytest
import torch
from bare_optimizer import compute_quadratic_loss, get_group_parameters, make_groups, run_optimizer_steps
from harness import PAPER_SHARP_HOOKS, ScriptedEditHook, TrainerHarness, has_every_hook_fired

import gs_addons as ga
from gs_addons.cuda_emulation.contracts import SparseGaussianAdam

HAS_CPU_GRAD_SCALER = hasattr(torch.amp, "GradScaler")


def make_decorator(**options):
    return ga.with_hooks(ga.MomentumSGLD(noise=10.0), ga.CoherenceSplitter(), **{"iterations": 40, **options})


def test_decorator_gives_same_result_for_class_factory_and_instance():
    decorated_class = make_decorator()(torch.optim.Adam)
    optimizers = (
        decorated_class(make_groups()),
        make_decorator()(lambda: torch.optim.Adam(make_groups()))(),
        make_decorator()(torch.optim.Adam(make_groups())),
    )
    before = get_group_parameters(optimizers[0])
    for optimizer in optimizers:
        assert isinstance(run_optimizer_steps(optimizer, 40), torch.optim.Adam)
        assert optimizer.addons.run.counts == {"MomentumSGLD": {"steps": 40}, "CoherenceSplitter": {"split": 5}}
        assert torch.equal(get_group_parameters(optimizer)[0], get_group_parameters(optimizers[0])[0])
    assert all(old is new and len(old) == 405 for old, new in zip(before, get_group_parameters(optimizers[0])))
    assert issubclass(decorated_class, torch.optim.Adam)
    assert not hasattr(torch.optim.Adam(make_groups()), "addons")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scheduler_first", [False, True])
def test_lr_scheduler_works_when_created_before_or_after_decoration(scheduler_first):
    optimizer = torch.optim.Adam(make_groups())
    optimizer = optimizer if scheduler_first else make_decorator()(optimizer)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    optimizer = make_decorator()(optimizer) if scheduler_first else optimizer
    run_optimizer_steps(optimizer, 3, lambda: (optimizer.step(), scheduler.step()))
    assert optimizer.param_groups[0]["lr"] == 0.00125
    assert optimizer.addons.run.iteration == 3


def test_step_calls_closure_once_and_returns_loss():
    optimizer, losses = make_decorator()(torch.optim.Adam(make_groups())), []

    def evaluate_loss():
        losses.append(compute_quadratic_loss(optimizer))
        losses[-1].backward()
        return losses[-1]

    assert [optimizer.step(evaluate_loss)] == losses
    assert optimizer.addons.run.counts["MomentumSGLD"]["steps"] == 1


@pytest.mark.skipif(not HAS_CPU_GRAD_SCALER, reason="requires GradScaler and fused Adam on the CPU")
@pytest.mark.parametrize("fused", [False, True])
def test_grad_scaler_preserves_results_and_skips_overflow_step(device, fused):
    unscaled, scaled = (
        ga.with_hooks(ga.MomentumSGLD(), iterations=40)(torch.optim.Adam(make_groups(device=device), fused=fused))
        for _ in range(2)
    )
    run_optimizer_steps(unscaled, 5)
    scaler = torch.amp.GradScaler(device.type, init_scale=1024)
    for factor in (1, 1, 1, 1, 1, float("inf")):
        scaled.zero_grad()
        scaler.scale(factor * compute_quadratic_loss(scaled)).backward()
        scaler.step(scaled)
        scaler.update()
    assert torch.allclose(get_group_parameters(scaled)[0], get_group_parameters(unscaled)[0], atol=1e-6)


def test_sparse_adam_does_not_update_invisible_rows():
    optimizer = ga.with_hooks(ga.MomentumSGLD(), iterations=40)(SparseGaussianAdam)(make_groups(), lr=0.0, eps=1e-15)
    visible = torch.ones(400, dtype=torch.bool)
    run_optimizer_steps(optimizer, 2, lambda: optimizer.step(visible, 400))
    before = get_group_parameters(optimizer)[0].detach().clone()
    visible[:100] = False
    run_optimizer_steps(optimizer, 2, lambda: optimizer.step(visible, 400))
    assert torch.equal((get_group_parameters(optimizer)[0] != before).any(1), visible)


@pytest.mark.parametrize("checkpoint_iteration", [0, 7, 23])
def test_state_dict_resumes_exactly_and_loads_into_stock_adam(checkpoint_iteration):
    uninterrupted = run_optimizer_steps(make_decorator()(torch.optim.Adam(make_groups())), checkpoint_iteration)
    buffer = io.BytesIO()
    torch.save(uninterrupted.state_dict(), buffer)

    def reload_optimizer(wrap):
        groups = [{**group, "params": [copy.deepcopy(group["params"][0])]} for group in uninterrupted.param_groups]
        optimizer = wrap(torch.optim.Adam(groups))
        optimizer.load_state_dict(torch.load(io.BytesIO(buffer.getvalue())))
        return optimizer

    resumed, stock = reload_optimizer(make_decorator(seed=99)), reload_optimizer(lambda optimizer: optimizer)
    for optimizer in (uninterrupted, resumed, stock):
        run_optimizer_steps(optimizer, 40 - checkpoint_iteration)
    assert torch.equal(get_group_parameters(resumed)[0], get_group_parameters(uninterrupted)[0])
    assert resumed.addons.summary() == uninterrupted.addons.summary()


def test_stock_state_dict_resumes_at_adam_step_count(caplog):
    optimizer = make_decorator()(torch.optim.Adam(make_groups()))
    optimizer.load_state_dict(run_optimizer_steps(torch.optim.Adam(make_groups()), 6).state_dict())
    assert run_optimizer_steps(optimizer, 1).addons.run.iteration == 7
    assert "no hook state" in caplog.text


def test_decorator_supports_custom_group_names_and_module_buffers():
    groups, module = make_groups(), torch.nn.Module()
    groups[0]["name"], groups[3]["name"] = "means", "alphas"
    module.register_buffer("labels", torch.arange(400))
    module.register_buffer("background", torch.ones(3))
    pruner = ScriptedEditHook(
        [1, 2], lambda run: ga.Edit(prune=torch.arange(len(run.primitives.means)) >= 4 - run.iteration)
    )
    options = {"iterations": 9, "model": module, "names": {"xyz": "means", "opacity": "alphas"}}
    run_optimizer_steps(ga.with_hooks(pruner, **options)(torch.optim.Adam(groups)), 3)
    assert module.labels.tolist() == [0, 1]
    assert len(module.background) == 3


@pytest.mark.parametrize("host_densifies", [True, False])
def test_all_five_hooks_run_through_decorator(monkeypatch, host_densifies):
    harness = TrainerHarness(monkeypatch)
    if not host_densifies:
        for name in ("densify_and_clone", "densify_and_split", "densify_and_prune", "densification_postfix"):
            monkeypatch.delattr(type(harness.model), name)
    hooks = ga.preset(f"{PAPER_SHARP_HOOKS}+denoise", ["attenuation.every=20"])
    options = {
        "model": harness.model,
        "opt": harness.opt,
        "views": harness.views,
        "render": harness.render,
        "max_gaussians": 600,
    }
    optimizer = ga.with_hooks(*hooks, **options)(harness.model.optimizer)
    before = harness.compute_error()
    harness.train_iterations(range(1, 101), densify=host_densifies)
    assert has_every_hook_fired(optimizer.addons), optimizer.addons.summary()
    assert optimizer.addons.run.counts["BlurDensifier"]["picked"]
    assert 400 < len(harness.model._xyz) <= 600
    assert harness.compute_error() < before / 2


@pytest.mark.parametrize(
    ("hook", "options", "message"),
    [
        (
            ga.BlurDensifier(),
            {},
            r"BlurDensifier needs render= and views=.* a model with the attributes xyz_gradient_accum and denom",
        ),
        (ga.FisherPruner(), {"render": print}, "FisherPruner needs views=;"),
        (ga.FisherPruner(score="trace"), {"render": print, "views": [0]}, "pass target="),
        (ga.MomentumSGLD(), {"iterations": None}, "pass iterations="),
        (ga.MomentumSGLD(), {"names": {"xyz": "means"}}, "no group named 'means'"),
        (ga.MomentumSGLD(), {"names": {"means": "xyz"}}, "the valid keys are"),
        (ga.MomentumSGLD(), {"max_gaussians": 0}, "max_gaussians must be"),
    ],
)
def test_decorator_error_names_missing_or_invalid_argument(hook, options, message):
    with pytest.raises(ga.AddonsError, match=message):
        ga.with_hooks(hook, **{"iterations": 100, **options})(torch.optim.Adam(make_groups()))


def test_decorator_rejects_double_wrapping_empty_model_and_non_adam():
    for optimizer, message in (
        (make_decorator()(torch.optim.Adam(make_groups())), "already has hooks"),
        (torch.optim.Adam(make_groups(0)), "no Gaussians"),
        (torch.optim.SGD(make_groups(), 0.1), "use Adam"),
    ):
        with pytest.raises(ga.AddonsError, match=message):
            make_decorator()(optimizer)


@pytest.mark.parametrize("row_count", [1, 2, 3])
def test_decorator_trains_model_with_few_gaussians(row_count):
    optimizer = run_optimizer_steps(make_decorator()(torch.optim.Adam(make_groups(row_count))), 40)
    assert len(get_group_parameters(optimizer)[0]) == row_count + 5
    assert compute_quadratic_loss(optimizer).isfinite()
