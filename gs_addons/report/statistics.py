"""Means over seeds and scenes, and paired significance tests against the baseline."""

import math
import statistics
from typing import Any, Dict, Iterable, List, Optional, Sequence

from scipy import stats

from .runs import METRIC_NAMES, FinishedRun

HIGHER_IS_BETTER = {"psnr": True, "ssim": True, "lpips": False}
_IDENTITY_METRICS = "psnr", "ssim", "gaussians"
_SIGNIFICANCE_LEVEL = 0.05


def group_runs(runs: Iterable[FinishedRun], field: str) -> Dict[Any, List[FinishedRun]]:
    groups: Dict[Any, List[FinishedRun]] = {}
    for run in runs:
        groups.setdefault(getattr(run, field), []).append(run)
    return groups


def summarize_runs(runs: Sequence[FinishedRun], names: Sequence[str], scenes: Sequence[str]) -> List[Dict[str, Any]]:
    """Return one entry for each of `names`, over `scenes`. Entries after the first are compared with it.

    Degraded runs are excluded. A metric is None if a scene has no run with it, so that all means cover the same scenes.
    """
    valid_runs = group_runs((run for run in runs if run.status == "finished" and run.scene in scenes), "name")
    samples = {name: _remove_repeats(valid_runs.get(name, [])) for name in names}
    entries: List[Dict[str, Any]] = []
    for name, name_runs in samples.items():
        by_scene = [[run for run in name_runs if run.scene == scene] for scene in scenes]
        entry: Dict[str, Any] = {"name": name, "seeds": min(map(len, by_scene))}
        for key in METRIC_NAMES:
            entry[key] = _compute_statistics([_get_values(scene_runs, key) for scene_runs in by_scene])
            if key in HIGHER_IS_BETTER and entries and entry[key] and entries[0][key]:
                entry[key]["difference"] = entry[key]["mean"] - entries[0][key]["mean"]
                entry[key].update(_test_pairs(name_runs, samples[names[0]], key, entry[key]["difference"]))
        entries.append(entry)
    return entries


def _remove_repeats(runs: Sequence[FinishedRun]) -> List[FinishedRun]:
    """Identical results, as from a trainer with a fixed seed, are one sample."""
    unique: Dict[Any, FinishedRun] = {}
    for run in runs:
        unique.setdefault((run.scene, *(run.metrics[key] for key in _IDENTITY_METRICS)), run)
    return list(unique.values())


def _get_values(runs: Sequence[FinishedRun], key: str) -> List[float]:
    return [run.metrics[key] for run in runs if run.metrics[key] is not None]


def _compute_statistics(values_by_scene: List[List[float]]) -> Optional[Dict[str, Any]]:
    """The deviation is that of the mean over scenes, for one seed of each."""
    if not all(values_by_scene):
        return None
    has_variance = min(map(len, values_by_scene)) > 1
    variance = sum(map(statistics.variance, values_by_scene)) if has_variance else None
    return {
        "mean": statistics.fmean(map(statistics.fmean, values_by_scene)),
        "deviation": None if variance is None else math.sqrt(variance) / len(values_by_scene),
        "minimum": min(map(min, values_by_scene)),
        "runs": sum(map(len, values_by_scene)),
    }


def _test_pairs(
    runs: Sequence[FinishedRun], baseline_runs: Sequence[FinishedRun], key: str, mean_difference: float
) -> Dict[str, Any]:
    """A two-sided paired t-test over the (scene, seed) pairs that both sides have."""
    baseline_values = {(run.scene, run.seed): run.metrics[key] for run in baseline_runs}
    pairs = {
        (run.metrics[key], baseline_values.get((run.scene, run.seed))) for run in runs
    }  # a set: repeats count once
    differences = [value - baseline for value, baseline in pairs if None not in (value, baseline)]
    if differences and not any(differences):
        return {"pairs": len(differences), "p_value": None, "verdict": "identical"}
    if len(set(differences)) < 2:
        return {"pairs": len(differences), "p_value": None, "verdict": "noise unknown"}
    statistic, p_value = stats.ttest_1samp(differences, 0)
    # With missing runs, the pairs and the means can disagree.
    is_significant = p_value < _SIGNIFICANCE_LEVEL and statistic * mean_difference > 0
    direction = "better" if (mean_difference > 0) == HIGHER_IS_BETTER[key] else "worse"
    verdict = direction if is_significant else "within the noise"
    return {"pairs": len(differences), "p_value": float(p_value), "verdict": verdict}
