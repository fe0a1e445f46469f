"""Seeded property tests of the readers and writers, with separate encoders for the versions that are only read."""

import gzip
import io
import json
import struct
import time
import zipfile

import pytest
import torch

pytest.importorskip("pycolmap")

import numpy as np
from model_files import assert_same_gaussians, create_values, round_trip
from PIL import Image
from plyfile import PlyData, PlyElement
from scipy.spatial.distance import cdist

from gs_addons.common.errors import AddonsError
from gs_addons.model_io import packing, sog
from gs_addons.model_io.formats import FORMATS, read_model, write_model
from gs_addons.model_io.ply import write_ply
from gs_addons.model_io.quantization import Codebook, fit_palette
from gs_addons.model_io.stored_model import StoredModel


@pytest.fixture(autouse=True)
def use_small_blocks(monkeypatch):
    monkeypatch.setattr(packing, "BLOCK_SIZE", 256)


def create_seeded_values(seed):
    return create_values(int(np.random.default_rng(seed).integers(2, 700)), degree=seed % 4, seed=seed)


def quantize_linearly(array, low, high, max_level=255):
    return np.rint((array - low) / (high - low) * max_level).astype(int)


def write_sog_1(path, values):
    arrays = {name: tensor.numpy() for name, tensor in values.items()}
    count, sh_count = arrays["f_rest"].shape[:2]
    attributes = {
        "means": np.sign(arrays["xyz"]) * np.log1p(abs(arrays["xyz"])),
        "scales": arrays["scaling"],
        "sh0": np.c_[arrays["f_dc"][:, 0], arrays["opacity"]],
    }
    meta, textures = {"quats": {"files": ["quats.webp"]}}, {}
    for name, array in attributes.items():
        low, high = array.min(0), array.max(0)
        meta[name] = {"shape": array.shape, "mins": low.tolist(), "maxs": high.tolist(), "files": [f"{name}.webp"]}
        textures[name] = quantize_linearly(array, low, high, 65535 if name == "means" else 255)
    meta["means"]["files"].append("means_u.webp")
    textures["means_u"], textures["means"] = divmod(textures["means"], 256)
    textures["quats"] = []
    for quaternion in arrays["rotation"]:
        largest = abs(quaternion).argmax()
        others = np.delete(quaternion, largest) * np.sign(quaternion[largest]) / np.linalg.norm(quaternion)
        textures["quats"].append([*quantize_linearly(others, -(0.5**0.5), 0.5**0.5), 252 + largest])
    if sh_count:
        meta["shN"] = {"mins": -1, "maxs": 1, "files": ["centroids.webp", "labels.webp"]}
        textures["centroids"] = quantize_linearly(arrays["f_rest"][::-1].reshape(-1, 3), -1, 1)
        textures["labels"] = [[label % 256, label // 256, 0] for label in reversed(range(count))]
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("meta.json", json.dumps(meta))
        for name, rows in textures.items():
            width, encoded = 64 * sh_count if name == "centroids" else 20, io.BytesIO()
            pixels = np.pad(np.uint8(rows), ((0, -len(rows) % width), (0, 0))).reshape(-1, width, len(rows[0]))
            Image.fromarray(pixels).save(encoded, "WEBP", lossless=True, exact=True, method=0)
            archive.writestr(f"{name}.webp", encoded.getvalue())


@pytest.mark.parametrize("seed", range(4))
def test_sog_1_is_decoded(tmp_path, seed):
    values = create_seeded_values(seed)
    write_sog_1(tmp_path / "m.sog", values)
    assert_same_gaussians(read_model(tmp_path / "m.sog").values, values, tolerance=0.005)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("seed", range(4))
def test_spz_1_and_2_are_decoded(tmp_path, version, seed):
    values, fractional_bits = create_seeded_values(seed), 12 + seed
    values["rotation"][:, 0] = 1  # these versions lose precision as w approaches 0
    arrays = {name: tensor.numpy() for name, tensor in values.items()}
    fixed_point = b"".join(
        round(coordinate * 2**fractional_bits).to_bytes(3, "little", signed=True)
        for coordinate in arrays["xyz"].ravel().tolist()
    )
    levels = (
        255 / (1 + np.exp(-arrays["opacity"])),
        255 * (0.15 * arrays["f_dc"] + 0.5),
        16 * (arrays["scaling"] + 10),
        127.5 * (1 + arrays["rotation"][:, 1:] / np.linalg.norm(arrays["rotation"], axis=1, keepdims=True)),
        128 * (arrays["f_rest"] + 1),
    )
    contents = (
        struct.pack("<4sIIBBBx", b"NGSP", version, len(arrays["xyz"]), seed, fractional_bits, 2),
        arrays["xyz"].astype("<f2").tobytes() if version == 1 else fixed_point,
        *(np.uint8(np.rint(array)).tobytes() for array in levels),
        struct.pack("<III", 0xADBE0003, 4, 6),  # PLY's axes
    )
    (tmp_path / "m.spz").write_bytes(gzip.compress(b"".join(contents)))
    assert_same_gaussians(read_model(tmp_path / "m.spz").values, values)


@pytest.mark.parametrize("extension", FORMATS)
def test_output_is_independent_of_time_name_and_block_size(tmp_path, monkeypatch, extension):
    monkeypatch.setattr(sog, "_PALETTE_SIZE_RANGE", (64, 64))
    model = StoredModel(create_values(700, degree=1))
    expected = round_trip(tmp_path / f"a{extension}", model).values
    monkeypatch.setattr(time, "time", lambda: 2e9)
    monkeypatch.setattr(packing, "BLOCK_SIZE", 4096)
    actual = round_trip(tmp_path / f"b{extension}", model).values
    assert (tmp_path / f"a{extension}").read_bytes() == (tmp_path / f"b{extension}").read_bytes()
    assert all(torch.equal(actual[name], expected[name]) for name in expected)


@pytest.mark.parametrize("extension", FORMATS)
def test_truncated_file_is_rejected(tmp_path, extension):
    path = tmp_path / f"m{extension}"
    round_trip(path, StoredModel(create_values(300, degree=1)))
    contents = path.read_bytes()
    for size in np.random.default_rng(0).integers(len(contents) - 20, size=8):
        path.write_bytes(contents[:size])
        with pytest.raises(AddonsError, match="cannot read the model"):
            read_model(path)


@pytest.mark.parametrize("seed", range(4))
def test_ply_keeps_extra_data_with_any_field_order_and_types(tmp_path, seed):
    values, generator, path = create_seeded_values(seed), np.random.default_rng(seed), tmp_path / "in.ply"
    write_ply(path, values)
    standard = PlyData.read(path, mmap=False)["vertex"].data
    dtypes = [(str(name), generator.choice(["f4", "f8"])) for name in generator.permutation(standard.dtype.names)]
    vertices = np.zeros(len(standard), [("label", "u2"), *dtypes, *[("tags", "O")] * (seed % 2)])
    vertices[list(standard.dtype.names)], vertices["label"] = standard, range(len(standard))
    for index in range(len(vertices) * (seed % 2)):
        vertices["tags"][index] = np.arange(index % 3)
    elements = PlyElement.describe(vertices, "vertex"), PlyElement.describe(np.array([7], [("id", "i4")]), "camera")
    PlyData(elements, byte_order=">" if seed == 2 else "<").write(path)  # plyfile writes lists in native order
    source, rows = read_model(path), torch.from_numpy(generator.permutation(len(vertices))[1:])
    assert all(torch.equal(source.values[name].float(), values[name].float()) for name in values)
    write_model(tmp_path / "out.ply", {name: tensor[rows] for name, tensor in source.values.items()}, source, rows)
    output = PlyData.read(tmp_path / "out.ply")
    assert output["camera"]["id"].tolist() == [7] and output["vertex"].data.dtype.names == vertices.dtype.names
    for name in vertices.dtype.names:
        assert all(map(np.array_equal, output["vertex"][name], vertices[name][rows.numpy()]))


@pytest.mark.parametrize("seed", range(1, 4))
def test_sog_palette_preserves_repeated_sh_rows(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(sog, "_PALETTE_SIZE_RANGE", (300, 300))
    values = create_values(900, degree=seed, seed=seed)
    values["f_rest"] = values["f_rest"][torch.arange(900) % 12] * (torch.arange(900) % 12 > 0)[:, None, None]
    assert_same_gaussians(round_trip(tmp_path / "m.sog", StoredModel(values)).values, values)


@pytest.mark.parametrize("seed", range(3))
def test_palette_labels_are_near_optimal_and_favor_weighted_rows(seed):
    rows = np.random.default_rng(seed).standard_normal((3000, 9), np.float32)
    centroids, labels = fit_palette(rows, np.tile(np.float32([1, 0.01]), 1500), 256)
    distances = cdist(rows, centroids, "sqeuclidean")
    errors = distances[np.arange(3000), labels]
    assert errors.mean() < 1.02 * distances.min(1).mean() and errors[::2].mean() < 0.8 * errors[1::2].mean()


@pytest.mark.parametrize("seed", range(3))
def test_codebook_selects_nearest_level(seed):
    values = np.random.default_rng(seed).standard_t(3, (2000, 3)).astype(np.float32)
    codebook = Codebook(values)
    errors = abs(codebook.levels[codebook.find_indices(values)] - values)
    assert np.allclose(errors, abs(values[..., None] - codebook.levels).min(2), atol=1e-6)
    assert errors.mean() < np.ptp(values) / 255 / 8  # half the error of uniform levels
