"""Variants of the model formats that other tools write, and the data that must survive a conversion."""

import gzip
import io
import json
import math
import struct
import zipfile

import pytest
import torch

gsply = pytest.importorskip("gsply")

import numpy as np
from model_files import assert_same_gaussians, create_values, round_trip
from numpy.lib import recfunctions
from PIL import Image
from plyfile import PlyData, PlyElement
from scipy.spatial.transform import Rotation
from scipy.special import lpmv

from gs_addons.common.errors import AddonsError
from gs_addons.model_io.formats import FORMATS, read_model, write_model
from gs_addons.model_io.ply import write_ply
from gs_addons.model_io.stored_model import StoredModel


def edit_sog(path, meta_changes, textures=()):
    with zipfile.ZipFile(path) as archive:
        contents = {name: archive.read(name) for name in archive.namelist()}
    contents["meta.json"] = json.dumps({**json.loads(contents["meta.json"]), **meta_changes})
    for name, rgba in dict(textures).items():
        encoded = io.BytesIO()
        Image.new("RGBA", (4, 4), rgba).save(encoded, "WEBP", lossless=True, exact=True)
        contents[name] = encoded.getvalue()
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in contents.items():
            archive.writestr(name, content)


@pytest.mark.parametrize("extension", FORMATS)
@pytest.mark.parametrize("seed", range(8))
def test_round_trip_preserves_gaussians_and_antialiasing(tmp_path, extension, seed):
    count = int(np.random.default_rng(seed).integers(3, 600)) if seed else 1
    degree, offset, is_antialiased = seed % 4, [0, -3e4, 4e6][seed % 3], seed > 3
    values = create_values(count, degree, seed=count)
    values["xyz"] += offset
    loaded = round_trip(tmp_path / f"m{extension}", StoredModel(values, is_antialiased=is_antialiased))
    assert_same_gaussians({**loaded.values, "xyz": loaded.values["xyz"] + loaded.origin}, values)
    assert loaded.is_antialiased == is_antialiased and (offset or not loaded.origin.any())


@pytest.mark.parametrize("extension", [".ply", ".compressed.ply", ".sog"])
def test_non_ascii_comments_are_preserved(tmp_path, extension):
    path, comment = tmp_path / "in.ply", "Zürich 北京 100%41"
    write_ply(path, create_values(3), ["TEXT"])
    path.write_bytes(path.read_bytes().replace(b"TEXT", comment.encode()))
    assert round_trip(tmp_path / f"m{extension}", read_model(path)).comments == [comment]
    assert extension == ".sog" or comment.encode() in (tmp_path / f"m{extension}").read_bytes()


def test_ply_with_sh_degree_4_and_infinite_logits_is_finite(tmp_path):
    values = create_values(2, degree=4)
    write_ply(tmp_path / "m.ply", {**values, "opacity": torch.tensor([[math.inf], [-math.inf]])})
    loaded = read_model(tmp_path / "m.ply").values
    assert torch.equal(loaded["f_rest"], values["f_rest"]) and loaded["opacity"].isfinite().all()
    assert loaded["opacity"].sigmoid().flatten().tolist() == pytest.approx([1, 0], abs=1e-6)


def test_compressed_ply_keeps_precision_of_interleaved_clusters(tmp_path):
    values = create_values(512)
    values["xyz"][::2] += 500
    assert_same_gaussians(round_trip(tmp_path / "m.compressed.ply", StoredModel(values)).values, values)


def test_compressed_ply_without_color_ranges_has_absolute_colors(tmp_path):
    round_trip(tmp_path / "m.compressed.ply", StoredModel(create_values(5)))
    ply = PlyData.read(tmp_path / "m.compressed.ply")
    chunks = recfunctions.repack_fields(ply["chunk"].data[list(ply["chunk"].data.dtype.names[:12])])
    ply["vertex"]["packed_color"][:] = 0xFF3300FF
    PlyData([PlyElement.describe(chunks, "chunk"), ply["vertex"]]).write(tmp_path / "old.ply")
    colors = 0.5 + read_model(tmp_path / "old.ply").values["f_dc"] / math.sqrt(4 * math.pi)
    assert np.allclose(colors, [1, 0.2, 0], atol=1e-6)


