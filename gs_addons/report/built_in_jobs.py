"""Plans the jobs of an experiment with the built-in trainer."""

import functools
from pathlib import Path
from typing import Optional

from ..datasets.loading import load_scene
from ..hooks.presets import hash_user_hook_sources
from ..trainer.job import build_run_key, is_evaluated, read_metrics, train_scene
from ..trainer.rendering import choose_device
from ..trainer.session import require_same_run
from ..trainer.settings import TrainerConfig
from .scheduler import Job
from .variants import Variant

load_cached_scene = functools.lru_cache(maxsize=1)(load_scene)


def plan_built_in_job(
    scene_name: str,
    scene_directory: Optional[Path],
    variant: Variant,
    config: TrainerConfig,
    output_directory: Path,
    is_only_scene: bool,
) -> Job:
    """Changed hook code or scene data selects a new directory, which preserves the earlier runs."""
    scene = load_cached_scene(scene_directory, config.max_side)
    name = "-".join(filter(None, [variant.directory_name, hash_user_hook_sources(config.addons)]))
    expected, run_path = build_run_key(scene, config), Path(name, f"seed_{config.seed}")
    directory = output_directory / "scenes" / scene_name / run_path
    # The runs of a single scene are at the top level, and stay there when scenes are added.
    top_level_key = (read_metrics(output_directory / run_path) or {}).get("settings", {})
    has_same_name = top_level_key.get("scene", scene.name) == scene.name
    is_top_level = has_same_name and (is_only_scene or top_level_key.get("data") == scene.digest)
    if is_top_level and not directory.exists():
        directory = output_directory / run_path
    stored = (read_metrics(directory) or {}).get("settings", expected)
    settings = {key: value for key, value in expected.items() if key not in ("data", "views", "points")}
    require_same_run(directory, stored, settings)
    if stored.get("data") != scene.digest:
        directory = directory.with_name(f"{directory.name}-{scene.digest[:8]}")
    train = None if is_evaluated(read_metrics(directory)) else functools.partial(_train, scene_directory, config)
    return Job(scene_name, variant.name, config.seed, directory, train)


def _train(scene_directory: Optional[Path], config: TrainerConfig, directory: Path, device: str) -> None:
    train_scene(load_cached_scene(scene_directory, config.max_side), config, directory, choose_device(device))
