"""Formats results as JSON, CSV and LaTeX."""

import csv
import io
import json
from typing import Any, Dict, List, Optional

from ..evaluation.lpips import LPIPS_CONVENTION
from .results import Results
from .runs import METRIC_NAMES
from .statistics import HIGHER_IS_BETTER

LATEX_HEADER = "% Written by gs-addons compare."
_FORMULA_PREFIXES = "=", "+", "-", "@", "\t", "\r"
_RUN_FIELDS = "seed", "status", "lpips_convention"
_LATEX_COLUMNS = {
    "psnr": (r"PSNR $\uparrow$", ".2f"),
    "worst_psnr": (r"Worst view $\uparrow$", ".2f"),
    "ssim": (r"SSIM $\uparrow$", ".3f"),
    "lpips": (r"LPIPS $\downarrow$", ".3f"),
    "gaussians": ("Gaussians", ",.0f"),
    "peak_gaussians": ("Peak", ",.0f"),
    "seconds": ("Time (s)", ",.0f"),
    "model_bytes": ("Size (MB)", ",.1f"),
    "peak_memory_bytes": ("Memory (MB)", ",.0f"),
    "fps": ("FPS", ",.0f"),
}
_LATEX_COMMANDS = {"\\": "backslash", "~": "asciitilde", "^": "asciicircum", "<": "less", ">": "greater", "|": "bar"}
_LATEX_ESCAPES = str.maketrans({
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"\\text{name}{{}}" for character, name in _LATEX_COMMANDS.items()},
    **{"-": "-{}", "\n": " ", "\r": " "},  # "--" would become a dash
})  # fmt: skip


def _build_rows(results: Results) -> List[Dict[str, Any]]:
    return [
        {"scene": run.scene, "name": run.name, "folder": str(run.directory), **run.metrics}
        | dict(zip(_RUN_FIELDS, (run.seed, run.status, LPIPS_CONVENTION)))
        for run in results.runs
    ]


def format_json(results: Results) -> bytes:
    contents = {
        "summary": results.summary,
        "scenes": results.scene_summaries,
        "groups": results.group_summaries,
        "runs": _build_rows(results),
    }
    return json.dumps(
        {**contents, "problems": results.problems, "lpips_convention": LPIPS_CONVENTION}, indent=1
    ).encode()


def format_csv(results: Results) -> bytes:
    """Write one row per run. For spreadsheets, a leading quote escapes formulas and the BOM declares UTF-8."""
    text = io.StringIO()
    columns = ["scene", "name", "folder", *METRIC_NAMES[:6], *_RUN_FIELDS, *METRIC_NAMES[6:]]  # new columns go last
    writer = csv.DictWriter(text, columns, extrasaction="ignore")
    writer.writeheader()
    for row in [*_build_rows(results), *(problem for problem in results.problems if problem["status"] == "failed")]:
        formulas = {k: v for k, v in row.items() if isinstance(v, str) and v.startswith(_FORMULA_PREFIXES)}
        writer.writerow({**row, **{key: f"'{value}" for key, value in formulas.items()}})
    return text.getvalue().encode("utf-8-sig")


def format_latex(results: Results) -> bytes:
    headings = [heading for heading, _ in _LATEX_COLUMNS.values()]
    lines = [
        rf"{LATEX_HEADER} Needs \usepackage{{booktabs}}.",
        "% Bold: the best mean. Asterisk: differs from the first row at p < 0.05 in a paired t-test.",
        rf"\begin{{tabular}}{{ll{'r' * len(headings)}}}",
        r"\toprule",
        " & ".join(["Scene", "Method", *headings]) + r" \\",
    ]
    for title, summary in results.tables:
        lines.append(r"\midrule")
        for index, entry in enumerate(summary):
            # The braces keep a leading [ or * from becoming an argument of the previous command.
            names = (f"{{{text.translate(_LATEX_ESCAPES)}}}" for text in ("" if index else title, entry["name"]))
            cells = (_format_latex_cell(key, entry[key], [other[key] for other in summary]) for key in _LATEX_COLUMNS)
            lines.append(" & ".join([*names, *cells]) + r" \\")
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""]).encode()


def _format_latex_cell(key: str, metric: Optional[Dict[str, Any]], column: List[Optional[Dict[str, Any]]]) -> str:
    if metric is None:
        return "--"
    number_format, select_best = _LATEX_COLUMNS[key][1], max if HIGHER_IS_BETTER.get(key) else min
    text = format(
        metric["minimum" if key == "worst_psnr" else "mean"] / (1e6 if key.endswith("bytes") else 1), number_format
    )
    is_best = key in HIGHER_IS_BETTER and text == format(select_best(m["mean"] for m in column if m), number_format)
    return (rf"\textbf{{{text}}}" if is_best else text) + r"\rlap{$^*$}" * (
        metric.get("verdict") in ("better", "worse")
    )
