"""Runs `gs-addons` on the emulated driver, with any torch version: python -m cuda_standin run --cpu train.py"""

import os
import sys

import pytest

from gs_addons.cli import main

from . import use_driver

os.environ["GS_ADDONS_BACKEND"] = "cuda"
controls = use_driver(pytest.MonkeyPatch())
exit_code = main(sys.argv[1:])
print(f"{controls.launches} launches", file=sys.stderr)
sys.exit(exit_code)
