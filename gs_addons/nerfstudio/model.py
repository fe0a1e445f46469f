"""Splatfacto with hooks. The class names and config fields in this module are stored in users' config.yml."""

from __future__ import annotations

import inspect
import re
import sys
from dataclasses import dataclass, field
from typing import Any, Dict, List, NamedTuple, Optional, Tuple, Type, Union

import gsplat
import torch
from nerfstudio.data.utils import dataloaders
from nerfstudio.engine.callbacks import TrainingCallback, TrainingCallbackLocation
from nerfstudio.engine.trainer import Trainer
from nerfstudio.models.splatfacto import SplatfactoModel, SplatfactoModelConfig, get_viewmat
from torch import Tensor

from ..core.count_policy import validate_count_limits
from ..core.planning import get_step_count
from ..core.schedule import DEFAULT_ITERATION_COUNT
from ..engine.checkpoint import register_numpy_safe_globals
from ..gsplat import attach
from ..gsplat.example import limit_sh_interval
from ..hooks.presets import preset
from ..hosts.lazy_views import LazyViews
from ..hosts.loop_shortening import ShortenedLoop
from ..hosts.wrapping import override_attributes
from ..ops.geometry import compute_world_to_clip


@dataclass
class AddonsModelConfig(SplatfactoModelConfig):
    _target: Type = field(default_factory=lambda: AddonsModel)
    addons: str = "sharp"
    """a preset such as none, sharp, compact or fast, or a custom hook as module:Class, joined with +"""
    addons_set: Tuple[str, ...] = ()
    """settings of the hooks, such as blur.threshold=1.5"""
    max_gaussians: Union[int, str, None] = None
    """a hard limit on the number of Gaussians"""
    final_gaussians: Union[int, str, None] = None
    """the exact final number of Gaussians"""

    def __post_init__(self) -> None:
        # Validate before the scene loads.
        preset(self.addons, self.addons_set)
        self.max_gaussians, self.final_gaussians = validate_count_limits(self.max_gaussians, self.final_gaussians)


class _View(NamedTuple):
    camera_index: int
    world_to_camera: Tensor  # [1,4,4]
    intrinsics: Tensor  # [1,3,3]
    original_image: Tensor
    alpha_mask: Optional[Tensor]

    @property
    def camera_center(self) -> Tensor:
        return -self.world_to_camera[0, :3, 3] @ self.world_to_camera[0, :3, :3]

    @property
    def full_proj_transform(self) -> Tensor:
        return compute_world_to_clip(self.world_to_camera[0], self.intrinsics[0], self.original_image)


def _get_step_offset(trainer: Any) -> int:
    """The step from which `max_num_iterations` counts: the resumed step in 1.1.5, and 0 on the later main branch."""
    # Both report the version 1.1.5.
    counts_from_zero = "max_num_iterations - self._start_step" in inspect.getsource(Trainer.train)
    return 0 if counts_from_zero else trainer._start_step


def _load_sample(datamanager: Any, index: int) -> Tuple[Any, Dict[str, Tensor]]:
    """Return the undistorted camera and image batch of a training view."""
    if datamanager.config.cache_images == "disk":
        sample = dataloaders.undistort_view(index, datamanager.train_dataset, datamanager.config.cache_images_type)
        return datamanager.custom_image_processor(*sample)
    batch = datamanager.cached_train[index]  # must come first: undistorting the images changes the cameras
    return datamanager.train_cameras[index : index + 1], batch


