"""Image quality metrics on held-out views."""

import statistics
from typing import Any, Callable, Dict, List, Optional, Sequence

import torch
from torch import Tensor
from tqdm import tqdm

from ..datasets.views import View
from ..ops import photometric_error
from .lpips import Lpips

Metrics = Dict[str, Optional[float]]


def compute_image_metrics(image: Tensor, gt_image: Tensor, mask: Optional[Tensor], lpips: Optional[Lpips]) -> Metrics:
    """Masked pixels are set to black in both images and excluded from PSNR and SSIM."""
    weights = torch.ones_like(gt_image[0]) if mask is None else mask
    image, gt_image = image.clamp(0, 1) * weights, gt_image * weights
    valid_fraction = weights.mean().clamp(min=1e-12)
    return {
        "psnr": float(-10 * ((image - gt_image).square().mean() / valid_fraction).clamp(min=1e-10).log10()),
        "ssim": float(1 - photometric_error(image, gt_image, weights, dssim_weight=1.0).mean() / valid_fraction),
        "lpips": None if lpips is None else lpips(image, gt_image),
    }


def average_metrics(view_metrics: List[Metrics]) -> Metrics:
    """The means over the views, and the lowest PSNR as `worst_psnr`."""
    values_by_name: Dict[str, Any] = {
        name: [row[name] for row in view_metrics if row[name] is not None] for name in view_metrics[0]
    }
    means = {name: statistics.fmean(values) if values else None for name, values in values_by_name.items()}
    return {**means, "worst_psnr": min(values_by_name["psnr"])}


@torch.no_grad()
def evaluate_views(render_image: Callable[[View], Tensor], views: Sequence[View], lpips: Optional[Lpips]) -> Metrics:
    progress = tqdm(views, desc="Evaluating", unit="view", leave=False, delay=1)
    rows = [compute_image_metrics(render_image(view), view.original_image, view.alpha_mask, lpips) for view in progress]
    return average_metrics(rows)


def format_metrics(metrics: Metrics) -> str:
    lpips = "" if metrics["lpips"] is None else f", LPIPS {metrics['lpips']:.4f}"
    worst = "" if metrics.get("worst_psnr") is None else f", worst view {metrics['worst_psnr']:.2f} dB"
    return f"PSNR {metrics['psnr']:.2f} dB, SSIM {metrics['ssim']:.4f}{lpips}{worst}"
