"""PSNR, SSIM and LPIPS."""

import pytest
import torch

pytest.importorskip("pycolmap")

from gs_addons.evaluation import lpips
from gs_addons.evaluation.metrics import compute_image_metrics


def test_psnr_and_ssim_exclude_masked_pixels():
    gt_image, mask = torch.rand(3, 40, 40) / 2, (torch.arange(40) < 10).float().expand(40, 40)
    assert compute_image_metrics(gt_image + 0.1, gt_image, None, None)["psnr"] == pytest.approx(20, abs=1e-3)
    assert compute_image_metrics(gt_image + 0.1 + (1 - mask), gt_image, mask, None)["psnr"] == pytest.approx(
        20, abs=1e-3
    )
    assert compute_image_metrics(gt_image + (1 - mask), gt_image, mask, None)["ssim"] == pytest.approx(1, abs=1e-4)


def test_lpips_matches_torchmetrics_with_same_weights(monkeypatch, tmp_path):
    reference = pytest.importorskip("torchmetrics.functional.image.lpips")
    from safetensors.torch import save_file

    layers, channels = [], 3
    for width, depth in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)):
        for _ in range(depth):
            layers, channels = [*layers, torch.nn.Conv2d(channels, width, 3, padding=1), torch.nn.ReLU()], width
            torch.nn.init.kaiming_normal_(layers[-2].weight)
        layers.append(torch.nn.MaxPool2d(2))
    vgg = torch.nn.Sequential(*layers)
    save_file(vgg.state_dict(prefix="features."), tmp_path / "vgg.safetensors")
    monkeypatch.setenv("GS_ADDONS_VGG16", str(tmp_path / "vgg.safetensors"))
    monkeypatch.setattr(reference, "_get_tv_model_features", lambda *_, **__: vgg, raising=True)
    image, gt_image = torch.rand(2, 3, 40, 50)
    expected = reference.learned_perceptual_image_patch_similarity(image[None], gt_image[None], "vgg", normalize=False)
    assert lpips.load_lpips.__wrapped__(torch.device("cpu"))(image, gt_image) == pytest.approx(
        expected.item(), rel=1e-3
    )
