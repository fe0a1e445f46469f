"""Writes the files of the report."""

import json
from pathlib import Path
from typing import Sequence

import numpy as np

from ..common.errors import require
from ..common.files import write_bytes
from .page import render_page
from .results import Results
from .runs import FinishedRun
from .tables import LATEX_HEADER, format_csv, format_json, format_latex

PAGE_FILENAME = "report.html"
_RESULTS_FILENAME, _LATEX_FILENAME = "results.json", "results.tex"
_FORMATTERS = {
    _RESULTS_FILENAME: format_json,
    "results.csv": format_csv,
    _LATEX_FILENAME: format_latex,
    PAGE_FILENAME: render_page,
}
_MAX_GT_DIFFERENCE = 10  # mean absolute difference in 8-bit levels; tolerates different resampling filters


def validate_report_directory(output_directory: Path) -> None:
    """Refuse to overwrite files that `compare` did not write, such as a trainer's results.json."""
    try:
        is_report = {"runs", "summary"} <= set(json.loads((output_directory / _RESULTS_FILENAME).read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        is_report = False
    for path in filter(Path.exists, (output_directory / name for name in _FORMATTERS)):
        is_own = is_report and (path.name != _LATEX_FILENAME or path.read_bytes().startswith(LATEX_HEADER.encode()))
        require(is_own, f"{path} exists and was not written by gs-addons compare; choose another --output")


def require_same_ground_truth(runs: Sequence[FinishedRun]) -> None:
    gt_images = (np.asarray(run.load_images()["gt"], np.int16) for run in runs)
    baseline_image = next(gt_images)
    for run, gt_image in zip(runs[1:], gt_images):
        require(
            gt_image.shape == baseline_image.shape and np.abs(gt_image - baseline_image).mean() < _MAX_GT_DIFFERENCE,
            f"{run.directory} and {runs[0].directory} have different ground-truth images; use one scene and resolution",
        )


def write_report(results: Results, output_directory: Path) -> None:
    output_directory.mkdir(parents=True, exist_ok=True)
    for name, formatter in _FORMATTERS.items():
        write_bytes(output_directory / name, formatter(results))
