"""Renders the self-contained HTML report."""

import base64
import io
import itertools
import pkgutil
from typing import Any, Dict, List, Sequence, Tuple

import jinja2
import numpy as np
from matplotlib import colormaps, colors
from matplotlib.figure import Figure
from matplotlib.ticker import StrMethodFormatter
from PIL import Image

from ..evaluation.image_grid import BLUR_RANGE
from .results import Results
from .runs import FinishedRun
from .statistics import group_runs

_CROP_COUNT = 3  # in total, but at least one per scene
_CROP_FORMATS = {"render": "png", "blur": "jpeg"}
_CROP_DIVISOR = 4  # crop side = shorter image side / this
_AXIS_LABELS = {
    "psnr": "PSNR, dB (higher is better)",
    "lpips": "LPIPS (lower is better)",
    "ssim": "SSIM (higher is better)",
    "gaussians": "Gaussian count",
    "seconds": "training time, s",
}
_MARKERS = "os^Dv"  # distinguish the variants that share a color
Palette = Dict[str, Tuple[str, str]]  # marker and color, by variant


def render_page(results: Results) -> bytes:
    styles = itertools.cycle(itertools.product(_MARKERS, map(colors.to_hex, colormaps["tab10"](range(10)))))
    palette = dict(zip((entry["name"] for entry in results.summary), styles))
    runs_by_scene = group_runs((run for run in results.runs if run.status == "finished"), "scene")
    names = "psnr", "lpips" if all(run.metrics["lpips"] is not None for run in results.runs) else "ssim"
    charts = {
        f"{name.upper()} vs. {title}": _plot_quality(results, palette, cost, name)
        for cost, title in (("gaussians", "Gaussian count"), ("seconds", "time"))
        for name in names
        if any(entry[cost] for entry in results.summary)
    }
    crops: List[Dict[str, Any]] = []
    for scene, runs in runs_by_scene.items():
        charts[f"Gaussian count vs. iteration: {scene}"] = _plot_counts(runs, palette)
        images = {name: name_runs[0].load_images() for name, name_runs in group_runs(runs, "name").items()}
        gt_image = images[runs[0].name]["gt"]
        for box in _select_crop_boxes(gt_image, max(1, _CROP_COUNT // len(runs_by_scene))):
            urls = {
                name: {key: _encode_image(grid[key].crop(box), kind) for key, kind in _CROP_FORMATS.items()}
                for name, grid in images.items()
            }
            gt_url = _encode_image(gt_image.crop(box), "png")
            crops.append({"scene": scene, "gt": gt_url, "images": [urls.get(name, {}) for name in palette]})
    template = (pkgutil.get_data(__package__, "page.html") or b"").decode()
    page = jinja2.Template(template, autoescape=True, undefined=jinja2.StrictUndefined).render(
        title=", ".join(results.scene_summaries),
        results=results,
        palette=palette,
        charts=charts,
        crops=crops,
        blur_range=f"{BLUR_RANGE:g}",
    )
    return page.encode()


def _encode_data_url(image_type: str, contents: io.BytesIO) -> str:
    return f"data:image/{image_type};base64,{base64.b64encode(contents.getvalue()).decode()}"


def _create_chart(x_label: str, y_label: str) -> Figure:
    figure = Figure(figsize=(4.2, 3), layout="constrained")
    axes = figure.add_subplot(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.locator_params("x", nbins=4)
    return figure


def _encode_svg(figure: Figure) -> str:
    file = io.BytesIO()
    figure.savefig(file, format="svg")
    return _encode_data_url("svg+xml", file)


def _plot_quality(results: Results, palette: Palette, cost: str, name: str) -> str:
    """Plot each variant's mean, and for a single scene also its runs."""
    figure = _create_chart(_AXIS_LABELS[cost], _AXIS_LABELS[name])
    runs = group_runs(results.runs if len(results.scene_summaries) == 1 else (), "name")
    for entry in (entry for entry in results.summary if entry[cost] and entry[name]):
        marker, color = palette[entry["name"]]
        points = [
            (run.metrics[cost], run.metrics[name]) for run in runs.get(entry["name"], ()) if run.status == "finished"
        ]
        figure.axes[0].plot(*zip(*points), marker=marker, color=color, alpha=0.4, markersize=3, linestyle="")
        figure.axes[0].plot(entry[cost]["mean"], entry[name]["mean"], marker=marker, color=color, markersize=7)
    figure.axes[0].set_xlim(0, 1.1 * figure.axes[0].get_xlim()[1])
    return _encode_svg(figure)


def _plot_counts(runs: Sequence[FinishedRun], palette: Palette) -> str:
    figure = _create_chart("iteration", "Gaussians")
    for run in runs:
        marker, color = palette[run.name]
        marker *= len(run.count_history) < 10
        figure.axes[0].plot(*zip(*run.count_history), color=color, alpha=0.6, marker=marker, drawstyle="steps-post")
    figure.axes[0].set_ylim(bottom=0)
    figure.axes[0].yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    return _encode_svg(figure)


def _encode_image(image: Image.Image, image_type: str) -> str:
    file = io.BytesIO()
    image.save(file, image_type, compress_level=1)
    return _encode_data_url(image_type, file)


def _select_crop_boxes(gt_image: Image.Image, box_count: int) -> List[Tuple[int, int, int, int]]:
    """Select the boxes with the most edges in the ground-truth image, so that the choice favors no method."""
    side = max(1, min(gt_image.size) // _CROP_DIVISOR)
    gray = np.asarray(gt_image.convert("L"), np.float32)
    edges = np.abs(np.diff(gray, axis=0, prepend=gray[:1])) + np.abs(np.diff(gray, axis=1, prepend=gray[:, :1]))
    corners = itertools.product(*(range(0, length - side + 1, side) for length in gt_image.size))
    boxes = [(x, y, x + side, y + side) for x, y in corners]
    return sorted(boxes, key=lambda box: -edges[box[1] : box[3], box[0] : box[2]].sum())[:box_count]
