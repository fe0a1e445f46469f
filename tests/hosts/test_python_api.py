"""Arguments of `attach` and `with_hooks`, and resuming through them."""

import copy

import pytest
import torch
from bare_optimizer import get_group_parameters, make_groups, run_optimizer_steps
from harness import TrainerHarness

import gs_addons as ga


class CustomHook(ga.Hook):
    pass


def train_until_checkpoint(*hooks, **options):
    """Return the running optimizer, and an undecorated copy of it with its checkpoint."""
    optimizer = run_optimizer_steps(ga.with_hooks(*hooks, iterations=40, **options)(torch.optim.Adam(make_groups())), 8)
    groups = [{**group, "params": [copy.deepcopy(group["params"][0])]} for group in optimizer.param_groups]
    return optimizer, torch.optim.Adam(groups), copy.deepcopy(optimizer.state_dict())


@pytest.mark.parametrize("loads_first", [True, False])
def test_omitted_hooks_and_counts_are_restored(loads_first):
    hooks = ga.MomentumSGLD(drift=0.2), ga.CoherenceSplitter(fraction=0.05)
    expected, actual, checkpoint = train_until_checkpoint(*hooks, final_gaussians=250)
    if loads_first:
        actual.load_state_dict(checkpoint)
    ga.with_hooks(iterations=40)(actual)
    if not loads_first:
        actual.load_state_dict(checkpoint)
    means = [get_group_parameters(run_optimizer_steps(optimizer, 32))[0] for optimizer in (expected, actual)]
    assert set(actual.addons.hooks) == set(hooks) and len(means[0]) == 250 and torch.equal(*means)


def test_custom_hook_must_be_passed_again_and_keeps_the_final_count():
    _, optimizer, checkpoint = train_until_checkpoint(CustomHook(), final_gaussians=250)
    optimizer.load_state_dict(checkpoint)
    with pytest.raises(ga.AddonsError, match=r"cannot restore the checkpoint's hooks \(CustomHook\)"):
        ga.with_hooks(iterations=40)(optimizer)
    run_optimizer_steps(ga.with_hooks(CustomHook(), iterations=40)(optimizer), 32)
    assert len(get_group_parameters(optimizer)[0]) == 250


def test_opt_may_be_a_dict(monkeypatch):
    opt = {"iterations": 40, "densify_from_iter": 10, "densify_until_iter": 25, "densification_interval": 6}
    addons = TrainerHarness(monkeypatch).attach_hooks([CustomHook()], opt=opt)
    assert list(addons.run.schedule.densifications) == [12, 18, 24]


def test_optimizer_as_model_is_named_in_the_error():
    with pytest.raises(ga.AddonsError, match="not Adam; use with_hooks"):
        ga.attach(torch.optim.Adam(make_groups()), CustomHook(), iterations=40)


def test_image_operations_work_on_a_device_without_autocast():
    if torch.__version__ < "2.4":
        pytest.skip("the meta device lacks these operators")
    assert ga.ops.photometric_loss(*torch.empty(2, 3, 16, 16, device="meta")).shape == ()
