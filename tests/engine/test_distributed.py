"""Compares two gloo processes on the loopback interface with a single process."""

import os
import subprocess
import sys

import pytest
import torch
from harness import TRAINERS_DIRECTORY

pytest.importorskip("gsplat")

import ranks_worker

from gs_addons.cuda_emulation.gsplat import list_replacements


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("ranks")
    paths = os.pathsep.join(
        [str(TRAINERS_DIRECTORY), str(TRAINERS_DIRECTORY.parents[1] / "examples"), os.environ.get("PYTHONPATH", "")]
    )
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {**os.environ, "PYTHONPATH": paths, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    environment["CUDA_VISIBLE_DEVICES"] = ""
    commands = ([sys.executable, ranks_worker.__file__, str(rank), str(output_directory)] for rank in range(2))
    workers = [subprocess.Popen(command, env=environment, cwd=output_directory) for command in commands]
    assert [worker.wait() for worker in workers] == [0, 0]
    return [torch.load(output_directory / f"{rank}.pt") for rank in range(2)]


def get_global_counts(ranks, name):
    return [sum(counts) for counts in zip(*(results[name]["counts"] for results in ranks))]


@pytest.mark.parametrize("name", ranks_worker.PARITY_HOOKS)
def test_sharded_model_matches_single_process(ranks, monkeypatch, name):
    for replacement in list_replacements():
        monkeypatch.setattr(*replacement)
    reference = ranks_worker.train_gsplat(ranks_worker.PARITY_HOOKS[name], ranks_worker.BUDGET, batch_size=2)
    assert get_global_counts(ranks, name) == reference["counts"]
    assert ranks[0][name]["counters"] == ranks[1][name]["counters"] == reference["counters"]
    means = torch.cat([results[name]["splats"]["means"] for results in ranks])
    distances = torch.cdist(means.double(), reference["splats"]["means"].double())
    assert max(distances.amin(0).max(), distances.amin(1).max()) < 0.005  # neighbors are about 0.1 apart


def test_sharded_depth_and_error_sums_match_single_process(ranks, monkeypatch):
    for replacement in list_replacements():
        monkeypatch.setattr(*replacement)
    expected = ranks_worker.compute_signals()
    assert all(tensor.any() for tensor in expected)
    for results in ranks:
        torch.testing.assert_close(results["signals"], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("final_count", [77, 901])
def test_final_count_is_global(ranks, final_count):
    assert get_global_counts(ranks, final_count)[-1] == final_count


def test_row_state_of_any_dtype_is_gathered(ranks):
    assert ranks[0]["int16 gather"] == ranks[1]["int16 gather"] == [300, 301, 301]


def test_packed_trainer_renders_view_that_misses_one_shard(ranks):
    assert ranks[0]["packed"]["counters"]["FisherPruner"]["pruned"] > 15


def test_idle_rank_stays_in_sync_and_keeps_one_row(ranks):
    idle = ranks[1]["idle"]["counts"]
    assert (max(idle), idle[-1]) == (3, 1)
    assert max(get_global_counts(ranks, "idle")) == ranks_worker.BUDGET
    assert get_global_counts(ranks, "idle")[-1] == ranks_worker.BUDGET // 3


@pytest.mark.parametrize(("name", "budget"), [("above budget", 100), ("mcmc", 210)])
def test_budget_is_global(ranks, name, budget):
    assert max(get_global_counts(ranks, name)) == budget


@pytest.mark.parametrize("name", ["replicated default", "replicated fast", "replicated mcmc", "replicated inria"])
def test_replicas_with_different_views_apply_same_edits(ranks, name):
    first, second = (results[name] for results in ranks)
    assert first["counters"] == second["counters"]
    assert first["counters"]["BlurDensifier"]["blur updates"]
    assert len(next(iter(first["splats"].values()))) not in (192, 320)
    assert all(torch.equal(first["splats"][key], second["splats"][key]) for key in first["splats"])


def test_multiple_processes_require_distributed_argument(ranks):
    assert "one of 'sharded', 'replicated', 'independent'" in ranks[0]["missing mode error"]
