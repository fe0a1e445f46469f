"""Finds the coordinate frame and render settings with which a model reproduces its scene's images."""

from __future__ import annotations

import dataclasses
import functools
import statistics
from typing import Callable, Dict, List, NamedTuple, Optional, Sequence, Tuple

import torch
from torch import Tensor

from ..common.log import logger
from ..core.renderer import resize_image
from ..datasets.alpha import convert_alpha_to_mask
from ..datasets.views import NEAR_PLANE, Scene, View, sample_evenly
from ..model_io.stored_model import StoredModel
from ..ops.photometric import compute_window_means
from ..trainer.job import evaluate_model
from ..trainer.model import Gaussians, create_trained_model
from ..trainer.rendering import render_model
from .frames import CoordinateFrame, SimilarityTransform, generate_trainer_frames, get_scene_frame
from .metadata import TrainingMetadata
from .registration import estimate_frames, refine_frame
from .targets import BACKGROUNDS

_MAX_VIEW_COUNT, _MAX_SIDE = 12, 96
_RANKING_VIEW_COUNT, _REFINEMENT_VIEW_COUNT = 4, 6
_REFINEMENT_SIDES = 16, 48, 320  # in pixels; small images converge from a larger error
# Minimum (full image, high-pass) correlation with the ground truth: for a typical model, and for a blurry one.
_MIN_CORRELATIONS = (0.7, 0.3), (0.85, 0.15)
_MIN_ESTIMATED_CORRELATIONS = ((0.9, 0.6),)  # a search over all frames can find a near symmetry of the scene
_MAX_REFINED_ERROR_RATIO = 0.8  # a known frame is exact, unless refining it reduces the MSE by more
_MAX_ERROR_RATIO = 2.0  # a larger MSE ratio between backgrounds means that the model depends on one of them
_TAGGED_KERNEL_SIZE = 0.1  # in px²
_MAX_PSNR_DIFFERENCE = 0.1  # in dB, from the PSNR that `train` recorded


class SceneAlignment(NamedTuple):
    scene: Scene  # views in the model's frame, with its background color and render settings
    transform: SimilarityTransform
    is_transparent: bool  # the model is valid on any background
    stored: StoredModel


class _ViewVariant(NamedTuple):
    """A way in which a trainer can have interpreted the scene's views."""

    description: str
    max_error_ratio: float  # of the MSE with the variant to the MSE without it
    convert_view: Callable[[View], View]  # returns its argument if the variant does not apply


class _Candidate(NamedTuple):
    stored: StoredModel
    frame: CoordinateFrame
    variants: List[_ViewVariant]
    errors: Dict[str, float]  # MSE per background
    is_match: bool
    is_recorded: bool  # the model reproduces the PSNR that `train` recorded, so its frame is exact


def _center_principal_point(view: View) -> View:
    intrinsics = view.intrinsics.clone()
    intrinsics[:2, 2] = intrinsics.new_tensor(view.size) / 2
    return view if torch.equal(intrinsics, view.intrinsics) else view.replace_camera(view.world_to_camera, intrinsics)


def _convert_alpha_to_mask(view: View) -> View:
    return convert_alpha_to_mask(view) if view.has_transparency else view


def _reset_near_plane(view: View) -> View:
    return view if view.near_plane == NEAR_PLANE else view.replace_settings(near_plane=NEAR_PLANE)


def _set_filter(kernel_size: Optional[float], view: View) -> View:
    is_unchanged = view.is_antialiased and view.kernel_size == kernel_size
    return view if is_unchanged else view.replace_settings(is_antialiased=True, kernel_size=kernel_size)


def apply_declared_filter(view: View, stored: StoredModel, metadata: TrainingMetadata) -> View:
    """The trainer's settings take precedence over the file's tag, which denotes Mip-Splatting's filter."""
    if metadata.is_antialiased:
        return _set_filter(metadata.kernel_size, view)
    return _set_filter(_TAGGED_KERNEL_SIZE, view) if stored.is_antialiased else view


_VARIANTS = (
    _ViewVariant("the alpha channel as a mask", 0.5, _convert_alpha_to_mask),
    _ViewVariant("a centered principal point", 0.99, _center_principal_point),
    _ViewVariant(f"a near plane of {NEAR_PLANE}", 0.99, _reset_near_plane),
)
_FILTER_VARIANTS = (
    _ViewVariant("3DGS's antialiasing", 0.95, functools.partial(_set_filter, None)),
    _ViewVariant("Mip-Splatting's antialiasing", 0.95, functools.partial(_set_filter, _TAGGED_KERNEL_SIZE)),
)


