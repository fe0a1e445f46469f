"""KernelFusion's uint8 images and unindexed statistics change no value."""

import copy
from types import SimpleNamespace

import pytest
import torch

from gs_addons.hosts import packed_images
from gs_addons.hosts.fused_statistics import UnindexedStatistics


def create_views(device, count=3):
    class Camera(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.original_image = (torch.randperm(3 * 256).view(3, 16, 16) % 256 / 255.0).to(device)
            self.alpha_mask = torch.ones(1, 16, 16, device=device)

    return [Camera() for _ in range(count)]


def test_packed_images_keep_every_value_in_one_byte(device):
    views = create_views(device)
    views[2].original_image = views[2].original_image + 1e-4  # as after resizing in floating point
    expected = [view.original_image.clone() for view in views]
    assert packed_images.pack_images(views, views[0].alpha_mask.device) == 5
    assert all(torch.equal(copy.copy(view).original_image, image) for view, image in zip(views, expected))
    assert vars(views[0])["original_image"].pixels.dtype == torch.uint8 and views[0].alpha_mask.all()


def test_edit_of_packed_image_persists(device):
    views = create_views(device)
    packed_images.pack_images(views, views[0].alpha_mask.device)
    views[0].original_image[0] = 0.123
    views[1].original_image = None
    assert views[2].original_image.any() and views[1].original_image is None
    assert (views[0].original_image[0] == 0.123).all()
    del views[2].alpha_mask
    assert not hasattr(views[2], "alpha_mask")


def test_view_of_built_in_class_is_not_packed(device):
    image = torch.ones(3, 2, 2, device=device)
    assert packed_images.pack_images([SimpleNamespace(original_image=image)], image.device) == 0


class StatisticsModel:
    def __init__(self):
        self.gradient_sum, self.maximum, self.denom = torch.zeros(9, 1), torch.zeros(9), torch.zeros(9, 1)

    def add_densification_stats(self, screen, update_filter):
        self.gradient_sum[update_filter] += torch.norm(screen[update_filter, :2], dim=-1, keepdim=True)
        self.maximum[update_filter] = torch.max(self.maximum[update_filter], screen[update_filter, 2])
        self.denom[update_filter] += 1


class NormalizingModel(StatisticsModel):
    def add_densification_stats(self, screen, update_filter):
        self.maximum[update_filter] += screen[update_filter, 2] / screen[update_filter, 2].sum()


class MaskModel(StatisticsModel):
    def add_densification_stats(self, screen, update_filter):
        self.denom[update_filter & (screen[:, 0] > 0.5)] += 1


class DelegatingModel(StatisticsModel):
    def add_densification_stats(self, screen, update_filter):
        super().add_densification_stats(screen, update_filter)
        self.denom[update_filter] += 1


@pytest.mark.parametrize(
    ("model_class", "expected_call_count"),
    [(StatisticsModel, 4), (NormalizingModel, 0), (MaskModel, 0), (DelegatingModel, 0)],
)
@torch.no_grad()
def test_statistics_equal_those_of_original_method(model_class, expected_call_count):
    actual, expected, calls = model_class(), model_class(), []
    UnindexedStatistics(actual, lambda: calls.append(1))
    for _ in range(5):
        screen, mask = torch.rand(9, 3), torch.rand(9) < 0.6
        actual.add_densification_stats(screen, mask)
        expected.add_densification_stats(screen, mask)
    assert all(torch.equal(vars(actual)[name], tensor) for name, tensor in vars(expected).items())
    assert len(calls) == expected_call_count
