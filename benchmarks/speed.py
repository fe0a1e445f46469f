"""Runs the speed benchmarks. On a GPU, also compares each measurement with its target.

    python benchmarks/speed.py SCENE [--device cuda] [--only blur,noise]

SCENE is trained briefly to get realistic blur maps. A GPU run needs CuPy. Peers are timed if they are installed.
"""

import argparse
import logging
from pathlib import Path

import interfaces
import iterations
import launches
import operations
import pruning
import rasterization
import reporting
from timing import describe_machine, print_table

from gs_addons.trainer.rendering import choose_device

BENCHMARKS = {  # the keys are the values of --only
    "launches": launches.benchmark_launches,
    "rasterizer": rasterization.benchmark_rasterizer,
    "blur": operations.benchmark_blur,
    "loss": operations.benchmark_loss,
    "noise": operations.benchmark_noise,
    "edits": operations.benchmark_edits,
    "neighbors": operations.benchmark_neighbors,
    "presets": iterations.benchmark_presets,
    "scoring": iterations.benchmark_scoring,
    "signals": iterations.benchmark_signals,
    "adapter": interfaces.benchmark_general_adapter,
    "record": interfaces.benchmark_run_record,
    "interfaces": interfaces.benchmark_interfaces,
    "command_line": interfaces.benchmark_command_line,
    "shrinking": pruning.benchmark_pruning,
    "report": reporting.benchmark_report,
}
# Upper bounds on an H100, at 1256×828 and 3 million Gaussians.
TARGETS = {
    "Python launch overhead, µs": 60,  # on any CPU
    **{
        f"rasterizer, {case}, time relative to Faster-GS": 0.5
        for case in ("trained", "initial", "small", "4K", "large")
    },
    "built-in trainer, fast, s": 12,  # on garden
    "blur, trained maps, kernel time relative to direct CUDA": 0.5,
    "blur, trained maps, ms": 0.2,
    "blur, σ = 20, ms": 3,
    "PyTorch fallback, trained maps, ms": 10,
    "PyTorch fallback, trained maps, MB": 500,
    "loss, time relative to fused-ssim": 1,
    "sharp, fraction of iteration time": 0.03,
    "MomentumSGLD step, ms": 0.14,
    "Fisher pass, time relative to a plain pass": 1.2,
    **{f"{edit}, {cost} relative to baseline": 1 for edit in ("prune", "split") for cost in ("time", "memory")},
    **{f"{preset}, peak memory relative to baseline": 1.05 for preset in interfaces.PRESETS},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scene", type=Path)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--only", default=",".join(BENCHMARKS), help="benchmarks to run (%(default)s)")
    options = parser.parse_args()
    if set(options.only.split(",")) - set(BENCHMARKS):
        parser.error(f"--only must be a subset of {', '.join(BENCHMARKS)}")
    logging.getLogger("gs_addons").setLevel(logging.WARNING)
    device, metrics = choose_device(options.device), {}
    print(f"On {describe_machine(device)}\n")
    for name in options.only.split(","):
        metrics.update(BENCHMARKS[name](device, options.scene))
    names = [name for name in TARGETS if name in metrics and (device.type == "cuda" or "launch overhead" in name)]
    rows = [
        [name, metrics[name], TARGETS[name], "met" if metrics[name] <= TARGETS[name] else "missed"] for name in names
    ]
    print_table(["metric", "measured", "upper bound", "status"], rows)


if __name__ == "__main__":
    main()
