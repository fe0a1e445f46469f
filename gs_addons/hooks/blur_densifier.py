from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar, List

import torch
from torch import Tensor

from ..core import Candidates, Frame, Hook, Renderer, Run, require_number
from ..ops.adam import apply_adam_step
from .blur_objective import DETAIL_RADIUS, MAX_BLUR, compute_blur_map_gradient

START_BLUR = 0.3
_START_LOGIT = math.log(START_BLUR / (MAX_BLUR - START_BLUR))
_LOGIT_KEY, _MOMENTUM_KEY, _VARIANCE_KEY = _STATE_KEYS = "blur.logit", "blur.momentum", "blur.variance"
_BETAS = 0.9, 0.999
_PAPER_INTERVAL = 100
_MIN_UPDATE_COUNT = 6
_MEASUREMENT_STEP_COUNT, _MEASUREMENT_LR = 10, 0.4


def get_blur_levels(run: Run) -> Tensor:
    """Return each Gaussian's σ, or `START_BLUR` if no BlurDensifier is attached."""
    if _LOGIT_KEY not in run.rows:
        return torch.full_like(run.primitives.opacity_logits, START_BLUR)
    return MAX_BLUR * run.rows[_LOGIT_KEY].sigmoid()


@dataclass(frozen=True)
class BlurDensifier(Hook):
    """Densifies where the render resembles a blurred ground-truth image (SharpGS, ECCV 2026).

    Between two densifications each Gaussian learns a blur level σ: the blur that makes the ground truth match the
    render in its pixels. A high σ selects a Gaussian even if its screen-space gradient is far below the threshold.

        addons = attach(gaussians, [BlurDensifier(threshold=1.5)], opt=opt, render=render_view)

    Attributes:
        threshold: the minimum σ, in pixels, of a blurred Gaussian.
        gradient_share: the fraction of the trainer's gradient threshold that a blurred Gaussian must still reach.
        penalty: the weight of the penalty on blur where the ground-truth image has no detail.
        learning_rate: the learning rate of σ's logit, per iteration of a 100-iteration densification interval.
        update_every: the number of iterations between updates of σ; the learning rate is multiplied by it.
            Sparse updates make σ noisy, so they select far more Gaussians unless the count is limited.
        reference_pixels: larger images are downscaled to this pixel count before σ is measured.
        detail_radius: the radius in pixels of the blur kernel that measures detail for the penalty.
    """

    key: ClassVar[str] = "blur"
    ends_growth: ClassVar[bool] = True
    reads_scales: ClassVar[bool] = False

    threshold: float = 2.0
    gradient_share: float = 0.05
    penalty: float = 0.1
    learning_rate: float = 0.05
    update_every: int = 1
    reference_pixels: int = 1256 * 828
    detail_radius: int = DETAIL_RADIUS

    def __post_init__(self) -> None:
        require_number("blur.threshold", self.threshold, START_BLUR + 0.01, MAX_BLUR)
        require_number("blur.gradient_share", self.gradient_share, 1e-6, 1)
        require_number("blur.penalty", self.penalty, 0, 1)
        require_number("blur.learning_rate", self.learning_rate)
        require_number("blur.update_every", self.update_every, 1, integer=True)
        require_number("blur.reference_pixels", self.reference_pixels, 1, integer=True)
        require_number("blur.detail_radius", self.detail_radius, 1, integer=True)

    def setup(self, run: Run) -> None:
        run.require(self, render=True, frames=True, gradients=True)
        run.rows.declare(_LOGIT_KEY, _START_LOGIT)
        run.rows.declare(_MOMENTUM_KEY, 0.0)
        run.rows.declare(_VARIANCE_KEY, 0.0)

    def after_backward(self, run: Run) -> None:
        interval = run.schedule.interval
        period = max(1, min(self.update_every, interval // _MIN_UPDATE_COUNT))
        next_densification = run.schedule.get_next_densification(run.iteration)
        if next_densification is None or (next_densification - run.iteration) % period:
            return
        # Updates are aligned to the next densification, so the last one sees the model that is densified.
        step = interval // period - (next_densification - run.iteration) // period
        if step >= 1:
            lr = self.learning_rate * period * _PAPER_INTERVAL / interval
            self._update_logits(run.renderer, run.frame(), [run.rows[name] for name in _STATE_KEYS], step, lr)
            run.count(self, "blur updates")

    def measure_blur_map(self, renderer: Renderer, frame: Frame, row_count: int) -> Tensor:
        """Fit and return the blur map [H,W] of `frame`, independently of any training state."""
        state = [frame.image.new_full((row_count,), fill) for fill in (_START_LOGIT, 0.0, 0.0)]
        for step in range(1, _MEASUREMENT_STEP_COUNT + 1):
            blur_map = self._update_logits(renderer, frame, state, step, _MEASUREMENT_LR)
        return MAX_BLUR * blur_map

    def _update_logits(self, renderer: Renderer, frame: Frame, state: List[Tensor], step: int, lr: float) -> Tensor:
        """Take one Adam step on the logits. Return the map of σ/20 from before the step."""
        logits, momentum, variance = state
        levels = logits.sigmoid()
        with renderer.paint(frame.view, levels) as (blur_map, gather_pixels):
            map_gradient = compute_blur_map_gradient(
                frame, blur_map, self.penalty, self.reference_pixels, self.detail_radius
            )
            level_gradient = gather_pixels(map_gradient)
        apply_adam_step(logits, level_gradient * levels * (1 - levels), momentum, variance, step, lr, _BETAS, 1e-15)
        return blur_map

    def select(self, run: Run, candidates: Candidates) -> Candidates:
        picked, priority, gradient = candidates
        is_blurred = get_blur_levels(run) >= self.threshold
        if gradient is None:
            run.count(self, "favoured", int(is_blurred.sum()))
        else:
            is_blurred &= gradient >= self.gradient_share
            run.count(self, "picked", int((is_blurred & ~picked).sum()))
        priority = torch.where(is_blurred, priority / self.gradient_share, priority)
        return Candidates(picked | is_blurred, priority, gradient)

    def after_step(self, run: Run) -> None:
        if run.densified:
            run.rows.reset(*_STATE_KEYS)
