"""One of two gloo workers, each on a mock GPU that enforces NCCL's constraints.

Usage: ranks_worker.py RANK OUTPUT_DIRECTORY
"""

import datetime
import sys
from pathlib import Path

import harness as harness_module
import pytest
import torch
import torch.distributed as dist
from bare_optimizer import make_groups
from gsplat_example import Config, Runner
from harness import ERROR_BASED_HOOKS, PAPER_SHARP_HOOKS, SELECTING_HOOKS, TrainerHarness
from pretend_gpu import install_extensions, mock_cuda_devices
from signal_probes import SignalProbe

import gs_addons as ga
import gs_addons.gsplat
from gs_addons.common.distributed import DistributedContext
from gs_addons.gsplat.example import _ExampleAdapter, build_strategy

BUDGET = 260
DEVICE = "cpu"
PARITY_SETTINGS = ["regularize.jitter=0", "fusion.adam=false"]  # the CPU reference run has no fused Adam steps
# None of these hooks samples per-row random numbers, so results do not depend on the row order.
PARITY_HOOKS = {
    "sharp": ga.preset("sharp+denoise", ["attenuation.every=20", "coherence.fraction=0.02", *PARITY_SETTINGS]),
    "compact": ga.preset("compact", PARITY_SETTINGS),
    "selecting": ga.preset(f"{SELECTING_HOOKS}+gs_addons:LongAxisSplitter"),
    "by error": ga.preset(ERROR_BASED_HOOKS),
    "fast": ga.preset("fast", PARITY_SETTINGS),
}


def collect_results(trainer):
    splats = {name: parameter.detach().cpu() for name, parameter in trainer.splats.items()}
    return {"splats": splats, "counts": trainer.counts, "counters": trainer.cfg.strategy.addons.run.counts}


def train_gsplat(hooks, budget, rows=slice(None), rank=0, world_size=1, is_culled=False, final_count=None, **config):
    torch.manual_seed(rank)
    trainer = Runner(Config(**config, device=DEVICE), rows, rank, world_size)
    if is_culled:
        trainer.splats["means"].data[:, 2] -= 100
    trainer.cfg.strategy = build_strategy(trainer, hooks, budget, final_count)
    return collect_results(trainer.train())


def train_packed_with_single_shard_view(rank, rows):
    trainer = Runner(Config(packed=True, device=DEVICE), rows, rank, 2)
    offset_pose = trainer.trainset[0]["camtoworld"].clone()
    offset_pose[0, 3] = 1.8
    trainer.trainset.append({**trainer.trainset[0], "camtoworld": offset_pose})  # scored by hooks, never trained on
    trainer.cfg.strategy = build_strategy(trainer, ga.preset("denoise"), BUDGET)
    return collect_results(trainer.train())


def compute_signals(rows=slice(None), rank=0, world_size=1):
    """The signals of `after_step`, which sees the gathered model. The shards have different maximum depths."""
    trainer, probe = Runner(Config(device=DEVICE), rows, rank, world_size), SignalProbe()
    means = trainer.splats["means"].data
    means[:, 2] += 0.5 * means[:, 0]
    controller = build_strategy(trainer, [probe], None).addons._controller
    controller.end_iteration(1)
    return [tensor.cpu() for tensor in (probe.error_sums, probe.depth_map.depth, probe.depth_map.compute_points())]


def average_gradients(parameters):
    for parameter in parameters:
        dist.all_reduce(parameter.grad)
        parameter.grad /= 2


