"""The results of an experiment, from which every file of the report is formatted."""

from pathlib import Path
from typing import Any, Dict, List, Mapping, NamedTuple, Sequence

import torch

from ..common.log import logger
from ..evaluation.lpips import LPIPS_CONVENTION
from .runs import RESCALED_LPIPS, FinishedRun, read_run
from .scheduler import Job
from .statistics import summarize_runs

Summary = List[Dict[str, Any]]  # one entry per variant
MEAN_TITLE = "Mean"


class Results(NamedTuple):
    runs: List[FinishedRun]
    problems: List[Dict[str, Any]]  # the failed and the degraded runs
    scene_summaries: Dict[str, Summary]
    summary: Summary  # over all scenes
    lpips_convention: str

    @property
    def tables(self) -> List[Any]:
        """(title, summary) for each scene, and for the mean if there are several."""
        return [*self.scene_summaries.items(), *[(MEAN_TITLE, self.summary)] * (len(self.scene_summaries) > 1)]


def collect_results(jobs: Sequence[Job], errors: Mapping[Path, str], given_runs: Sequence[FinishedRun] = ()) -> Results:
    """The first variant is the baseline."""
    runs = [*(read_run(job, torch.device("cpu")) for job in jobs if job.directory not in errors), *given_runs]
    conventions = {run.lpips_convention for run in runs if run.metrics["lpips"] is not None}
    convention = RESCALED_LPIPS if conventions == {RESCALED_LPIPS} else LPIPS_CONVENTION
    for run in runs:
        if run.lpips_convention != convention and run.metrics["lpips"] is not None:
            message = (
                "omitting the LPIPS of %s, which is in the rescaled convention; repeat its gs-addons train command"
            )
            logger.warning(message, run.directory)
            run.metrics["lpips"] = None
    problems = [_describe_problem(job, "failed", errors[job.directory]) for job in jobs if job.directory in errors]
    cause = "see the events in its run record"
    problems += [_describe_problem(run, run.status, cause) for run in runs if run.status != "finished"]
    names, scenes = (
        list(dict.fromkeys(getattr(run, key) for run in (*jobs, *given_runs))) for key in ("name", "scene")
    )
    scene_summaries = {scene: summarize_runs(runs, names, [scene]) for scene in scenes}
    return Results(runs, problems, scene_summaries, summarize_runs(runs, names, scenes), convention)


def _describe_problem(run: Any, status: str, cause: str) -> Dict[str, Any]:
    return {
        "scene": run.scene,
        "name": run.name,
        "seed": run.seed,
        "folder": str(run.directory),
        "status": status,
        "cause": cause,
    }
