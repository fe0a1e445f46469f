"""Presents a sharded model to the hooks as one model, so that they decide as they would in a single process.

Every rank sees the same rows, makes the same decision and applies its own part. Rows are gathered lazily, so a hook
that reads nothing causes no communication.
"""

import contextlib
from typing import Any, Callable, Dict, Iterator, List, Optional, Sequence, Tuple, TypeVar

from torch import Tensor

from ..common.distributed import DistributedContext
from ..core import Candidates, Change, DepthMap, Edit, Frame, Primitives, Renderer, Run, Split
from ..core.model import Model, Moments
from ..core.rows import Rows
from ..core.training_state import TrainingState
from .editing import merge_prune_masks
from .tensors import ModelTensors

EditPart = TypeVar("EditPart", Change, Split)


class LocalModelView:
    """For a process that holds the whole model. `GatheredModelView` is the subclass for a sharded model."""

    def __init__(self, run: Run, ranks: DistributedContext) -> None:
        self.run, self._ranks = run, ranks

    def sync_candidates(self, candidates: Candidates) -> Candidates:
        """Make the candidates equal on all ranks. Replicas train on different views, so a majority vote selects."""
        ranks = self._ranks
        if not ranks.replicated:
            return candidates
        picked, priority, gradient = candidates
        gradient = None if gradient is None else ranks.reduce_mean(gradient)
        return Candidates(ranks.reduce_mean(picked.float()) >= 0.5, ranks.reduce_mean(priority), gradient)

    def get_local_shard(self, values: Tensor) -> Tensor:
        return values

    def get_local_edits(self, edits: Sequence[Edit]) -> List[Edit]:
        return list(edits)

    def commit_row_state(self) -> None:
        """Copy the hooks' writes to gathered row state back to this rank's shard."""


class GatheredModelView(LocalModelView, Model):
    """Valid for one decision only, because it caches the gathered tensors."""

    def __init__(self, state: TrainingState, shard: ModelTensors, run: Run) -> None:
        self._shard, self._shard_rows, self._rows = shard, run.rows, _GatheredRows(run.rows, self)
        self._row_counts: List[int] = []
        self._primitives: Optional[Primitives] = None
        super().__init__(Run(state, self, _GatheredRenderer(run.renderer, self), self._rows), shard.ranks)

    def _get_row_counts(self) -> List[int]:
        self._row_counts = self._row_counts or self._ranks.gather_values(self._shard.count)
        return self._row_counts

    def _get_local_slice(self) -> slice:
        start = sum(self._get_row_counts()[: self._ranks.rank])
        return slice(start, start + self._shard.count)

    def gather_tensor(self, values: Tensor) -> Tensor:
        return self._ranks.gather_rows(values, self._get_row_counts())

    def sync_candidates(self, candidates: Candidates) -> Candidates:
        picked, priority = map(self.gather_tensor, candidates[:2])
        gradient = candidates.gradient
        return Candidates(picked, priority, None if gradient is None else self.gather_tensor(gradient))

    def get_local_shard(self, values: Tensor) -> Tensor:
        return values[self._get_local_slice()]

    def get_local_edits(self, edits: Sequence[Edit]) -> List[Edit]:
        get_part, prune = self._get_local_part, merge_prune_masks(edits)
        local = [Edit(change and get_part(change), split and get_part(split)) for change, split, _ in edits]
        return local if prune is None else [*local, Edit(prune=self.get_local_shard(self._avoid_empty_shards(prune)))]

    def _get_local_part(self, part: EditPart) -> EditPart:
        local = self._get_local_slice()
        is_local = (part.rows >= local.start) & (part.rows < local.stop)
        values = ({field: tensor[is_local] for field, tensor in child.items()} for child in part[1:])
        return type(part)(part.rows[is_local] - local.start, *values)

    def _avoid_empty_shards(self, prune: Tensor) -> Tensor:
        """gsplat fails on a rank without rows. Such a rank keeps one row, and the largest shard prunes one more."""
        kept = ~prune
        shards = kept.split(self._get_row_counts())
        for shard in shards:
            if len(shard) and not shard.any():
                largest = max(shards, key=lambda other: int(other.sum()))
                largest[largest.nonzero()[1:][-1:]] = False
                shard[0] = True
        return ~kept

    def get_primitives(self) -> Primitives:
        self._primitives = self._primitives or Primitives(*map(self.gather_tensor, self._shard.get_primitives()))
        return self._primitives

    def _gather_optional_tensor(self, values: Optional[Tensor]) -> Optional[Tensor]:
        exists_on_all_ranks = self._ranks.is_true_on_all_ranks(values is not None)
        return self.gather_tensor(values) if exists_on_all_ranks and values is not None else None

    def get_gradient(self, field: str) -> Optional[Tensor]:
        return self._gather_optional_tensor(self._shard.get_gradient(field))

    def get_moments(self, field: str) -> Moments:
        local = self._shard.get_moments(field)
        momentum, variance = map(self._gather_optional_tensor, local[:2])
        return local._replace(momentum=momentum, variance=variance)

    def commit_row_state(self) -> None:
        for name, tensor in self._rows.cache.items():
            self._shard_rows[name].copy_(self.get_local_shard(tensor))


class _GatheredRows(Rows):
    def __init__(self, shard: Rows, model_view: GatheredModelView) -> None:
        vars(self).update(vars(shard))
        self._model_view = model_view
        self.cache: Dict[str, Tensor] = {}

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.cache:
            self.cache[name] = self._model_view.gather_tensor(super().__getitem__(name))
        return self.cache[name]


class _GatheredRenderer(Renderer):
    def __init__(self, shard: Renderer, model_view: GatheredModelView) -> None:
        vars(self).update(vars(shard))
        self._shard, self._model_view = shard, model_view

    @contextlib.contextmanager
    def differentiate(self, view: Any, **values: Tensor) -> Iterator[Tuple[Tensor, Callable[[Tensor], List[Tensor]]]]:
        local_values = {field: self._model_view.get_local_shard(tensor) for field, tensor in values.items()}
        with self._shard.differentiate(view, **local_values) as (image, compute_vjp):
            yield image, lambda grad_output: list(map(self._model_view.gather_tensor, compute_vjp(grad_output)))

    @contextlib.contextmanager
    def paint(self, view: Any, values: Tensor) -> Iterator[Tuple[Tensor, Callable[[Tensor], Tensor]]]:
        with self._shard.paint(view, self._model_view.get_local_shard(values)) as (image, backproject):
            yield image, lambda pixels: self._model_view.gather_tensor(backproject(pixels))

    def render_depth(self, view: Any) -> DepthMap:
        return self._shard.render_depth(view)

    def compute_error_sums(self, frame: Frame, dssim_weight: float = 0.0) -> Tensor:
        return self._model_view.gather_tensor(self._shard.compute_error_sums(frame, dssim_weight))
