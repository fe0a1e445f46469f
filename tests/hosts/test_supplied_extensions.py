"""Trainers run without their compiled extensions, through `run` and through the patch."""

import shutil
import sys

import pytest
import torch
from harness import TRAINERS_DIRECTORY
from raster_scenes import create_gaussians, create_settings

from gs_addons import extensions
from gs_addons.cli import main
from gs_addons.rasterizer.variants import MODULE_NAME

EXTENSION_NAMES = MODULE_NAME, "simple_knn", "simple_knn._C", "fused_ssim"
RENDERER_SOURCE = """
from diff_gaussian_rasterization import GaussianRasterizationSettings, GaussianRasterizer
from simple_knn._C import distCUDA2

def render(rasterizer):
    {outputs} = rasterizer(means3D=None)
"""
RENDER_SCRIPT = b"import os\r\nimport gaussian_renderer\r\nprint(gaussian_renderer.GaussianRasterizer.__module__)\r\n"


@pytest.fixture(autouse=True)
def hide_extensions(monkeypatch):
    for name in (*EXTENSION_NAMES, "gaussian_renderer"):
        monkeypatch.setitem(sys.modules, name, None)  # registers the name for restoring
        del sys.modules[name]
    monkeypatch.setattr(extensions, "_is_installed", sys.modules.__contains__)
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    for name, value in (("argv", sys.argv), ("stdout", sys.stdout), ("path", [*sys.path])):
        monkeypatch.setattr(sys, name, value)


def write_trainer(directory, family="vanilla_2023", outputs="image, radii"):
    (directory / "gaussian_renderer").mkdir()
    (directory / "gaussian_renderer" / "__init__.py").write_text(RENDERER_SOURCE.format(outputs=outputs))
    (directory / "render.py").write_bytes(RENDER_SCRIPT)
    shutil.copy(TRAINERS_DIRECTORY / "toy.py", directory)
    return shutil.copy(TRAINERS_DIRECTORY / f"{family}.py", directory / "train.py")


@pytest.mark.parametrize(
    ("family", "outputs"),
    [
        *((family, "image, radii") for family in ("vanilla_2023", "mip_splatting")),
        *((family, "image, radii, extra") for family in ("vanilla_2024", "pixel_gs", "mcmc")),
    ],
)
def test_run_trains_without_extensions(monkeypatch, tmp_path, caplog, device, family, outputs):
    monkeypatch.setattr("toy.DEVICE", device.type)
    script = write_trainer(tmp_path, family, outputs)
    assert main(["run", str(script), "--addons", "sharp", "--iterations", "60", "-m", str(tmp_path)]) == 0
    assert caplog.text.count("gs_addons supplies") == 1 and "grid splits" in caplog.text
    assert all(tensor.isfinite().all() for tensor in torch.load(tmp_path / "model.pt").values())


def test_patch_supplies_extensions_to_both_scripts_and_reverts(tmp_path, capsys):
    scripts = write_trainer(tmp_path), tmp_path / "render.py"
    originals = [script.read_bytes() for script in scripts]
    assert main(["patch", str(tmp_path)]) == main(["patch", str(tmp_path)]) == 0
    assert [script.read_bytes().count(b"supply_extensions") for script in scripts] == [1, 1]
    assert b"import os\r\nimport gs_addons.extensions;" in scripts[1].read_bytes()
    sys.path.append(str(tmp_path))
    exec(scripts[1].read_bytes(), {"__file__": str(scripts[1])})
    assert capsys.readouterr().out.endswith("gs_addons.rasterizer.variants\n")
    assert main(["patch", str(tmp_path), "--revert"]) == 0
    assert [script.read_bytes() for script in scripts] == originals


def test_patch_adds_supply_call_to_script_of_earlier_release(tmp_path):
    script = write_trainer(tmp_path, "mcmc")
    stored = (TRAINERS_DIRECTORY.parent / "fixtures" / "patched_mcmc.py.txt").read_bytes()
    script.write_bytes(stored)
    assert main(["patch", str(tmp_path)]) == 0
    lines = script.read_bytes().splitlines(keepends=True)
    assert b"supply_extensions" in lines.pop(lines.index(b"import toy\n") - 1) and b"".join(lines) == stored


def test_fork_with_other_interface_gets_no_rasterizer(tmp_path):
    extensions.supply_extensions(write_trainer(tmp_path, outputs="image, radii, depth, alpha"))
    assert [name for name in EXTENSION_NAMES if name in sys.modules] == ["simple_knn", "simple_knn._C"]


def test_installed_rasterizer_is_kept_and_gets_no_optional_ssim(tmp_path):
    installed = sys.modules[MODULE_NAME] = extensions.create_module(MODULE_NAME)
    extensions.supply_extensions(write_trainer(tmp_path))
    assert sys.modules[MODULE_NAME] is installed and "fused_ssim" not in sys.modules


def test_supplied_sparse_adam_steps_visible_rows_of_column_major_positions(tmp_path):
    extensions.supply_extensions(write_trainer(tmp_path, "vanilla_2024", "image, radii, depth"))
    module, inputs = sys.modules[MODULE_NAME], create_gaussians()
    initial = inputs["means3D"]
    means = inputs["means3D"] = torch.nn.Parameter(initial.T.contiguous().T)
    image, radii, _ = module.GaussianRasterizer(create_settings())(**inputs)
    image.sum().backward()
    module.SparseGaussianAdam([means], lr=0.01, eps=1e-15).step(radii > 0, len(radii))
    expected = initial - 0.01 * 0.1 * means.grad / (0.001**0.5 * means.grad.abs() + 1e-15)
    assert torch.allclose(means, expected, atol=1e-6) and not torch.equal(means, initial)
