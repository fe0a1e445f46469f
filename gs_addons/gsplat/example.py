"""Adapts the `Runner` of gsplat's examples/simple_trainer.py: its views, rendering and settings."""

import dataclasses
import re
from argparse import ArgumentParser
from typing import Any, Dict, List, NamedTuple, Optional, Sequence

import torch
from torch import Tensor

from ..common.files import count_images
from ..core.hook import Hook
from ..hooks.length import DEFAULT_ITERATION_COUNT, get_iteration_count, plan_settings, shortens_run
from ..hosts.lazy_views import LazyViews
from ..hosts.wrapping import override_attributes
from ..ops.geometry import compute_world_to_clip
from .strategy import attach


class _View(NamedTuple):
    camera_to_world: Tensor  # [1,4,4]
    intrinsics: Tensor  # [1,3,3]
    image_ids: Tensor  # [1]
    original_image: Tensor
    alpha_mask: Optional[Tensor]

    @property
    def camera_center(self) -> Tensor:
        return self.camera_to_world[0, :3, 3]

    @property
    def full_proj_transform(self) -> Tensor:
        return compute_world_to_clip(self.camera_to_world[0].inverse(), self.intrinsics[0], self.original_image)


class _ExampleAdapter:
    def __init__(self, trainer: Any) -> None:
        self._trainer, self._config = trainer, trainer.cfg

    def load_view(self, index: int) -> _View:
        item: Dict[str, Any] = self._trainer.trainset[index]
        device = self._trainer.device
        pose, ids = item["camtoworld"][None].to(device), torch.tensor([item["image_id"]], device=device)
        for name in ("pose_perturb", "pose_adjust"):
            if hasattr(self._trainer, name):
                pose = _unwrap_ddp(getattr(self._trainer, name))(pose, ids).detach()
        gt_image = item["image"].to(device).permute(2, 0, 1) / 255
        return _View(pose, item["K"][None].to(device), ids, gt_image, item.get("mask"))

    def render_view(self, view: _View) -> Tensor:
        config = self._config
        appearance = {"app_module": _unwrap_ddp(self._trainer.app_module)} if config.app_opt else {}
        height, width = view.original_image.shape[1:]
        # In packed mode gsplat fails on a rank with no visible Gaussians, which is likelier when all render one view.
        unpacked = {"packed": False, "sparse_grad": False} if self._trainer.world_size > 1 else {}
        options = {**unpacked, "sh_fp16": False}  # painted values, such as depths, need float32
        with override_attributes(self._trainer, **appearance), override_attributes(config, **options):
            images = self._trainer.rasterize_splats(
                view.camera_to_world, view.intrinsics, width, height, image_ids=view.image_ids,
                sh_degree=config.sh_degree, near_plane=config.near_plane, far_plane=config.far_plane,
            )[0]  # fmt: skip
        return images[0].permute(2, 0, 1)

    def render_colors(self, view: _View, colors: Tensor) -> Tensor:
        """With appearance embeddings, color = sigmoid(app_module(...) + splats["colors"]), so override both terms."""
        # Subtracting the parameter would fail: it is infinite for a point initialized to pure black or white.
        splats = {**dict(self._trainer.splats.items()), "colors": colors.logit(eps=1e-7)}
        with override_attributes(self._trainer, splats=splats, app_module=lambda **_: colors.new_zeros(1, 1, 3)):
            return self.render_view(view)


def _unwrap_ddp(module: Any) -> Any:
    """DistributedDataParallel expects one backward pass for each forward pass."""
    return getattr(module, "module", module)


def build_step_arguments(hooks: Sequence[Hook], arguments: Sequence[str]) -> List[str]:
    """Returns --max-steps for a shortened run. The trainer builds its loop and schedulers before the hooks attach."""
    has_step_count = any(re.match("--(max.steps|steps.scaler)", argument) for argument in arguments)
    if has_step_count or not shortens_run(hooks):
        return []
    parser = ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--data-dir", "--data_dir", nargs="?")
    image_count = count_images(parser.parse_known_args(arguments)[0].data_dir)
    return ["--max-steps", str(get_iteration_count(hooks, image_count=image_count))]


def apply_planned_settings(hooks: Sequence[Hook], settings: Any, iteration_count: int) -> None:
    """Apply the hooks' planned values to the fields of the dataclass `settings` that are still at their defaults."""
    fields = dataclasses.fields(settings) if dataclasses.is_dataclass(settings) else ()
    defaults = {f.name: f.default_factory() if callable(f.default_factory) else f.default for f in fields}
    unchanged_defaults = {name: value for name, value in defaults.items() if getattr(settings, name) == value}
    vars(settings).update(plan_settings(hooks, unchanged_defaults, DEFAULT_ITERATION_COUNT, iteration_count))


def build_strategy(
    trainer: Any, hooks: Sequence[Hook], budget: Optional[int], final_count: Optional[int] = None
) -> Any:
    example, config = _ExampleAdapter(trainer), trainer.cfg
    apply_planned_settings(hooks, config, config.max_steps)
    apply_planned_settings(hooks, config.strategy, config.max_steps)
    return attach(
        config.strategy,
        list(hooks),
        trainer.splats,
        trainer.optimizers,
        iterations=config.max_steps,
        views=LazyViews(len(trainer.trainset), example.load_view),
        render=example.render_view,
        paint=example.render_colors if config.app_opt else None,
        max_gaussians=budget,
        final_gaussians=final_count,
        scene_scale=trainer.scene_scale,
        distributed="sharded",
        output_directory=getattr(config, "result_dir", None),
        writer=trainer.writer if trainer.world_rank == 0 else None,
    )
