"""Adapts the `Runner` of gsplat's examples/simple_trainer.py: its views, rendering and settings."""

import re
from argparse import ArgumentParser
from pathlib import Path
from typing import Any, Dict, List, NamedTuple, Optional, Sequence

import torch
from torch import Tensor

from ..common.log import logger
from ..core.hook import Hook
from ..core.planning import get_sh_interval, get_step_count
from ..core.schedule import DEFAULT_ITERATION_COUNT
from ..hosts.lazy_views import LazyViews
from ..hosts.wrapping import override_attributes
from ..ops.geometry import compute_world_to_clip
from .strategy import attach

_IMAGE_LISTS = "images.bin", "images.txt"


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
    """The trainer's schedulers count steps, so a shortened run uses its own scaling instead of skipping iterations."""
    parser = ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--data-dir", "--data_dir", nargs="?", type=Path, default=Path())
    step_count = get_step_count(hooks, view_count=_count_views(parser.parse_known_args(arguments)[0].data_dir))
    if step_count == DEFAULT_ITERATION_COUNT or any(re.match("--(max.steps|steps.scaler)", text) for text in arguments):
        return []
    logger.info("training for %s steps, with the trainer's --steps-scaler", f"{step_count:,}")
    return ["--steps-scaler", str((step_count + 0.01) / DEFAULT_ITERATION_COUNT)]  # the trainer rounds down


def _count_views(scene_directory: Path) -> Optional[int]:
    """The number of images that COLMAP has registered."""
    for path in (scene_directory / model / name for model in ("sparse/0", "sparse") for name in _IMAGE_LISTS):
        if path.is_file():
            with open(path, "rb") as file:
                if path.suffix == ".bin":
                    return int.from_bytes(file.read(8), "little")
                return (sum(not line.startswith(b"#") for line in file) + 1) // 2
    return None


def limit_sh_interval(hooks: Sequence[Hook], config: Any, iteration_count: int) -> None:
    """gsplat's example and nerfstudio compute the SH degree from a setting, and store it nowhere."""
    if hasattr(config, "sh_degree_interval"):
        config.sh_degree_interval = min(config.sh_degree_interval, get_sh_interval(hooks, iteration_count) or 1 << 30)


def build_strategy(
    trainer: Any, hooks: Sequence[Hook], budget: Optional[int], final_count: Optional[int] = None
) -> Any:
    example, config = _ExampleAdapter(trainer), trainer.cfg
    limit_sh_interval(hooks, config, config.max_steps)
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
