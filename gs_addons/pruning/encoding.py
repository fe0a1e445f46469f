"""Converts between a model in the training frame and its file."""

from __future__ import annotations

import contextlib
import logging
import tempfile
from pathlib import Path
from typing import Iterator, NamedTuple

import torch

from ..common.log import logger
from ..model_io.formats import read_model, write_model
from ..model_io.stored_model import StoredModel
from ..trainer.model import Gaussians, create_trained_model
from .fine_tuning import ModelSubset
from .frames import SimilarityTransform


class ModelEncoder(NamedTuple):
    source: StoredModel
    rows: torch.Tensor  # the rows of `source` without NaN or infinite values; `ModelSubset.rows` indexes these
    transform: SimilarityTransform
    extension: str

    def write_file(self, path: Path, subset: ModelSubset) -> None:
        write_model(path, self.transform.map_to_file(subset.values), self.source, self.rows[subset.rows])

    def read_file(self, path: Path, device: torch.device) -> Gaussians:
        output = read_model(path)
        output.values["xyz"] += output.origin - self.source.origin
        return create_trained_model(self.transform.map_to_training(output.values), 1.0, device)

    @contextlib.contextmanager
    def write_temporary_file(self, subset: ModelSubset) -> Iterator[Path]:
        """The writer's messages are suppressed, because the final write repeats them."""

        def is_error(record: logging.LogRecord) -> bool:
            return record.levelno >= logging.ERROR

        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, f"model{self.extension}")
            logger.addFilter(is_error)
            try:
                self.write_file(path, subset)
            finally:
                logger.removeFilter(is_error)
            yield path

    def measure_size(self, subset: ModelSubset) -> int:
        with self.write_temporary_file(subset) as path:
            return path.stat().st_size
