"""Runs a script on the mock GPUs: python -m pretend_gpu [--no-extensions] train.py ARGUMENTS...

By default it runs through `gs-addons run`, with emulated extensions. With --no-extensions it runs as by `python`, so it
must be patched.
"""

import runpy
import sys
from pathlib import Path

import pytest

from gs_addons.cli import main
from gs_addons.patching.recognition import detect_rasterizer

from . import install_extensions, mock_cuda_devices

monkeypatch = pytest.MonkeyPatch()
with mock_cuda_devices(monkeypatch) as gpus:
    try:
        if sys.argv[1] == "--no-extensions":
            del sys.argv[:2]
            sys.path.insert(0, str(Path(sys.argv[0]).resolve().parent))
            runpy.run_path(sys.argv[0], run_name="__main__")
        else:
            install_extensions(monkeypatch, detect_rasterizer(Path(sys.argv[1]), sys.argv))
            sys.exit(main(["run", *sys.argv[1:]]))
    finally:
        iteration_count = gpus.reads.steady_iteration_count
        print(f"{gpus.driver.launches} launches, {iteration_count} steady-state iterations", file=sys.stderr)
