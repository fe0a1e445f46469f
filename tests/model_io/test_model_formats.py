"""PLY, compressed PLY, SPZ and SOG files."""

import pytest
import torch

pytest.importorskip("pycolmap")

import numpy as np
from plyfile import PlyData, PlyElement

from gs_addons.model_io.formats import read_model, write_model
from gs_addons.model_io.ply import read_ply, write_ply
from gs_addons.model_io.stored_model import StoredModel


def create_random_values(count, sh_count):
    shapes = {"xyz": [3], "f_dc": [1, 3], "f_rest": [sh_count, 3], "opacity": [1], "scaling": [3], "rotation": [4]}
    return {name: torch.randn(count, *shape) / 2 for name, shape in shapes.items()}


@pytest.mark.parametrize("sh_count", [0, 3, 15])
def test_ply_round_trips_with_any_field_order_and_as_ascii(tmp_path, sh_count):
    values, path = create_random_values(5, sh_count), tmp_path / "model.ply"
    write_ply(path, values)
    vertices = PlyData.read(path)["vertex"].data
    assert not sh_count or vertices["f_rest_1"].tolist() == values["f_rest"][:, 1, 0].tolist()
    shuffled = np.rec.fromarrays(
        [vertices[name].astype("f8") for name in sorted(vertices.dtype.names)], names=sorted(vertices.dtype.names)
    )
    PlyData([PlyElement.describe(shuffled, "vertex")], text=True).write(tmp_path / "other.ply")
    for loaded in (read_ply(path), read_ply(tmp_path / "other.ply")):
        assert all(torch.equal(loaded[name], values[name]) for name in values)


@pytest.mark.parametrize("sh_count", [0, 3, 15])
@pytest.mark.parametrize("name", ["m.spz", "m.SOG", "m.compressed.ply"])
def test_compressed_format_round_trips(tmp_path, name, sh_count):
    values = create_random_values(300, sh_count)
    values.update(xyz=values["xyz"] * 9000, f_rest=values["f_rest"][torch.arange(300) % 5] / 3)
    write_model(tmp_path / name, values, StoredModel(values), torch.arange(300))
    loaded = read_model(tmp_path / name).values
    distances, rows = torch.cdist(values["xyz"].double(), loaded["xyz"]).min(1)
    assert distances.max() < 30 and loaded["f_rest"].shape[1] == sh_count
    assert all(torch.allclose(loaded[f][rows], values[f], atol=0.05) for f in ("f_dc", "f_rest", "opacity", "scaling"))
    assert torch.cosine_similarity(loaded["rotation"][rows], values["rotation"]).abs().min() > 0.999


def test_spz_flips_y_and_z_axes(tmp_path):
    write_ply(tmp_path / "model.ply", create_random_values(300, 3))
    gsply, stored = pytest.importorskip("gsply"), read_model(tmp_path / "model.ply")
    write_model(tmp_path / "m.spz", stored.values, stored, None)
    assert np.allclose(gsply.read_spz(tmp_path / "m.spz").means * [1, -1, -1], stored.values["xyz"], atol=1e-3)