class AddonsModel(SplatfactoModel):
    config: AddonsModelConfig
    strategy: Any

    def populate_modules(self) -> None:
        super().populate_modules()
        register_numpy_safe_globals()

    def get_training_callbacks(self, training_callback_attributes: Any) -> List[Any]:
        datamanager, trainer = training_callback_attributes.pipeline.datamanager, training_callback_attributes.trainer
        hooks = preset(self.config.addons, self.config.addons_set)
        is_explicit = any(re.match("--max.num.iterations", argument) for argument in sys.argv)
        is_default = trainer.config.max_num_iterations == DEFAULT_ITERATION_COUNT and not is_explicit
        is_shortened, offset = is_default and get_step_count(hooks) < DEFAULT_ITERATION_COUNT, _get_step_offset(trainer)
        if is_shortened:
            trainer.config.max_num_iterations = max(DEFAULT_ITERATION_COUNT, trainer._start_step + 1) - offset
        iteration_count = offset + trainer.config.max_num_iterations
        limit_sh_interval(hooks, self.config, iteration_count)
        scheduler_config = trainer.config.optimizers["means"].get("scheduler")
        self.strategy = attach(
            self.strategy,
            hooks,
            self.gauss_params,
            training_callback_attributes.optimizers.optimizers,
            iterations=iteration_count,
            opt={"position_lr_max_steps": getattr(scheduler_config, "max_steps", None)},
            views=LazyViews(self.num_train_data, lambda index: self._load_view(datamanager, index)),
            render=self._render_view,
            paint=self._rasterize_view,
            max_gaussians=self.config.max_gaussians,
            final_gaussians=self.config.final_gaussians,
            scene_scale=self.strategy_state.get("scene_scale", 1.0),  # the MCMC state omits splatfacto's 1.0
            output_directory=trainer.base_dir,
            distributed="replicated",
        )
        callbacks = super().get_training_callbacks(training_callback_attributes)
        if not is_shortened:
            return callbacks
        ShortenedLoop(self.strategy.addons, vars(sys.modules[Trainer.__module__]))

        def advance_schedulers(step: int) -> None:
            for scheduler in training_callback_attributes.optimizers.schedulers.values():
                scheduler.last_epoch = int(step)

        return [*callbacks, TrainingCallback([TrainingCallbackLocation.BEFORE_TRAIN_ITERATION], advance_schedulers)]

    def load_state_dict(self, state: Dict[str, Tensor], **options: Any) -> None:
        """Keep the parameter objects that the optimizers reference. Splatfacto replaces them when it loads."""
        original_parameters = dict(self.gauss_params)
        super().load_state_dict(state, **options)
        with torch.no_grad():
            for name, parameter in original_parameters.items():
                self.gauss_params[name] = parameter.set_(self.gauss_params[name].detach())

    def _load_view(self, datamanager: Any, index: int) -> _View:
        """Uses the resolution at the start of the densification interval, so that blur values share one unit."""
        camera, batch = _load_sample(datamanager, index)
        camera = camera.to(self.device)
        camera.metadata = {**(camera.metadata or {}), "cam_idx": index}
        interval_start = max(0, self.step - 1) // self.config.refine_every * self.config.refine_every
        with override_attributes(self, step=interval_start, training=True):
            gt_image = self.composite_with_background(self.get_gt_img(batch["image"]), self._get_view_background())
            mask = self._downscale_if_required(batch["mask"].to(self.device)).float() if "mask" in batch else None
            intrinsics = camera.get_intrinsics_matrices().to(self.device)
            intrinsics[:, :2] /= self._get_downscale_factor()
        pose = get_viewmat(self.camera_optimizer.apply_to_camera(camera)).detach()
        return _View(index, pose, intrinsics, gt_image.permute(2, 0, 1), None if mask is None else mask[..., 0])

    def _get_view_background(self) -> Tensor:
        return self.background_color.to(self.device)

    def _rasterize_view(self, view: _View, colors: Tensor, **options: Any) -> Tensor:
        height, width = view.original_image.shape[1:]
        images = gsplat.rasterization(
            self.means, self.quats, self.scales.exp(), self.opacities.sigmoid()[:, 0], colors, view.world_to_camera,
            view.intrinsics, width, height, packed=False, rasterize_mode=self.config.rasterize_mode, **options,
        )[0]  # fmt: skip
        return images[0].permute(2, 0, 1)

    def _render_view(self, view: _View) -> Tensor:
        degree = self.config.sh_degree or None
        colors = torch.cat([self.features_dc[:, None], self.features_rest], dim=1) if degree else self.colors
        background = self._get_view_background()[None]
        image = self._rasterize_view(view, colors, sh_degree=degree, backgrounds=background).clamp(0, 1)
        if not self.config.use_bilateral_grid:
            return image
        corrected = self._apply_bilateral_grid(image.permute(1, 2, 0)[None], view.camera_index, *image.shape[1:])
        return corrected[0].permute(2, 0, 1)
