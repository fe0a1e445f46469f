"""Reference implementations, as trainers commonly write them, that the operations are timed against."""

import importlib.util

import torch
import torch.nn.functional as F


def compute_reference_loss(image, target):
    """L1 and D-SSIM with five 11×11 convolutions."""
    taps = (-(torch.arange(-5.0, 6, device=image.device) ** 2) / 4.5).softmax(0)
    window = (taps[:, None] * taps).repeat(3, 1, 1, 1)
    products = image, target, image * image, target * target, image * target
    a, b, aa, bb, ab = (F.conv2d(product, window, padding=5, groups=3) for product in products)
    ssim = (2 * a * b + 1e-4) * (2 * (ab - a * b) + 9e-4) / ((a * a + b * b + 1e-4) * (aa - a * a + bb - b * b + 9e-4))
    return 0.8 * (image - target).abs().mean() + 0.2 * (1 - ssim.mean())


def compute_fused_ssim(image, target):
    from fused_ssim import fused_ssim

    return fused_ssim(image[None], target[None])


def compute_fused_loss(image, target):
    return 0.8 * (image - target).abs().mean() + 0.2 * (1 - compute_fused_ssim(image, target))


def add_reference_noise(means, log_scales, quaternions, logits):
    """3DGS-MCMC position noise, computed through N×3×3 covariances."""
    w, x, y, z = F.normalize(quaternions).unbind(1)
    entries = (
        1 - 2 * (y * y + z * z), 2 * (x * y - w * z), 2 * (x * z + w * y),
        2 * (x * y + w * z), 1 - 2 * (x * x + z * z), 2 * (y * z - w * x),
        2 * (x * z - w * y), 2 * (y * z + w * x), 1 - 2 * (x * x + y * y),
    )  # fmt: skip
    axes = torch.stack(entries, 1).view(-1, 3, 3) * log_scales.exp()[:, None]
    noise = torch.randn_like(means) * (100 * (0.005 - logits.sigmoid())).sigmoid()[:, None] * 1e-3
    means += (axes @ axes.transpose(1, 2) @ noise[:, :, None])[:, :, 0]


def add_gsplat_noise(means, log_scales, quaternions, logits):
    from gsplat.strategy.ops import inject_noise_to_position

    inject_noise_to_position(
        {"means": means, "scales": log_scales, "quats": quaternions, "opacities": logits}, {}, {}, 1e-3
    )


def has_gsplat(device):
    return device.type == "cuda" and importlib.util.find_spec("gsplat") is not None


@torch.no_grad()
def transform_rows(optimizer, transform):
    """As in 3DGS, the old parameters stay allocated until all new ones exist."""
    old_parameters = [group["params"][0] for group in optimizer.param_groups]
    for group, old_parameter in zip(optimizer.param_groups, old_parameters):
        state = optimizer.state.pop(old_parameter)
        for name in ("exp_avg", "exp_avg_sq"):
            state[name] = transform(state[name])
        group["params"] = [torch.nn.Parameter(transform(old_parameter))]
        optimizer.state[group["params"][0]] = state


def prune_rows(optimizer, keep_mask):
    transform_rows(optimizer, lambda tensor: tensor[keep_mask])


def split_rows(optimizer, split_mask):
    """Append both children, then prune the parents."""
    transform_rows(optimizer, lambda tensor: torch.cat([tensor, tensor[split_mask].repeat(2, 1)]))
    prune_rows(optimizer, F.pad(~split_mask, (0, 2 * int(split_mask.sum())), value=True))
