"""Renders images and maps of per-Gaussian values, and their gradients, with the trainer's rasterizer."""

from __future__ import annotations

import contextlib
import inspect
from typing import Any, Callable, ContextManager, Iterator, List, Mapping, NamedTuple, Optional, Sequence, Tuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..common.distributed import preserve_rng_state
from ..common.errors import AddonsError, require
from ..ops.geometry import SH_DC
from ..ops.photometric import photometric_error
from ..rasterizer.function import find_raster_pass
from ..rasterizer.raster_pass import RasterPass
from .depth import DepthMap
from .model import RenderableModel, convert_to_dense

_MIN_MASK_ALPHA = 0.99  # the render of a partly masked pixel is scaled by alpha but its target is not
_MIN_DEPTH_ALPHA = 1e-3  # rasterizers skip alphas below 1/255, so a smaller sum is rounding error
_MAX_LOADED_VIEW_COUNT = 300
_BLACK_THRESHOLD = 1e-6  # rasterizers keep transmittance above 1e-4, so a nonblack background always exceeds this


class Frame(NamedTuple):
    view: Any
    image: Tensor  # [3,H,W]
    target: Tensor  # [3,H,W]
    mask: Optional[Tensor]  # [H,W] bool, true for valid target pixels

    def resize_images(self, size: Sequence[int]) -> Frame:
        """Resize the image, target and mask to `size`. Some trainers use different resolutions for them."""
        image, target = resize_image(self.image, size), resize_image(self.target, size)
        return Frame(self.view, image, target, resize_mask(self.mask, size))


class UnrenderableViews(Tuple[Any, ...]):
    """An empty view sequence, used when `render` can only render the training loop's current view."""

    cause: str
    source_views: Sequence[Any]

    def __new__(cls, arguments: str, source_views: Any) -> UnrenderableViews:
        views = super().__new__(cls)
        views.source_views = _copy_views(source_views)
        views.cause = f"the trainer's render takes {arguments}, which its loop computes for the current view only"
        return views


def _copy_views(views: Any) -> Sequence[Any]:
    """Copy lists, because trainers pop views from them. Lazy datasets are not materialized."""
    views = views() if inspect.isroutine(views) else views
    if isinstance(views, Mapping):
        return list(views.values())
    return list(views) if isinstance(views, list) else () if views is None else views


def resize_image(image: Tensor, size: Sequence[int]) -> Tensor:
    return image if image.shape[1:] == tuple(size) else F.adaptive_avg_pool2d(image, (size[0], size[1]))


def resize_mask(mask: Optional[Tensor], size: Sequence[int]) -> Optional[Tensor]:
    return mask if mask is None or mask.shape == tuple(size) else resize_image((~mask)[None].float(), size)[0] == 0


def extract_rgb(image: Any) -> Tensor:
    """Return the RGB channels [3,H,W] of an image that may have extra channels or a batch dimension of 1."""
    is_image = isinstance(image, Tensor) and image.dim() >= 3 and image.shape[:-3].numel() == 1
    require(is_image and image.shape[-3] >= 3, "render= must return an image [3,H,W] or {'render': image}")
    return (image if image.shape[:-2] == (3,) else image.reshape(image.shape[-3:])[:3]).float()


def _sample_views(views: Sequence[Any]) -> Iterator[Any]:
    """Yield all of a list, or a bounded number of the views of a dataset that loads them on access."""
    stride = 1 if isinstance(views, (list, tuple)) else len(views) // _MAX_LOADED_VIEW_COUNT + 1
    return (views[index] for index in range(0, len(views), stride))


