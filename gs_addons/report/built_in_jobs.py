"""Plans the jobs of an experiment with the built-in trainer."""

import functools
from pathlib import Path
from typing import Optional

from ..datasets.loading import load_scene
from ..trainer.job import is_evaluated, read_metrics, train_scene
from ..trainer.rendering import choose_device
from ..trainer.settings import TrainerConfig
from .fingerprints import get_run_directory
from .scheduler import Job
from .variants import Variant

load_cached_scene = functools.lru_cache(maxsize=1)(load_scene)


def plan_built_in_job(
    scene_name: str, scene_directory: Optional[Path], variant: Variant, config: TrainerConfig, output_directory: Path
) -> Job:
    scene = load_cached_scene(scene_directory, config.max_side)
    directory = get_run_directory(output_directory, scene_name, variant, config.seed, (config, scene.digest))
    train = None if is_evaluated(read_metrics(directory)) else functools.partial(_train, scene_directory, config)
    return Job(scene_name, variant.name, config.seed, directory, train)


def _train(scene_directory: Optional[Path], config: TrainerConfig, directory: Path, device: str) -> None:
    train_scene(load_cached_scene(scene_directory, config.max_side), config, directory, choose_device(device))
