"""The frame, render settings and edits of a model are recovered from its scene."""

import dataclasses
import json

import pytest
import torch

pytest.importorskip("pycolmap")

import numpy as np
from scipy.spatial.transform import Rotation
from synthetic_scene import CPU, POINTS, create_model, create_scene, create_values

from gs_addons.common.errors import AddonsError
from gs_addons.datasets.loading import _fit_near_plane
from gs_addons.model_io.spz import list_axis_interpretations
from gs_addons.model_io.stored_model import StoredModel
from gs_addons.pruning.alignment import align_model
from gs_addons.pruning.metadata import TrainingMetadata
from gs_addons.pruning.scene_selection import build_distillation_scene
from gs_addons.pruning.targets import preserve_edits
from gs_addons.trainer.job import evaluate_model
from gs_addons.trainer.rendering import render_model


def assert_aligned(interpretations, scene, estimates_frame=False, **metadata):
    alignment = align_model(interpretations, scene, TrainingMetadata(**metadata), CPU, estimates_frame)
    model = create_model(alignment.transform.map_to_training(alignment.stored.values))
    assert evaluate_model(model, alignment.scene.to(CPU).views, None)["psnr"] > 50
    return alignment


@pytest.mark.parametrize("is_antialiased", [False, True])
def test_antialiasing_is_detected(is_antialiased):
    alignment = assert_aligned([StoredModel(create_values())], create_scene(is_antialiased=is_antialiased))
    assert alignment.stored.is_antialiased == is_antialiased


def test_antialiasing_is_not_detected_if_metadata_excludes_it():
    metadata, scene = TrainingMetadata(is_antialiased=False), create_scene(is_antialiased=True)
    assert not align_model([StoredModel(create_values())], scene, metadata, CPU).stored.is_antialiased


def test_principal_point_is_centered_if_trainer_ignored_it():
    scene, shift = create_scene(), torch.tensor([[0, 0, 2.0], [0, 0, -1], [0, 0, 0]])
    views = [view.replace_camera(view.world_to_camera, view.intrinsics + shift) for view in scene.views]
    assert_aligned([StoredModel(create_values())], dataclasses.replace(scene, views=views))


def test_alpha_is_used_as_mask_if_model_has_content_there():
    scene = create_scene()
    alpha = torch.ones(1, 32, 32, dtype=torch.uint8).index_fill(2, torch.arange(12, 18), 0)
    views = [v.replace_pixels(torch.cat([v.pixels * alpha, 255 + 0 * alpha, 255 * (1 - alpha)])) for v in scene.views]
    assert not assert_aligned([StoredModel(create_values())], dataclasses.replace(scene, views=views)).is_transparent


def test_spz_axes_are_selected_by_images():
    stored = StoredModel(create_values(np.diag([1.0, -1, -1])), spz_axes="RUB")
    assert assert_aligned(list(list_axis_interpretations(stored)), create_scene()).stored.spz_axes == "RDF"


def test_recorded_similarity_transform_is_applied(tmp_path):
    rotation, translation = Rotation.from_rotvec([1, -2, 0.5]).as_matrix(), np.array([3, 0, -1])
    path = tmp_path / "dataparser_transforms.json"
    path.write_text(json.dumps({"transform": np.c_[rotation, translation].tolist(), "scale": 0.2}))
    assert_aligned([StoredModel(create_values(rotation, 0.2, 0.2 * translation))], create_scene(), dataparser_path=path)


def test_gsplat_normalization_is_detected():
    points = POINTS.double().numpy()
    axes = np.linalg.svd(points - points.mean(0))[2]
    axes[0] *= np.linalg.det(axes)
    up = -sum(view.world_to_camera[1, :3] for view in create_scene().views).numpy()
    upright = Rotation.align_vectors([[0, -1, 0]], [up])[0]
    center = upright.inv().apply(np.median(upright.apply(points), axis=0))
    assert_aligned([StoredModel(create_values(axes, 1 / 4, -axes @ center / 4))], create_scene())


def test_model_moved_in_editor_is_registered_to_sparse_points_and_mirrored_model_is_rejected():
    scene = dataclasses.replace(create_scene(), colors=0.5 + 0.5 * (9 * POINTS).sin())
    rotation, metadata = Rotation.from_rotvec([0.9, -2, 0.7]).as_matrix(), TrainingMetadata()
    moved, mirrored = (StoredModel(create_values(sign * rotation, 7, np.array([30, 0, -9]))) for sign in (1, -1))
    assert assert_aligned([moved], scene, estimates_frame=True).transform.scale == pytest.approx(7, rel=1e-3)
    assert align_model([mirrored], scene, metadata, CPU, estimates_frame=True) is None


def test_model_moved_by_less_than_one_pixel_keeps_its_frame():
    assert_aligned([StoredModel(create_values(translation=np.array([0.03, 0, 0])))], create_scene())


def test_rotated_model_is_rejected_even_beside_its_metrics():
    rotated = StoredModel(create_values(Rotation.from_rotvec([0.9, 0, 0.7]).as_matrix()))
    assert align_model([rotated], create_scene(), TrainingMetadata(digest="", psnr=58.0), CPU) is None


def test_model_mostly_outside_cameras_json_is_rejected(tmp_path):
    camera = {"rotation": np.eye(3).tolist(), "position": [0, 0, -4], "width": 32, "height": 32, "fx": 36, "fy": 36}
    metadata = TrainingMetadata(cameras_path=tmp_path / "cameras.json")
    metadata.cameras_path.write_text(json.dumps([camera] * 2))
    build_distillation_scene([StoredModel(create_values())], metadata, CPU)
    with pytest.raises(AddonsError, match=r"see only [1-4]\d% of the model"):
        build_distillation_scene([StoredModel(create_values(translation=np.array([2.5, 0, 0])))], metadata, CPU)


def test_small_scene_renders_like_its_unit_scale_version():
    scene, model = create_scene(scale=0.01), create_model(create_values(scale=0.01))
    view, expected = _fit_near_plane(scene.views, scene.points)[0], create_scene().views[0].original_image
    assert expected.any() and torch.allclose(render_model(model, view.to(CPU)).image, expected, atol=0.005)


def test_targets_omit_deleted_object_and_keep_other_pixels():
    view = create_scene().views[0]
    noisy = view.pixels.clamp(max=250) + 5
    with_object = noisy.clone()
    with_object[:, 2:6, 2:6] = 255
    (target,) = preserve_edits(create_model(create_values()), [view.replace_pixels(with_object)])
    assert torch.equal(target.pixels[:, :8, :8], view.pixels[:, :8, :8])
    assert torch.equal(target.pixels[:, 8:], noisy[:, 8:])


@pytest.mark.parametrize("is_tagged", [False, True])
@pytest.mark.parametrize("kernel_size", [None, 0.1])
def test_antialiasing_filter_matches_the_images(kernel_size, is_tagged):
    scene = create_scene(is_antialiased=True, kernel_size=kernel_size)
    view = assert_aligned([StoredModel(create_values(), is_antialiased=is_tagged)], scene).scene.views[0]
    assert (view.is_antialiased, view.kernel_size) == (True, kernel_size)