def test_sog_3_has_exponential_map_rotations_and_square_root_opacities(tmp_path):
    round_trip(tmp_path / "m.sog", StoredModel(create_values(5)))
    edit_sog(tmp_path / "m.sog", {"version": 3}, {"quats.webp": (178, 98, 138, 255), "sh0.webp": (0, 0, 0, 102)})
    loaded = read_model(tmp_path / "m.sog").values
    expected_xyzw = Rotation.from_rotvec(np.array([50, -30, 10]) / 127 * math.pi).as_quat()
    assert np.allclose(loaded["rotation"].roll(-1, 1), expected_xyzw, atol=1e-6)
    assert np.allclose(loaded["opacity"].sigmoid(), 0.25)


def test_spz_4_from_gsply_equals_spz_3(tmp_path):
    expected = round_trip(tmp_path / "3.spz", StoredModel(create_values(40, degree=2)))
    gsply.write_spz(tmp_path / "4.spz", gsply.read_spz(tmp_path / "3.spz"), version=4)
    assert_same_gaussians(read_model(tmp_path / "4.spz").values, expected.values, tolerance=1e-4)


def evaluate_sh(coefficients, direction):
    """Unnormalized real spherical harmonics of degrees 1 to 4."""
    azimuth, z = math.atan2(direction[1], direction[0]), direction[2] / np.linalg.norm(direction)
    orders = [(degree, order) for degree in range(1, 5) for order in range(-degree, degree + 1)]
    basis = [lpmv(abs(m), n, z) * (math.sin(-m * azimuth) if m < 0 else math.cos(m * azimuth)) for n, m in orders]
    return np.array(basis) @ coefficients.numpy()


@pytest.mark.parametrize(("system", "signs"), [(1, [-1, 1, -1]), (4, [1, -1, -1]), (7, [-1, -1, 1]), (8, [1, -1, 1])])
def test_spz_coordinate_system_is_applied_and_only_known_extensions_are_kept(tmp_path, system, signs):
    path, direction = tmp_path / "m.spz", np.array([0.3, 0.5, 0.8])
    as_rdf = [struct.pack("<III", 0xADBE0003, 4, 6)]
    stored = round_trip(path, StoredModel(create_values(1, degree=4), spz_axes="RDF", spz_extensions=as_rdf)).values
    record = struct.pack("<III", 0xADBE0003, 4, system)
    path.write_bytes(gzip.compress(gzip.decompress(path.read_bytes())[:-12] + record + struct.pack("<II", 0x77, 0)))
    model = read_model(path)
    assert model.extra_fields == ["the SPZ extension 0x77"] and np.allclose(
        model.values["xyz"], stored["xyz"].numpy() * signs
    )
    colors = evaluate_sh(model.values["f_rest"][0], direction * signs), evaluate_sh(stored["f_rest"][0], direction)
    actual, expected = (Rotation.from_quat(v["rotation"][0].roll(-1)).as_matrix() for v in (model.values, stored))
    assert np.allclose(*colors) and np.allclose(actual, np.outer(signs, signs) * expected)
    rewritten = round_trip(tmp_path / "new.spz", model)
    assert rewritten.spz_extensions == [record]
    assert_same_gaussians(rewritten.values, model.values)


@pytest.mark.parametrize("count", [5_000_000, 300_000_000])
@pytest.mark.parametrize("extension", FORMATS)
def test_declared_count_is_rejected_before_decoding(tmp_path, extension, count):
    path = tmp_path / f"m{extension}"
    round_trip(path, StoredModel(create_values(3)))
    if extension == ".sog":
        edit_sog(path, {"count": count})
    elif extension == ".spz":
        path.write_bytes(gzip.compress(struct.pack("<4sIII", b"NGSP", 3, count, 0)))
    else:
        path.write_bytes(path.read_bytes().replace(b"vertex 3", b"vertex %d" % count))
    with pytest.raises(AddonsError, match=r"declares .* over the limit"):
        read_model(path)


def test_linear_opacity_is_read_and_written_back_as_logit(tmp_path):
    write_ply(tmp_path / "input.ply", create_values(3, 0))
    vertices = recfunctions.rename_fields(
        np.array(PlyData.read(tmp_path / "input.ply")["vertex"].data), {"opacity": "opacity_linear"}
    )
    vertices["opacity_linear"] = 0.25, 0.5, 1.7
    PlyData([PlyElement.describe(vertices, "vertex")]).write(tmp_path / "linear.ply")
    model = read_model(tmp_path / "linear.ply")
    assert model.values["opacity"].sigmoid()[:, 0].tolist() == pytest.approx([0.25, 0.5, 1]) and not model.extra_fields
    write_model(tmp_path / "output.ply", model.values, model, torch.arange(3))
    written = PlyData.read(tmp_path / "output.ply")["vertex"].data
    assert "opacity_linear" not in written.dtype.names and written["opacity"][1] == 0
