"""`compare --trainer` on real trainers, against their own metrics.py. See test_real_hosts.py for the settings.

metrics.py downloads VGG16 unless it is in torch's hub cache.
"""

import json
import os

import pytest

pytest.importorskip("pycolmap")

from test_real_hosts import ON_GPU, SCHEDULE, TRAINER_FLAGS, host, pytestmark  # noqa: F401

from gs_addons.cli import main
from gs_addons.evaluation.lpips import load_lpips


@pytest.mark.parametrize("host", ["vanilla-2024", "mip-splatting", "3dgs-mcmc"], indirect=True)
def test_compare_agrees_with_metrics_script(host, monkeypatch, request):
    load_lpips.cache_clear()
    request.addfinalizer(load_lpips.cache_clear)
    monkeypatch.delenv("GS_ADDONS_VGG16", raising=False)
    flags = " ".join(map(str, ["-r", 8, *SCHEDULE, *TRAINER_FLAGS.get(host.name, [])]))
    output_directory, scene = host.temp_directory / "out", host.temp_directory / "scene"
    arguments = f"--trainer={host.directory}", f"--flags={flags}", f"--output={output_directory}", "--seeds=1"
    assert main(["compare", str(scene), *arguments, "--addons=fast", f"--device={'cuda' if ON_GPU else 'cpu'}"]) == 0
    runs = json.loads((output_directory / "results.json").read_text())["runs"]
    resolution = ["-r", 8] * (host.name == "mip-splatting")
    host.run_script("metrics.py", *resolution, "-m", *(run["folder"] for run in runs))
    for run in runs:
        with open(os.path.join(run["folder"], "results.json")) as file:
            expected = {name.lower(): value for name, value in json.load(file)["ours_72"].items()}
        assert {name: run[name] for name in ("psnr", "ssim", "lpips")} == pytest.approx(expected, abs=5e-4)
    host.train_unpatched("stock")
    with open(os.path.join(runs[0]["folder"], "point_cloud/iteration_72/point_cloud.ply"), "rb") as file:
        assert ON_GPU or file.read() == host.read_ply("stock")