def train_replicated_gsplat(rank, addons, mcmc):
    torch.manual_seed(rank)
    trainer = Runner(Config(mcmc=mcmc, device=DEVICE))
    vars(trainer.cfg.strategy).update(refine_scale2d_stop_iter=30, grow_scale2d=0.15, prune_scale2d=0.2)
    example = _ExampleAdapter(trainer)
    views = [example.load_view(index) for index in range(5)]
    trainer.trainset = trainer.trainset[2 * rank :] + trainer.trainset[: 2 * rank]
    trainer.average_gradients = lambda: average_gradients(trainer.splats.values())
    trainer.cfg.strategy = gs_addons.gsplat.attach(
        trainer.cfg.strategy, addons, trainer.splats, trainer.optimizers, iterations=50, views=views,
        render=example.render_view, max_gaussians=BUDGET, distributed="replicated",
    )  # fmt: skip
    return collect_results(trainer.train())


def train_replicated_inria(rank):
    torch.manual_seed(rank)
    harness = TrainerHarness(pytest.MonkeyPatch(), iterations=50, densify_until_iter=35)
    addons = harness.attach_hooks("sharp+denoise", max_gaussians=400, distributed="replicated")
    harness.views = harness.views[2 * rank :] + harness.views[: 2 * rank]
    after_backward = addons.after_backward

    def average_then_call_hooks(*arguments):
        average_gradients(group["params"][0] for group in harness.model.optimizer.param_groups)
        after_backward(*arguments)

    addons.after_backward = average_then_call_hooks
    harness.train_iterations(range(1, 51), densify=True)
    return {
        "splats": dict(enumerate(values.detach().cpu() for values in harness.model.get_rows())),
        "counters": addons.run.counts,
    }


def get_missing_mode_error():
    try:
        TrainerHarness(pytest.MonkeyPatch()).attach_hooks("sharp")
    except ga.AddonsError as error:
        return str(error)


def run_worker(rank, output_directory):
    timeout = datetime.timedelta(seconds=120)  # turns a deadlock into a failure
    dist.init_process_group("gloo", f"file://{output_directory / 'store'}", rank=rank, world_size=2, timeout=timeout)
    install_extensions(pytest.MonkeyPatch(), "gsplat")
    uneven, skewed = [slice(60), slice(60, None)][rank], [slice(3, None), slice(3)][rank]
    results = {name: train_gsplat(hooks, BUDGET, uneven, rank, 2) for name, hooks in PARITY_HOOKS.items()}
    results["idle"] = train_gsplat(
        ga.preset(f"{PAPER_SHARP_HOOKS}+{ERROR_BASED_HOOKS}"),
        BUDGET,
        skewed,
        rank,
        2,
        is_culled=rank == 1,
    )
    results["signals"] = compute_signals(uneven, rank, 2)
    results["packed"] = train_packed_with_single_shard_view(rank, uneven)
    results.update(
        {final_count: train_gsplat([], None, uneven, rank, 2, final_count=final_count) for final_count in (77, 901)}
    )
    results["above budget"] = train_gsplat([], 100, uneven, rank, 2)
    results["mcmc"] = train_gsplat(ga.preset(PAPER_SHARP_HOOKS), 210, uneven, rank, 2, mcmc=True)
    results["replicated default"] = train_replicated_gsplat(rank, "sharp+denoise", mcmc=False)
    results["replicated fast"] = train_replicated_gsplat(rank, "fast+gs_addons:BlurDensifier", mcmc=False)
    results["replicated mcmc"] = train_replicated_gsplat(rank, "sharp", mcmc=True)
    results["replicated inria"] = train_replicated_inria(rank)
    results["int16 gather"] = (
        DistributedContext("sharded", torch.device(DEVICE))
        .gather_shards(torch.full((rank + 1,), 300 + rank, dtype=torch.int16, device=DEVICE))
        .tolist()
    )
    results["missing mode error"] = get_missing_mode_error()
    ga.with_hooks("none", iterations=9)(torch.optim.Adam(make_groups()))  # distributed= is optional without hooks
    torch.save(results, output_directory / f"{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    with mock_cuda_devices(pytest.MonkeyPatch()):
        torch.cuda.set_device(int(sys.argv[1]))
        DEVICE = harness_module.DEVICE = "cuda"
        run_worker(int(sys.argv[1]), Path(sys.argv[2]))
