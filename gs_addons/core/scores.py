"""Per-Gaussian importance scores for pruning."""

import contextlib
import math
from typing import Any, Callable, Iterable, Iterator, Optional, Sequence, Tuple

import torch
from torch import Tensor
from tqdm import tqdm

from ..common.errors import AddonsError
from ..common.log import logger
from ..ops.photometric import compute_window_means
from .renderer import UnrenderableViews, resize_image, resize_mask
from .run import Run

_SATURATED_LOGIT = 9.0  # above about 17 a float32 sigmoid has zero gradient, so opaque rows would score 0
_CONTRAST_FLOOR = 6e-4  # a variance of about (6/255)²
# Halfway between L2 and SSIM weighting. Full SSIM weighting lowers LPIPS by another 3% but costs 0.3 dB.
_SMOOTH_DISCOUNT, _CONTRAST_POWER = 0.7, -0.25
_UNMASKED_POWER = 3  # with a lower power, a pruned model covers more of the masked area than the trainer's
_VIEWS_PER_STEP, _MIN_VIEW_COUNT = 0.02, 300  # these set the maximum number of views in one scoring pass


class ZeroScoresError(AddonsError):
    """All scores are zero, so pruning by them would remove arbitrary Gaussians."""


def require_scores(run: Run, hook: Any) -> None:
    """Declare the requirements for scoring. Call it from a hook's `setup`."""
    views = run.renderer.views
    if isinstance(views, UnrenderableViews):
        logger.info("%s ranks by Adam's second moments, because %s", type(hook).__name__, views.cause)
    else:
        run.require(hook, render=True, views=True)


def compute_removal_scores(run: Run, views: Optional[Sequence[Any]] = None) -> Tensor:
    """Estimate the squared change in all rendered images if each Gaussian were removed. The score is unitless."""
    scorer, scores = _ViewScorer(run, views), torch.zeros_like(run.primitives.opacity_logits)
    for view in scorer:
        with scorer.render_view(view) as (image, compute_change):
            scores += compute_change(_apply_mask(run, view, _sample_signs(run, image)))
    return _validate_scores(run, scorer.estimate_unsampled_scores(scores))


def compute_detail_scores(run: Run, views: Optional[Sequence[Any]] = None) -> Tensor:
    """The removal score, weighted toward high frequencies and low-contrast regions of the ground-truth image.

    Neighbors can learn to replace smooth content, and high contrast hides errors. Gaussians that mostly cover masked
    pixels score lower, because no loss constrains them there.
    """
    if not run.renderer.has_target_images:
        return compute_removal_scores(run, views)
    scorer = _ViewScorer(run, views)
    scores, masked_scores = (torch.zeros_like(run.primitives.opacity_logits) for _ in range(2))
    for view in scorer:
        with scorer.render_view(view) as (image, compute_change):
            mask = resize_mask(run.renderer.get_mask(view), image.shape[1:])
            target = resize_image(run.renderer.get_target_image(view), image.shape[1:])
            target = target if mask is None else target.masked_fill(~mask, 0)
            noise = _apply_detail_weights(target, _sample_signs(run, image))
            change = compute_change(noise if mask is None else noise.masked_fill(~mask, 0))
        scores += change
        if mask is not None and not mask.all():
            with scorer.render_view(view) as (_, compute_change):
                masked_scores += compute_change(noise.masked_fill_(mask, 0))
    scores = scorer.estimate_unsampled_scores(scores)
    scores *= (scores / (scores + masked_scores)).nan_to_num_(0) ** _UNMASKED_POWER
    return _validate_scores(run, scores)


def _sample_signs(run: Run, image: Tensor) -> Tensor:
    """With a random ±1 `grad_output`, the squared gradient estimates the sum of squared per-pixel gradients."""
    return run.rand(*image.shape).round_().mul_(2).sub_(1)


def _apply_detail_weights(target: Tensor, noise: Tensor) -> Tensor:
    mean, mean_square, smooth = compute_window_means(torch.stack([target, target * target, noise]))
    variance = (mean_square - mean * mean).clamp_(min=0).mean(0)
    return noise.sub_(smooth, alpha=_SMOOTH_DISCOUNT) * variance.add_(_CONTRAST_FLOOR).pow_(_CONTRAST_POWER)


