"""Runs an unpatched trainer on the CPU and records the calls that adapters depend on.

Usage: trace_calls.py TRACE.json train.py ARGUMENTS...
"""

import json
import runpy
import sys
from pathlib import Path

from gs_addons.cuda_emulation import install as emulation
from gs_addons.patching.recognition import detect_rasterizer

TRACED_METHODS = {
    "training_setup", "capture", "restore", "add_densification_stats", "densify_and_prune", "densify_and_clone",
    "densify_and_split", "densification_postfix", "prune_points", "reset_opacity", "compute_3D_filter",
    "relocate_gs", "add_new_gs", "_sample_alives",
}  # fmt: skip

trace_path, script = Path(sys.argv[1]), Path(sys.argv[2])
calls = []


def record_call(frame, event, _):
    code = frame.f_code
    if event != "call":
        return
    if code.co_name in TRACED_METHODS:
        calls.append([code.co_name, *code.co_varnames[1 : code.co_argcount]])
    elif code.co_name in ("backward", "step") and frame.f_globals["__name__"] in ("torch._tensor", "torch.optim.adam"):
        calls.append([code.co_name])


emulation.install_emulation(detect_rasterizer(script, sys.argv))
sys.argv = sys.argv[2:]
sys.path.insert(0, str(script.parent))
sys.setprofile(record_call if trace_path.suffix == ".json" else None)
runpy.run_path(str(script), run_name="__main__")
sys.setprofile(None)
trace_path.write_text(json.dumps(calls))
