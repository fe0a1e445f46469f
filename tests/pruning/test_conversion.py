"""`prune --keep 100%` without a scene."""

import errno
import io
import json
import re
import zipfile

import pytest
import torch

pytest.importorskip("pycolmap")

from model_files import assert_same_gaussians, create_values
from PIL import Image
from scenes import run_cli

from gs_addons.model_io import formats, ply


@pytest.fixture
def convert(tmp_path, capsys):
    def convert_model(source, name, status=0):
        if isinstance(source, dict):
            ply.write_ply(tmp_path / "input.ply", source)
            source = tmp_path / "input.ply"
        assert run_cli("prune", source, "--keep", "100%", "--output", tmp_path / name) == status
        return "".join(capsys.readouterr())

    return convert_model


def parse_psnr(text):
    return float(re.search(r"at ([\d.]+) dB", text)[1])


@pytest.mark.parametrize("distance", [1e5, -1e9])
def test_distant_gaussian_does_not_coarsen_spz_positions(convert, tmp_path, caplog, distance):
    values = create_values(2000)
    values["xyz"][0], values["scaling"][0] = torch.tensor([0, distance / 2, distance]), 5
    assert parse_psnr(convert(values, "output.spz")) > 38 and "moved and shrank 1 distant" in caplog.text
    output = formats.read_model(tmp_path / "output.spz").values
    assert_same_gaussians(*({name: tensor[1:] for name, tensor in each.items()} for each in (output, values)))
    assert torch.cosine_similarity(output["xyz"][0], values["xyz"][0], dim=0) > 0.9999


@pytest.mark.parametrize("extension", [".spz", ".sog", ".compressed.ply"])
@pytest.mark.parametrize("is_lossy", [False, True])
def test_loss_of_each_conversion_is_measured(convert, caplog, extension, is_lossy):
    values = create_values(2000)
    values["xyz"][::3, 0] += 3e6 * is_lossy  # too many to be outliers
    values["xyz"][1::3, 0] -= 3e6 * is_lossy
    assert (parse_psnr(convert(values, f"output{extension}")) < 35) == is_lossy == ("lost precision" in caplog.text)


@pytest.mark.parametrize("name", ["", "meta.json"])
def test_unbundled_sog_with_png_textures_keeps_its_2dgs_tag(convert, tmp_path, caplog, name):
    convert(create_values(300, degree=1), "bundle.sog")
    directory = tmp_path / "unbundled"
    directory.mkdir()
    with zipfile.ZipFile(tmp_path / "bundle.sog") as archive:
        meta = {**json.loads(archive.read("meta.json").replace(b".webp", b".png")), "model": "2dgs"}
        for entry in set(archive.namelist()) - {"meta.json"}:
            Image.open(io.BytesIO(archive.read(entry))).save((directory / entry).with_suffix(".png"))
    (directory / "meta.json").write_text(json.dumps(meta), "utf-8-sig")
    convert(directory / name, "output.sog")
    assert formats.read_model(tmp_path / "output.sog").sog_model == "2dgs" and "2dgs" not in caplog.text
    convert(directory / name, "output.ply")
    assert "output.ply is written without the SOG tag '2dgs'" in caplog.text
    assert_same_gaussians(*(formats.read_model(tmp_path / each).values for each in ("output.ply", "bundle.sog")), 1e-6)


@pytest.mark.parametrize("owner", [(ply.PlyData, "read"), (formats, "read_comments"), (formats, "_recenter_model")])
@pytest.mark.parametrize(
    "error", [MemoryError(), OSError(errno.ENOMEM, "Cannot allocate memory"), RuntimeError("CUDA out of memory")]
)
def test_lack_of_memory_is_a_one_line_error(convert, monkeypatch, tmp_path, owner, error):
    def raise_error(*_, **__):
        raise error

    monkeypatch.setattr(*owner, raise_error)
    (line,) = convert(create_values(10), "output.spz", status=2).splitlines()
    assert line.startswith("gs-addons: error: out of memory;") and not (tmp_path / "output.spz").exists()