class _ViewScorer:
    """Iterates over `views`. The default is the training views, subsampled with a stride if there are too many."""

    def __init__(self, run: Run, views: Optional[Sequence[Any]]) -> None:
        self._run, self._views = run, views or run.renderer.views
        self._logits = run.primitives.opacity_logits.clamp(max=_SATURATED_LOGIT)
        self._transparency = (-self._logits).sigmoid()  # o·∂/∂o = (∂/∂logit) / transparency
        self._variance = run.moments("opacity_logits").variance
        max_view_count = max(_MIN_VIEW_COUNT, _VIEWS_PER_STEP * run.schedule.step_count)
        self._stride = 1 if views or self._variance is None else max(1, math.ceil(len(self._views) / max_view_count))
        self.is_sample = self._stride > 1

    def __iter__(self) -> Iterator[Any]:
        indices = range(self._run.iteration % self._stride, len(self._views), self._stride)
        return (self._views[index] for index in _show_progress(indices))

    @contextlib.contextmanager
    def render_view(self, view: Any) -> Iterator[Tuple[Tensor, Callable[[Tensor], Tensor]]]:
        """Yield the image and a function from pixel weights to each Gaussian's squared effect on the weighted sum."""
        with self._run.renderer.differentiate(view, opacity_logits=self._logits) as (image, compute_vjp):
            yield image, lambda weights: compute_vjp(weights)[0].div_(self._transparency).square_()

    def estimate_unsampled_scores(self, scores: Tensor) -> Tensor:
        """Estimate `scores` for Gaussians outside the sampled views from Adam's `exp_avg_sq` of the opacity logits."""
        if self._variance is None or (self._views and not self.is_sample):
            return scores
        variance = self._variance.view(-1).float().nan_to_num(0, 0) / self._transparency**2
        if not self._views:
            return variance
        scale = (scores / variance)[(scores > 0) & (variance > 0)].median()
        return torch.maximum(scores, (variance * scale).nan_to_num_(0))


def compute_fisher_trace(run: Run, views: Optional[Sequence[Any]] = None) -> Tensor:
    """Denoising-GS's score: the trace of Σ g·gᵀ over the views, which equals the sum of its singular values.

    g is the gradient of a view's squared error with respect to position and log scale. Positions are measured in units
    of the scene extent, so the balance of the two terms does not depend on the scene's scale.
    """
    means, log_scales = run.primitives[:2]
    scores = torch.zeros_like(means[:, 0])
    for view in _show_progress(views or run.renderer.views):
        with run.renderer.differentiate(view, means=means, log_scales=log_scales) as (image, compute_vjp):
            residual = image - resize_image(run.renderer.get_target_image(view), image.shape[1:])
            mean_gradient, scale_gradient = compute_vjp(_apply_mask(run, view, 2 * residual))
        scores += (mean_gradient * run.extent).square_().sum(1) + scale_gradient.square().sum(1)
    return _validate_scores(run, scores)


SCORE_FUNCTIONS = {"detail": compute_detail_scores, "removal": compute_removal_scores, "trace": compute_fisher_trace}


def sample_opacity_scores(run: Run) -> Tensor:
    """Sample scores weighted by opacity. A new model has equal opacities, so ranking them would keep one region."""
    primitives = run.primitives
    return (run.rand(len(primitives.means)).log_() / primitives.opacities).masked_fill_(~primitives.finite, torch.nan)


def _show_progress(views: Sequence[Any]) -> Iterable[Any]:
    return tqdm(views, desc="Scoring Gaussians", unit="view", leave=False, delay=0.5)


def _apply_mask(run: Run, view: Any, image: Tensor) -> Tensor:
    mask = resize_mask(run.renderer.get_mask(view), image.shape[1:])
    return image if mask is None else image.masked_fill_(~mask, 0)


def _validate_scores(run: Run, scores: Tensor) -> Tensor:
    if not (scores > 0).any():
        raise ZeroScoresError("no view depends on any Gaussian's opacity or position")
    return scores.masked_fill_(~run.primitives.finite, -1)
