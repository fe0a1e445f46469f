"""Helpers for the tests of model files."""

import torch

from gs_addons.model_io.formats import read_model, write_model


def create_values(count, degree=0, seed=0):
    generator, sh_count = torch.Generator().manual_seed(seed), (degree + 1) ** 2 - 1
    shapes = {"xyz": [3], "f_dc": [1, 3], "f_rest": [sh_count, 3], "opacity": [1], "scaling": [3], "rotation": [4]}
    values = {name: torch.rand(count, *shape, generator=generator) * 1.8 - 0.9 for name, shape in shapes.items()}
    return {**values, "xyz": values["xyz"].double(), "scaling": values["scaling"] - 4}


def round_trip(path, model):
    write_model(path, model.values, model, torch.arange(len(model.values["xyz"])))
    return read_model(path)


def assert_same_gaussians(actual, expected, tolerance=0.04):
    distances, rows = (expected["xyz"][:, None] - actual["xyz"]).norm(dim=2).min(1)
    assert len(actual["xyz"]) == len(rows) and distances.max() < 0.003
    for name in ("f_dc", "f_rest", "opacity", "scaling"):
        torch.testing.assert_close(actual[name][rows], expected[name], atol=tolerance, rtol=0)
    assert torch.cosine_similarity(actual["rotation"][rows], expected["rotation"]).abs().min() > 0.999
