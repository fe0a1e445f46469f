"""Variants, statistics and tables."""

import json
from pathlib import Path

import pytest

pytest.importorskip("pycolmap")

from scipy import stats

from gs_addons import AddonsError
from gs_addons.report.results import collect_results
from gs_addons.report.runs import METRIC_NAMES, FinishedRun
from gs_addons.report.scheduler import Job, run_jobs
from gs_addons.report.statistics import summarize_runs
from gs_addons.report.tables import format_csv, format_latex
from gs_addons.report.variants import COUNT_NAMES, parse_variants


def create_runs(name, *values, scene="a"):
    return [
        FinishedRun(scene, name, seed, Path(), {**dict.fromkeys(METRIC_NAMES), "psnr": value, "lpips": value})
        for seed, value in enumerate(values)
    ]


def summarize(runs):
    names, scenes = (list(dict.fromkeys(getattr(run, field) for run in runs)) for field in ("name", "scene"))
    return summarize_runs(runs, names, scenes)


def write_job(directory, name, **metrics):
    directory.mkdir()
    (directory / "metrics.json").write_text(json.dumps({**dict.fromkeys(METRIC_NAMES, 1), "counts": [], **metrics}))
    return Job("[room_1]", name, 0, directory, None)


def test_sweep_expands_to_all_combinations_with_shared_settings():
    specs = [
        "None",
        "fast + sharp grid.recycle = 0, 0.1,schedule.hold=0.5 --max-gaussians=1k,2k",
        "none iterations=7,000",
    ]
    variants = parse_variants(specs, ["grid.steps=9"], {**dict.fromkeys(COUNT_NAMES), "max_gaussians": "5k"})
    assert [variant.counts["max_gaussians"] for variant in variants] == [5000, 1000, 2000, 1000, 2000, 5000]
    assert variants[3].name == "fast+sharp grid.recycle=0.1 schedule.hold=0.5 max_gaussians=1k"
    assert variants[3].addons_set == ("grid.steps=9", "grid.recycle=0.1", "schedule.hold=0.5")
    assert (variants[0].addons_set, variants[-1].counts["iterations"]) == ((), 7000)


@pytest.mark.parametrize("spec", ["grid.recycle=0", "fast recycle=0", "fast grid.steps=3 grid.steps=4"])
def test_malformed_variant_is_rejected(spec):
    with pytest.raises(AddonsError, match=f"variant '{spec}'"):
        parse_variants([spec], [], dict.fromkeys(COUNT_NAMES))


def test_paired_test_detects_gain_smaller_than_differences_between_scenes():
    baseline, variant = [20.0, 20.5, 30.0, 31.0], [20.1, 20.62, 30.09, 31.11]
    runs = create_runs("base", *baseline[:2]) + create_runs("base", *baseline[2:], scene="b")
    runs += create_runs("new", *variant[:2]) + create_runs("new", *variant[2:], scene="b")
    summary = summarize(runs)
    assert summary[0]["psnr"] == {"mean": 25.375, "deviation": pytest.approx(0.625**0.5 / 2), "minimum": 20, "runs": 4}
    assert summary[1]["psnr"]["p_value"] == pytest.approx(stats.ttest_rel(variant, baseline).pvalue)
    assert (summary[1]["psnr"]["verdict"], summary[1]["lpips"]["verdict"]) == ("better", "worse")
    assert summarize(runs[:-2])[1]["psnr"] is None  # a mean without scene b would not be comparable


@pytest.mark.parametrize(
    ("baseline", "variant", "verdict"),
    [
        ((20, 21, 22), (22, 20.5, 23), "within the noise"),
        ((20, 21, 22), (40,), "noise unknown"),
        ((20, 21, 22), (20, 21, 22), "identical"),
        ((25.04, 25.04), (25.26, 25.26, 25.26), "noise unknown"),
        ((20, 20, 20), (21, 21.01, 21.02), "noise unknown"),
    ],
)
def test_noise_and_repeats_give_no_significant_verdict(baseline, variant, verdict):
    assert summarize(create_runs("base", *baseline) + create_runs("new", *variant))[1]["psnr"]["verdict"] == verdict


def test_degraded_and_failed_runs_are_listed_and_excluded_from_means(tmp_path):
    def train(directory, device):
        raise RuntimeError("out of memory")

    jobs = [Job("[room_1]", "broken", 0, tmp_path / "a", train), write_job(tmp_path / "b", "off", status="degraded")]
    results = collect_results(jobs, run_jobs(jobs, ["cpu"]))
    assert [(problem["name"], problem["status"]) for problem in results.problems] == [
        ("broken", "failed"),
        ("off", "degraded"),
    ]
    assert results.problems[0]["cause"] == "RuntimeError: out of memory"
    assert [entry["psnr"] for entry in results.summary] == [None, None] and format_csv(results).count(b"\n") == 3


def test_rescaled_lpips_is_omitted(tmp_path):
    old, new = write_job(tmp_path / "a", "old"), write_job(tmp_path / "b", "new", lpips_convention="3dgs")
    assert [run.metrics["lpips"] for run in collect_results([old, new], {}).runs] == [None, 1]


def test_latex_table_escapes_names_and_marks_best_mean(tmp_path):
    jobs = [write_job(tmp_path / "a", "none", psnr=20), write_job(tmp_path / "b", r"50% & \input{x}~$--", psnr=21)]
    rows = format_latex(collect_results(jobs, {})).decode().splitlines()[-4:-2]
    assert rows[0].startswith(r"{[room\_1]} & {none} & 20.00 & ")
    assert rows[1].startswith(r"{} & {50\% \& \textbackslash{}input\{x\}\textasciitilde{}\$-{}-{}} & \textbf{21.00} & ")
