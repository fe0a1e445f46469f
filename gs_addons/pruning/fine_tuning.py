"""Staged pruning of a trained model with fine-tuning in between, using the final hooks of `compact`."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, Callable, Dict, Mapping, NamedTuple, Optional, Sequence

import torch
from torch import Tensor
from tqdm import trange

from ..core import Run
from ..core.count_policy import compute_staged_count
from ..core.renderer import Renderer
from ..core.schedule import Schedule
from ..core.scores import SCORE_FUNCTIONS
from ..core.training_state import TrainingState
from ..datasets.views import Scene, View
from ..engine.row_state import RowState
from ..engine.tensors import ModelTensors
from ..hooks import Annealer, StagedPruner
from ..trainer.loop import Trainer, assign_random_backgrounds
from ..trainer.model import Gaussians, create_trained_model
from ..trainer.rendering import render_model
from ..trainer.settings import TrainerConfig

_STAGES, _STAGE_SPAN = 4, 0.25  # more stages take time and do not improve the result
_MIN_ITERATIONS = 3  # one each to prune, to train the remaining Gaussians, and to finish
_COUNT_UPDATE_FRACTIONS = 0.55, 0.85  # of the iterations; fine-tuning changes the compressed size
_MAX_SCORING_FRACTION = 0.3  # scoring renders per training iteration; scenes with many views get fewer stages
_REFERENCE_FOCAL_LENGTH = 1000  # in pixels; assumed by 3DGS's position learning rate
_POSITION_PROGRESS = 0.4  # start the position learning rate at this fraction of its training schedule
_MAX_LR_RATIO = 10  # the learning rates rise with the ratio of the input count to the output count, up to this ratio


class ModelSubset(NamedTuple):
    values: Mapping[str, Tensor]  # on the CPU, in the training frame
    rows: Tensor  # each Gaussian's index in the input model

    @classmethod
    def from_model(cls, model: Gaussians) -> ModelSubset:
        return cls({name: tensor.detach().cpu() for name, tensor in model.parameters.items()}, model.source_rows.cpu())

    @property
    def sh_degree(self) -> int:
        return math.isqrt(self.values["f_rest"].shape[1] + 1) - 1

    def select_rows(self, selection: Tensor) -> ModelSubset:
        return ModelSubset({name: tensor[selection] for name, tensor in self.values.items()}, self.rows[selection])

    def reduce_sh_degree(self, degree: int) -> ModelSubset:
        return self._replace(values={**self.values, "f_rest": self.values["f_rest"][:, : (degree + 1) ** 2 - 1]})

    def create_model(self, extent: float, device: torch.device) -> Gaussians:
        model = create_trained_model(self.values, extent, device)
        model.source_rows = self.rows.to(device, copy=True)
        return model


class PruneInput(NamedTuple):
    subset: ModelSubset
    scene: Scene
    views: Sequence[View]  # with the fine-tuning targets
    device: torch.device


@dataclass(frozen=True)
class PruneConfig:
    count: int
    sh_degree: int
    iterations: int
    score: str
    seed: int
    is_transparent: bool

    @property
    def is_fine_tuned(self) -> bool:
        return self.iterations >= _MIN_ITERATIONS


@dataclass(frozen=True)
class EveryViewPruner(StagedPruner):
    kind: str = "detail"

    def compute_scores(self, run: Run) -> Tensor:
        return SCORE_FUNCTIONS[self.kind](run, run.renderer.views)


def _create_annealer(count_ratio: float) -> Annealer:
    """The distance between the remaining Gaussians grows with the square root of `count_ratio`."""
    spacing = math.sqrt(min(_MAX_LR_RATIO, count_ratio))
    names = "size", "rotation", "opacity", "color", "view_dependent_color"
    factors = {name: getattr(Annealer, name) * spacing ** (1 / 3) for name in names}
    return Annealer(position=Annealer.position * spacing, hold=0.5, end=0.04, **factors)


class _FineTuningConfig(TrainerConfig):
    @property
    def schedule(self) -> Schedule:
        return Schedule(self.iterations, 0, 0, 100)


class FineTuner(Trainer):
    def __init__(
        self,
        source: PruneInput,
        config: PruneConfig,
        checkpoint: Optional[Dict[str, Any]] = None,
        estimate_count: Optional[Callable[[ModelSubset], int]] = None,
    ) -> None:
        """`estimate_count` corrects `config.count` during the run, given the model at that time."""
        self._source, self._estimate_count = source, estimate_count
        self._start_run(config, checkpoint)

    def _start_run(self, config: PruneConfig, checkpoint: Optional[Dict[str, Any]]) -> None:
        source, self._config = self._source, config
        self._initial_subset = source.subset.reduce_sh_degree(config.sh_degree)
        if checkpoint:
            self._initial_subset = ModelSubset(checkpoint["parameters"], checkpoint["source_rows"])
        stages = max(1, min(_STAGES, int(_MAX_SCORING_FRACTION * config.iterations / len(source.views))))
        annealer = _create_annealer(len(source.subset.rows) / config.count)
        hooks = [EveryViewPruner(stages=stages, span=_STAGE_SPAN, kind=config.score), annealer]
        settings = _FineTuningConfig(iterations=config.iterations, seed=config.seed, final_gaussians=config.count)
        super().__init__(source.scene, settings, source.device, checkpoint, hooks)

    def step(self) -> Tensor:
        update_iterations = (int(fraction * self._config.iterations) for fraction in _COUNT_UPDATE_FRACTIONS)
        if self._estimate_count is not None and self.iteration in update_iterations:
            count = min(len(self._source.subset.rows), self._estimate_count(ModelSubset.from_model(self.model)))
            self._start_run(replace(self._config, count=count), self.build_checkpoint())
        return super().step()

    def _get_train_views(self, scene: Scene) -> Sequence[View]:
        return self._source.views

    def _should_randomize_background(self) -> bool:
        return self._config.is_transparent

    def _create_model(self, scene: Scene, device: torch.device, values: Optional[Mapping[str, Tensor]]) -> Gaussians:
        pixel_scale = max(1.0, _REFERENCE_FOCAL_LENGTH / float(scene.views[0].intrinsics[0, 0]))
        return self._initial_subset.create_model(scene.extent * pixel_scale, device)

    def _update_schedules(self) -> float:
        return self.model.update_learning_rate(_POSITION_PROGRESS + self.iteration / self.settings.iterations)

    def build_checkpoint(self) -> Dict[str, Any]:
        config = {"count": self._config.count, "sh_degree": self._config.sh_degree}
        return {**super().build_checkpoint(), "source_rows": self.model.source_rows, "config": config}


def prune_in_memory(source: PruneInput, config: PruneConfig) -> ModelSubset:
    """Prune without checkpoints. It uses stages, because occluded Gaussians become visible once others are removed."""
    if config.is_fine_tuned:
        fine_tuner = FineTuner(source, config)
        for _ in trange(config.iterations, desc="Trial", leave=False):
            fine_tuner.step()
        return ModelSubset.from_model(fine_tuner.model)
    subset, stages = source.subset.reduce_sh_degree(config.sh_degree), _STAGES
    for stage in range(1, stages + 1):
        count = round(compute_staged_count(len(source.subset.rows), config.count, stage / stages))
        if count < len(subset.rows):
            order = rank_rows(source._replace(subset=subset), replace(config, seed=config.seed + stage))
            subset = subset.select_rows(order[:count].sort().values)
    return subset


@torch.no_grad()
def rank_rows(source: PruneInput, config: PruneConfig) -> Tensor:
    """Return the indices into `source.subset` by descending score."""
    model = source.subset.create_model(source.scene.extent, source.device)
    views = assign_random_backgrounds(source.views) if config.is_transparent else source.views
    tensors, generator = ModelTensors(model.optimizer, model), torch.Generator().manual_seed(config.seed)
    state = TrainingState(Schedule.create_default(1), tensors.scene_extent(), generator)
    renderer = Renderer(tensors, lambda view: render_model(model, view).image, views, None)
    run = Run(state, tensors, renderer, RowState(len(model), source.device))
    return SCORE_FUNCTIONS[config.score](run, views).sort(descending=True, stable=True).indices.cpu()