def align_model(
    interpretations: Sequence[StoredModel],
    scene: Scene,
    metadata: TrainingMetadata,
    device: torch.device,
    estimates_frame: bool = False,
) -> Optional[SceneAlignment]:
    """Select one of the `interpretations` of the model file. Return None if none matches the images in any frame.

    The frames are those that trainers use, or with `estimates_frame` any similarity transform of the scene's.
    """
    views = [apply_declared_filter(view, interpretations[0], metadata) for view in scene.views]
    scene = dataclasses.replace(scene, views=views)
    candidate = _find_candidate(interpretations, scene, metadata, device, estimates_frame)
    if candidate is None:
        return None
    stored, frame, variants, errors, *_ = candidate
    if frame.name:
        logger.info("the model is in %s; the output uses the same frame", frame.name)
    views = frame.rotate_views(scene.views)
    for variant in variants:
        logger.info("the model matches the images best with %s; using the same setting", variant.description)
        views = list(map(variant.convert_view, views))
    background = metadata.background or min(errors, key=errors.__getitem__)
    is_transparent = views[0].has_transparency and max(errors.values()) < _MAX_ERROR_RATIO * min(errors.values())
    if background != "black" and not (metadata.background or is_transparent):
        logger.info("the model was trained on a %s background; using the same background", background)
    scene = dataclasses.replace(scene, views=[view.replace_background(BACKGROUNDS[background]) for view in views])
    stored = stored._replace(is_antialiased=views[0].is_antialiased)
    return SceneAlignment(scene, frame.build_transform(stored.origin), is_transparent, stored)


def _find_candidate(
    interpretations: Sequence[StoredModel],
    scene: Scene,
    metadata: TrainingMetadata,
    device: torch.device,
    estimates_frame: bool,
) -> Optional[_Candidate]:
    backgrounds = [metadata.background] if metadata.background else list(BACKGROUNDS)
    possible_variants = [*_VARIANTS, *_FILTER_VARIANTS] if metadata.is_antialiased is None else _VARIANTS

    def create_model(stored: StoredModel, frame: CoordinateFrame) -> Gaussians:
        return create_trained_model(frame.build_transform(stored.origin).map_to_training(stored.values), 1.0, device)

    def sample_views(frame: CoordinateFrame, count: int, variants: Sequence[_ViewVariant] = ()) -> List[View]:
        views = frame.rotate_views(list(sample_evenly(scene.views, count)))
        for variant in variants:
            views = list(map(variant.convert_view, views))
        return [view.to(device) for view in views]

    def compute_error(model: Gaussians, views: Sequence[View]) -> float:
        return min(_compute_mse(model, views, BACKGROUNDS[name], max(views[0].size)) for name in backgrounds)

    def compute_frame_error(
        stored: StoredModel, frame: CoordinateFrame, variants: Sequence[_ViewVariant] = ()
    ) -> float:
        return compute_error(create_model(stored, frame), sample_views(frame, _RANKING_VIEW_COUNT, variants))

    def select_best_frame(frames: Sequence[CoordinateFrame]) -> Tuple[StoredModel, CoordinateFrame]:
        pairs = [(stored, frame) for stored in interpretations for frame in frames]
        return min(pairs, key=lambda pair: compute_frame_error(*pair)) if len(pairs) > 1 else pairs[0]

    def refine_candidate(candidate: _Candidate, max_sides: Sequence[int]) -> CoordinateFrame:
        stored, frame, variants, errors, *_ = candidate
        background = BACKGROUNDS[min(backgrounds, key=errors.__getitem__)]

        def compute_residuals(max_side: int, frame: CoordinateFrame) -> Tensor:
            model, views = create_model(stored, frame), sample_views(frame, _REFINEMENT_VIEW_COUNT, variants)
            pairs = (_render_image_pair(model, view.replace_background(background), max_side) for view in views)
            return torch.cat([pair.diff(dim=0).flatten().cpu() for pair in pairs])

        for side in sorted({min(max_side, max(scene.views[0].size)) for max_side in max_sides}):
            frame = refine_frame(frame, scene, side, functools.partial(compute_residuals, side))
        return frame

    def fit_variants(stored: StoredModel, frame: CoordinateFrame) -> _Candidate:
        model, views = create_model(stored, frame), sample_views(frame, _MAX_VIEW_COUNT)
        variants: List[_ViewVariant] = []
        # A short run of `train` can be too blurry for the correlation test, but it reproduces its recorded PSNR.
        is_recorded_model = metadata.digest == scene.digest and not frame.name and _has_psnr(model, scene, metadata)
        error = compute_error(model, views)
        for variant in () if is_recorded_model else possible_variants:
            converted = list(map(variant.convert_view, views))
            new_error = error if converted == views else compute_error(model, converted)
            if new_error < variant.max_error_ratio * error:
                views, error, variants = converted, new_error, [*variants, variant]
        errors = {name: _compute_mse(model, views, color) for name, color in BACKGROUNDS.items()}
        background = BACKGROUNDS[min(backgrounds, key=errors.__getitem__)]
        views = [view.replace_background(background) for view in views]
        min_correlations = _MIN_ESTIMATED_CORRELATIONS if estimates_frame else _MIN_CORRELATIONS
        is_match = is_recorded_model or _matches_images(model, views, min_correlations)
        return _Candidate(stored, frame, variants, errors, is_match, is_recorded_model)

    if estimates_frame:
        frames = estimate_frames(interpretations[0].values, interpretations[0].origin, scene)
        candidate = fit_variants(
            *select_best_frame([*frames, *generate_trainer_frames(scene, metadata.dataparser_path)])
        )
        candidate = fit_variants(candidate.stored, refine_candidate(candidate._replace(variants=[]), _REFINEMENT_SIDES))
    else:
        candidate = fit_variants(*select_best_frame([get_scene_frame(scene)]))
        if not candidate.is_match:
            candidate = fit_variants(*select_best_frame(list(generate_trainer_frames(scene, metadata.dataparser_path))))
    if not candidate.is_match:
        return None
    if candidate.is_recorded:
        return candidate
    # A model that was moved by a few pixels still matches, but fine-tuning would move it back.
    frames = [candidate.frame, refine_candidate(candidate, _REFINEMENT_SIDES[-1:])]
    error, refined_error = (compute_frame_error(candidate.stored, frame, candidate.variants) for frame in frames)
    return fit_variants(candidate.stored, frames[1]) if refined_error < _MAX_REFINED_ERROR_RATIO * error else candidate