class Renderer:
    """Rendering leaves the trainer's gradients, densification statistics and RNG state unchanged."""

    def __init__(
        self,
        model: RenderableModel,
        render: Optional[Callable[[Any], Any]],
        views: Optional[Sequence[Any]],
        target: Optional[Callable[[Any], Tensor]],
        paint: Optional[Callable[[Any, Tensor], Any]] = None,
    ) -> None:
        require(render is None or callable(render), "render= must be a function from a view to its image")
        self._model, self._render, self._target = model, render, target
        self._paint = paint or model.painter(self.render)
        self.views, self._view_source = _copy_views(views), views
        self._black_background: Optional[bool] = None
        self._camera_centers: Optional[Tensor] = None
        self.current_frame: Any = None  # the trainer's view and render, while the model is unchanged
        self.reuses_passes = False  # set once a pass of gs_addons' rasterizer has matched `_render_colors`

    @property
    def device(self) -> torch.device:
        return self._model.device

    @property
    def can_render(self) -> bool:
        return self._render is not None

    @property
    def can_score(self) -> bool:
        return self.can_render and len(self.views) > 0

    @property
    def is_single_view(self) -> bool:
        return isinstance(self.views, UnrenderableViews)

    @property
    def source_views(self) -> Sequence[Any]:
        """The training views, even if only the current one can be rendered."""
        return self.views.source_views if isinstance(self.views, UnrenderableViews) else self.views

    def refresh_views(self, current: Any) -> None:
        """Reload the views if `current` is not among them. Coarse-to-fine trainers replace their views."""
        is_list = isinstance(self.views, list)
        if inspect.isroutine(self._view_source) and is_list and not any(view is current for view in self.views):
            self.views = _copy_views(self._view_source)

    def count_pixels(self) -> int:
        """The total pixel count of the training views, or 0 if unknown. A lazy dataset is sampled."""
        counts = []
        for view in _sample_views(self.source_views):
            count = getattr(view, "image_width", 0) * getattr(view, "image_height", 0)
            counts.append(count or (self.render(view)[0].numel() if self.can_score else 0))
        return len(self.source_views) * sum(counts) // max(1, len(counts))

    def get_camera_centers(self) -> Tensor:
        """Return the positions [V,3] of the views that have a `camera_center`. A lazy dataset is sampled, once."""
        if self._camera_centers is None:
            centers = [getattr(view, "camera_center", None) for view in _sample_views(self.source_views)]
            rows = [center.detach().to(self.device).reshape(1, 3) for center in centers if isinstance(center, Tensor)]
            self._camera_centers = torch.cat([torch.zeros(0, 3, device=self.device), *rows]).float()
        return self._camera_centers

    def disable_rendering(self) -> None:
        self._render = None

    @property
    def has_target_images(self) -> bool:
        return self.can_score and (
            self._target is not None or isinstance(getattr(self.views[0], "original_image", None), Tensor)
        )

    def require_paint(self) -> None:
        if self._paint is None:
            self._model.get_parameter("colors")

    def get_target_image(self, view: Any) -> Tensor:
        if self._target is not None:
            return self._target(view).to(self._model.device, torch.float32)
        require(hasattr(view, "original_image"), "views have no `original_image`; pass target=, from a view to [3,H,W]")
        return view.original_image[:3].to(self._model.device, torch.float32)

    def get_mask(self, view: Any) -> Optional[Tensor]:
        alpha = getattr(view, "alpha_mask", None)
        return None if alpha is None else alpha.to(self._model.device).reshape(alpha.shape[-2:]) > _MIN_MASK_ALPHA

    def render(self, view: Any) -> Tensor:
        """Return the RGB image [3,H,W] of `view`."""
        if self._render is None:
            raise AddonsError("a hook requires render=; pass it to attach or with_hooks")
        return self._call_renderer(self._render, view)

    def _call_renderer(self, render_function: Callable[..., Any], *arguments: Any) -> Tensor:
        with preserve_rng_state(self._model.device):
            result = render_function(*arguments)
        first = result[0] if isinstance(result, (tuple, list)) else result
        return extract_rgb(result.get("render") if isinstance(result, Mapping) else first)

    @contextlib.contextmanager
    def differentiate(self, view: Any, **values: Tensor) -> Iterator[Tuple[Tensor, Callable[[Tensor], List[Tensor]]]]:
        """Render `view` with `values` overriding fields of `Primitives`.

        Yields the image and a function that maps the image gradient to the gradients with respect to `values`.
        """
        with self._model.override_parameters(values) as parameters:
            with torch.enable_grad():
                image = self.render(view)
            compute_vjp = self._build_vjp(image, parameters)

            def compute_field_gradients(grad_output: Tensor) -> List[Tensor]:
                gradients = zip(values.items(), compute_vjp(grad_output))
                return [self._model.decode_gradient(field, g).view(value.shape) for (field, value), g in gradients]

            yield image.detach(), compute_field_gradients

    def _build_vjp(self, image: Tensor, inputs: List[Tensor]) -> Callable[[Tensor], List[Tensor]]:
        require(image.requires_grad, "render= must be differentiable: do not detach its output or disable autograd")

        def compute_vjp(grad_output: Tensor) -> List[Tensor]:
            grads = torch.autograd.grad(image, inputs, grad_output, allow_unused=True)
            gradients = (torch.zeros_like(t) if g is None else convert_to_dense(g) for g, t in zip(grads, inputs))
            return [self._model.ranks.reduce_mean(g.float().nan_to_num(0, 0, 0).contiguous()) for g in gradients]

        return compute_vjp

    @contextlib.contextmanager
    def paint(self, view: Any, values: Tensor) -> Iterator[Tuple[Tensor, Callable[[Tensor], Tensor]]]:
        """Alpha-blend `values` [N], each in (0, 1], with the render's blending weights over a zero background.

        Yields that map [H,W] and a function that accumulates any map onto the Gaussians with the same weights.
        Up to three channels share one pass: `values` [N,C] yield [C,H,W], and maps [C,H,W] accumulate to [N,C].
        """
        colors = F.pad(values, (0, 3 - values.shape[1])) if values.dim() == 2 else values[:, None].repeat(1, 3)
        raster_pass = self._find_pass(view)
        background = None if raster_pass else self._render_background(view)
        with self._blend_colors(view, colors, raster_pass) as (image, compute_color_gradient):

            def gather_pixels(pixels: Tensor) -> Tensor:
                grad_output = torch.zeros_like(image)
                channels = slice(len(pixels)) if pixels.dim() == 3 else 0
                grad_output[channels] = pixels
                return compute_color_gradient(grad_output)[:, channels]

            painted = slice(values.shape[1]) if values.dim() == 2 else 0
            maps = image[painted] if background is None else (image[painted] - background[painted]).clamp_(min=0)
            yield maps, gather_pixels

    def render_depth(self, view: Any) -> DepthMap:
        """Render the expected depth of `view`, which must have 3DGS's `full_proj_transform`."""
        require(hasattr(view, "full_proj_transform"), "render_depth needs views with 3DGS's `full_proj_transform`")
        world_to_clip = view.full_proj_transform.detach().to(self.device, torch.float32)
        means = self._model.get_parameter("means").detach().float()
        depths = (means @ world_to_clip[:3, 3] + world_to_clip[3, 3]).nan_to_num_(0, 0, 0).clamp_(min=0)
        max_depth = self._model.ranks.gather_shards(F.pad(depths, (0, 1), value=1e-12).amax(0, True)).amax()
        with self.paint(view, torch.stack([depths / max_depth, torch.ones_like(depths)], dim=1)) as (maps, _):
            depth, alpha = maps[0] / maps[1] * max_depth, maps[1]
        mask, is_valid = resize_mask(self.get_mask(view), alpha.shape), alpha > _MIN_DEPTH_ALPHA
        is_invalid = ~(is_valid if mask is None else is_valid & mask)
        return DepthMap(depth.masked_fill_(is_invalid, 0), alpha.masked_fill(is_invalid, 0), world_to_clip)

    def compute_error_sums(self, frame: Frame, dssim_weight: float = 0.0) -> Tensor:
        """For each Gaussian [N], sum the error of the unmasked pixels of `frame`, times its blending weight in each.

        A pixel's error is (1 − dssim_weight)·|image − target| + dssim_weight·(1 − SSIM), averaged over RGB.
        """
        # The sum does not depend on the colors or the background, so the background is not rendered.
        gray = torch.full((self._model.count, 3), 0.5, device=self.device)
        with self._blend_colors(frame.view, gray, self._find_pass(frame.view)) as (painted, compute_color_gradient):
            _, image, target, mask = frame.resize_images(painted.shape[1:])
            grad_output = torch.zeros_like(painted)
            if dssim_weight:
                grad_output[0] = photometric_error(image, target, mask, dssim_weight)
            else:  # `photometric_error` would still compute SSIM
                errors = (image - target).abs_().mean(0)
                grad_output[0] = errors if mask is None else errors.masked_fill_(~mask, 0)
            return compute_color_gradient(grad_output)[:, 0]

    def _find_pass(self, view: Any) -> Optional[RasterPass]:
        """Return the sorted splats of `view` if gs_addons' rasterizer renders it. The current view needs no render."""
        if not self.reuses_passes:
            return None
        if self.current_frame and view is self.current_frame[0]:
            return find_raster_pass(self.current_frame[1], self._model.count)
        with torch.enable_grad():
            return find_raster_pass(self.render(view), self._model.count)

    def _blend_colors(self, view: Any, colors: Tensor, raster_pass: Optional[RasterPass]) -> ContextManager[Any]:
        if raster_pass is None:
            return self._render_colors(view, colors)
        image = raster_pass.blend_values(colors.float())
        return contextlib.nullcontext((image, lambda maps: raster_pass.sum_pixels(maps).nan_to_num(0, 0, 0)))

    @contextlib.contextmanager
    def _render_colors(self, view: Any, colors: Tensor) -> Iterator[Tuple[Tensor, Callable[[Tensor], Tensor]]]:
        """Render with the RGB `colors` [N,3], which are modified in place."""
        if self._paint is None:
            with self._model.plain_colors(), self.differentiate(view, colors=colors.sub_(0.5).div_(SH_DC)) as result:
                yield result[0], lambda grad_output: result[1](grad_output)[0] / SH_DC
            return
        with torch.enable_grad():
            image = self._call_renderer(self._paint, view, colors.requires_grad_())
        compute_vjp = self._build_vjp(image, [colors])
        yield image.detach(), lambda grad_output: compute_vjp(grad_output)[0]

    def _render_background(self, view: Any) -> Optional[Tensor]:
        """Return the background's contribution [3,H,W] to `view`, or None if the background is black."""
        if self._black_background:
            return None
        black = torch.zeros(self._model.count, 3, device=self._model.device)
        # Zero the colors, not the opacities: a fully transparent view crashes the accelerated rasterizer.
        with self._render_colors(view, black) as (image, _):
            if self._black_background is None:
                self._black_background = self._model.ranks.is_true_on_all_ranks(not (image > _BLACK_THRESHOLD).any())
            return None if self._black_background else image
