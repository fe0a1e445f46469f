"""Runs `gs-addons run` on the mock GPUs: python -m pretend_gpu train.py ARGUMENTS..."""

import sys
from pathlib import Path

import pytest

from gs_addons.cli import main
from gs_addons.patching.recognition import detect_rasterizer

from . import install_extensions, mock_cuda_devices

monkeypatch = pytest.MonkeyPatch()
with mock_cuda_devices(monkeypatch) as gpus:
    install_extensions(monkeypatch, detect_rasterizer(Path(sys.argv[1]), sys.argv))
    try:
        sys.exit(main(["run", *sys.argv[1:]]))
    finally:
        iteration_count = gpus.reads.steady_iteration_count
        print(f"{gpus.driver.launches} launches, {iteration_count} steady-state iterations", file=sys.stderr)
