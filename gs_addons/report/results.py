"""The results of an experiment, from which every file of the report is formatted."""

from pathlib import Path
from typing import Any, Dict, List, Mapping, NamedTuple, Optional, Sequence

import torch

from .runs import FinishedRun, read_run
from .scheduler import Job
from .statistics import summarize_runs

Summary = List[Dict[str, Any]]  # one entry per variant
MEAN_TITLE = "Mean"
_CAUSES = {"degraded": "see the events in its run record", "incomplete": "it crashed or is still running"}


class Results(NamedTuple):
    runs: List[FinishedRun]
    problems: List[Dict[str, Any]]  # the failed and the degraded runs
    scene_summaries: Dict[str, Summary]
    summary: Summary  # over all scenes
    group_summaries: Dict[str, Summary]

    @property
    def tables(self) -> List[Any]:
        """(title, summary) for each scene, for each group, and for the mean if there are several scenes."""
        means = [(f"{MEAN_TITLE}: {title}", summary) for title, summary in self.group_summaries.items()]
        return [*self.scene_summaries.items(), *means, *[(MEAN_TITLE, self.summary)] * (len(self.scene_summaries) > 1)]


def collect_results(
    jobs: Sequence[Job],
    errors: Mapping[Path, str],
    given_runs: Sequence[FinishedRun] = (),
    groups: Optional[Mapping[str, List[str]]] = None,
) -> Results:
    """The first variant is the baseline. `groups` has the scene names of each group."""
    runs = [*(read_run(job, torch.device("cpu")) for job in jobs if job.directory not in errors), *given_runs]
    problems = [_describe_problem(job, "failed", errors[job.directory]) for job in jobs if job.directory in errors]
    problems += [
        _describe_problem(run, run.status, _CAUSES.get(run.status, _CAUSES["incomplete"]))
        for run in runs
        if run.status != "finished"
    ]
    names, scenes = (
        list(dict.fromkeys(getattr(run, key) for run in (*jobs, *given_runs))) for key in ("name", "scene")
    )
    scene_summaries = {scene: summarize_runs(runs, names, [scene]) for scene in scenes}
    means = {
        title: summarize_runs(runs, names, members) for title, members in (groups or {}).items() if title and members
    }
    return Results(runs, problems, scene_summaries, summarize_runs(runs, names, scenes), means)


def _describe_problem(run: Any, status: str, cause: str) -> Dict[str, Any]:
    return {
        "scene": run.scene,
        "name": run.name,
        "seed": run.seed,
        "folder": str(run.directory),
        "status": status,
        "cause": cause,
    }