def _has_psnr(model: Gaussians, scene: Scene, metadata: TrainingMetadata) -> bool:
    views = [view.to(model.parameters["xyz"].device) for view in scene.test_views]
    psnr = evaluate_model(model, views, None)["psnr"]
    return psnr is not None and metadata.psnr is not None and abs(psnr - metadata.psnr) < _MAX_PSNR_DIFFERENCE


@torch.no_grad()
def _render_image_pair(model: Gaussians, view: View, max_side: int = _MAX_SIDE) -> Tensor:
    """Return the render and ground truth [2,3,h,w], downscaled to suppress noise and fine detail."""
    stacked = torch.cat([render_model(model, view).image.clamp(0, 1), view.original_image])
    downscale = min(1, max_side / max(view.size))
    size = [max(1, round(side * downscale)) for side in reversed(view.size)]
    return resize_image(stacked if view.alpha_mask is None else stacked * view.alpha_mask, size).view(2, 3, *size)


def _compute_mse(model: Gaussians, views: Sequence[View], background: Tensor, max_side: int = _MAX_SIDE) -> float:
    pairs = (_render_image_pair(model, view.replace_background(background), max_side) for view in views)
    return statistics.fmean(float(pair.diff(dim=0).square().mean()) for pair in pairs)


def _matches_images(model: Gaussians, views: Sequence[View], min_correlations: Sequence[Tuple[float, float]]) -> bool:
    """Also compares high-pass images, because a misaligned view of the same scene has similar colors."""
    image_correlations, detail_correlations = [], []
    for pair in (_render_image_pair(model, view) for view in views):
        low_pass = compute_window_means(pair.contiguous()) / compute_window_means(torch.ones_like(pair))
        image_correlations.append(_compute_correlation(pair - pair.mean((2, 3), keepdim=True)))
        detail_correlations.append(_compute_correlation(pair - low_pass))
    image_median, detail_median = statistics.median(image_correlations), statistics.median(detail_correlations)
    return any(image_median > min_image and detail_median > min_detail for min_image, min_detail in min_correlations)


def _compute_correlation(pair: Tensor) -> float:
    return float(torch.cosine_similarity(pair[0].flatten(), pair[1].flatten(), dim=0))
