import pytest
import torch

pytest.importorskip("pycolmap")

from synthetic_scene import create_model, create_scene

from gs_addons.pruning.floater_detection import detect_floaters
from gs_addons.pruning.targets import render_targets
from gs_addons.trainer.model import create_initial_values

ROW_COUNT = 3000


def create_model_with(positions):
    """A dense model, and then one black, opaque Gaussian at each of `positions`."""
    points = torch.rand(ROW_COUNT, 3, generator=torch.Generator().manual_seed(0)) - 0.5
    points = torch.cat([2 * points, positions])
    values = create_initial_values(points, 0.7 + 0.3 * (9 * points).sin(), 0, opacity=0.9)
    values["f_dc"][ROW_COUNT:], values["scaling"][:] = -2, -2.8
    return create_model(values)


@pytest.fixture(scope="module")
def views():
    return render_targets(create_model_with(torch.zeros(0, 3)), create_scene(view_count=8).views)


def list_floaters(model, views, train_views):
    return detect_floaters(model, views, train_views).nonzero()[:, 0].tolist()


@pytest.mark.parametrize(("distance", "count"), [(0.6, 1), (1.5, 20), (2.1, 1)])
def test_gaussians_in_free_space_are_floaters_if_no_image_shows_them(views, distance, count):
    offsets = 0.03 * torch.randn(count, 3, generator=torch.Generator().manual_seed(0))
    model = create_model_with(views[0].camera_center * (1 - distance / 4) + offsets)
    assert list_floaters(model, views, views * 5) == list(range(ROW_COUNT, ROW_COUNT + count))
    assert list_floaters(model, views, render_targets(model, views) * 5) == []


@pytest.mark.parametrize("first_train_index", [0, 1])
def test_object_near_one_camera_is_kept_unless_its_image_contradicts_it(views, first_train_index):
    model = create_model_with(0.85 * views[0].camera_center[None])
    assert list_floaters(model, views, render_targets(model, views)[first_train_index:]) == []
    assert list_floaters(model, views, views[first_train_index:]) == [ROW_COUNT] * (first_train_index == 0)


def test_recolored_surface_is_not_removed(views):
    model = create_model_with(torch.zeros(0, 3))
    model.parameters["f_dc"].data[model.parameters["xyz"][:, 0] > 0.8] = -2
    assert list_floaters(model, views, views) == []
