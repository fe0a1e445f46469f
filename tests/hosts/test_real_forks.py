"""`doctor` on real forks. GS_ADDONS_FORKS is a directory with a checkout for each key of `FORKS`."""

import os
from pathlib import Path

import pytest
import torch

pytest.importorskip("PIL")

from gs_addons.cli import main
from gs_addons.datasets.demo_files import write_demo
from gs_addons.patching.smoke_test import build_script_flags, run_smoke_test

# Checkout name: (training script, flags needed for a short run).
FORKS = {
    "taming": ("train.py", "--budget 2 --cams 3 --percent_dense 0.03"),
    "fastgs": ("train.py", ""),
    "dash": ("train_dash.py", "--resolution_mode freq --densify_mode freq"),
    "2dgs": ("train.py", ""),
    "gof": ("train.py", ""),
    "absgs": ("train.py", ""),
}


GRADIENT_HOOK_SOURCE = """
import gs_addons as ga

class GradientChecker(ga.Hook):
    def select(self, run, candidates):
        absolute, signed = run.absolute_gradient, 2e-4 * candidates.gradient
        if signed.any() and absolute.sum() > signed.sum() and (absolute[signed > 0] > 0).all():
            run.count(self, "checks")
        return candidates
"""


def find_script(name):
    script = Path(os.environ.get("GS_ADDONS_FORKS", "")) / name / FORKS[name][0]
    if not script.is_file():
        pytest.skip(f"GS_ADDONS_FORKS has no checkout {name}")
    return script


@pytest.mark.parametrize("name", ["fastgs", "gof", "absgs"])
def test_absolute_gradient_exceeds_signed_gradient_on_real_fork(name, monkeypatch, tmp_path):
    script = find_script(name)
    (tmp_path / "checks.py").write_text(GRADIENT_HOOK_SOURCE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    write_demo(tmp_path / "scene")
    flags = [*build_script_flags(script, tmp_path / "scene", 1), "--addons=checks:GradientChecker"]
    # A hook without a counter fails the smoke test as "never fired".
    assert run_smoke_test(script, flags, tmp_path / "output", not torch.cuda.is_available()) is None


@pytest.mark.parametrize("name", FORKS)
def test_doctor_passes_every_preset_on_real_fork(name, capsys):
    script = find_script(name)
    assert main(["doctor", str(script), "--demo", f"--flags={FORKS[name][1]}"]) == 0, capsys.readouterr().out
