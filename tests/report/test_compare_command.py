import csv
import json
import os
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("pycolmap")

from host_runs import write_host_run
from scenes import colmap_original, scene  # noqa: F401

from gs_addons.cli import main
from gs_addons.datasets.demo import demo_scene
from gs_addons.evaluation.image_grid import convert_to_pil_image
from gs_addons.rasterizer.cpu import cpu_pass
from gs_addons.report import built_in_jobs, comparison, fingerprints
from gs_addons.report.runs import read_run
from gs_addons.report.scheduler import Job
from gs_addons.trainer import loop

FAST_FLAGS = "compare", "--iterations=40", "--max-side=32", "--max-gaussians=400", "--seeds=2", "--device=cpu"
INJECTION_NAME = '=HYPERLINK("x"),</script><img src=x onerror="document.title=\'ran\'"> $é_'


def test_compare_resumes_after_sigint_and_never_mixes_library_versions(monkeypatch, tmp_path, capsys):
    arguments = *FAST_FLAGS, "--addons", "none, Sharp", "--addons-set", "blur.threshold=1", "--output", str(tmp_path)
    steps, select_view = [], loop.select_view

    def count_and_interrupt(*rest):
        steps.append(1)
        if len(steps) == 100:
            os.kill(os.getpid(), signal.SIGINT)
        return select_view(*rest)

    monkeypatch.setattr(loop, "select_view", count_and_interrupt)
    assert [main(arguments), main(arguments)] == [130, 0]
    assert len(steps) == 4 * 40
    results = json.loads((tmp_path / "results.json").read_text())
    assert [(entry["name"], entry["seeds"]) for entry in results["summary"]] == [("none", 2), ("sharp", 2)]
    metrics = json.loads(next(tmp_path.glob("scenes/demo/sharp*/seed_1-*/metrics.json")).read_text())
    assert (results["runs"][3]["psnr"], metrics["settings"]["addons_set"]) == (metrics["psnr"], ["blur.threshold=1"])
    assert metrics["fps"] > 0 and metrics["peak_memory_bytes"] > metrics["model_bytes"] > 1000
    monkeypatch.setattr(fingerprints, "_hash_library", lambda: "another release")
    assert main([*arguments, "--seeds=1"]) == 0 and len(steps) == 6 * 40


def test_compare_retrains_changed_images_and_preserves_foreign_results(scene, tmp_path, capsys):
    def measure_psnr():
        assert (
            main([*FAST_FLAGS, str(scene), "--addons=none", "--seeds=1", "--iterations=3", f"--output={tmp_path}"]) == 0
        )
        return json.loads((tmp_path / "results.json").read_text())["runs"][0]["psnr"]

    first = measure_psnr()
    convert_to_pil_image(torch.zeros(3, 48, 64)).save(scene / "images" / "view_00.png")
    assert measure_psnr() < first - 1 and len(list(tmp_path.glob("scenes/*/none*/*/point_cloud.ply"))) == 2
    (tmp_path / "results.json").write_text('{"ours_30000": {}}')
    assert (
        main([*FAST_FLAGS, f"--output={tmp_path}"]) == 2
        and "was not written by gs-addons compare" in capsys.readouterr().err
    )


def test_compare_adds_scene_and_sweep_without_retraining_and_converts_old_lpips(scene, tmp_path):
    flags = *FAST_FLAGS[1:], "--seeds=1", "--iterations=2", "--max-side=12", f"--output={tmp_path / 'out'}"
    assert main(["compare", str(scene), "--addons=none", *flags]) == 0
    metrics_path, model_path = (next(tmp_path.rglob(name)) for name in ("metrics.json", "point_cloud.ply"))
    old_metrics, modification_time = json.loads(metrics_path.read_text()), model_path.stat().st_mtime_ns
    assert old_metrics.pop("lpips_convention") == "3dgs"
    metrics_path.write_text(json.dumps({**old_metrics, "lpips": 0.9}))
    other_scene = shutil.copytree(scene, tmp_path / "other")
    assert main(["compare", str(scene), str(other_scene), "--variant=none max_gaussians=40,80", *flags]) == 0
    results = json.loads((tmp_path / "out/results.json").read_text())
    assert [entry["gaussians"]["mean"] for entry in results["scenes"]["other"][1:]] == [10, 20]
    assert (len(results["runs"]), model_path.stat().st_mtime_ns) == (6, modification_time)
    assert (json.loads(metrics_path.read_text())["lpips_rescaled"], results["runs"][0]["lpips"]) == (0.9, None)


@pytest.mark.parametrize("layout", [("renders", "gt"), ("test_preds_-1", "gt_-1")])
def test_host_run_is_evaluated_from_its_renders(tmp_path, layout):
    write_host_run(tmp_path / "sharp", 0, layout)
    write_host_run(tmp_path / "soft", 2, layout)
    (tmp_path / "sharp/metrics.json").write_text("[]")  # the trainer's own
    shutil.copytree(tmp_path / "sharp/point_cloud/iteration_7000", tmp_path / "sharp/point_cloud/iteration_7000 (2)")
    sharp, blurred = (
        read_run(Job("", name, 0, tmp_path / name, None), torch.device("cpu")) for name in ("sharp", "soft")
    )
    assert (sharp.count_history, sharp.metrics["gaussians"]) == ([[7000, 500], [30000, 900]], 900)
    assert sharp.metrics["psnr"] > 90 and blurred.metrics["psnr"] < 15
    assert (
        sharp.load_images()["blur"].convert("L").getextrema()[1]
        < 5
        < 50
        < blurred.load_images()["blur"].convert("L").getextrema()[0]
    )


@pytest.mark.parametrize(("config", "scale"), [("", 1), ("Namespace(resolution=4, eval=True)", 4)])
def test_only_one_render_scale_is_evaluated(tmp_path, config, scale):
    for each, blur in ((1, 0), (16, 1), (4, 2)):
        write_host_run(tmp_path / str(each), blur, (f"test_preds_{each}", f"gt_{each}"))
        shutil.copytree(tmp_path / str(each), tmp_path / "all", dirs_exist_ok=True)
    (tmp_path / "all" / "cfg_args").write_text(config)
    actual, expected = (read_run(Job("", "", 0, tmp_path / str(n), None), torch.device("cpu")) for n in ("all", scale))
    assert actual.metrics["psnr"] == expected.metrics["psnr"]


@pytest.mark.parametrize(("status", "exit_status"), [("running", 1), ("finished", 0)])
def test_crashed_run_is_excluded_from_the_means(tmp_path, status, exit_status):
    record = json.loads((Path(__file__).parents[1] / "fixtures" / "378ad55" / "gs_addons_run.json").read_text())
    record["schedule"]["iterations"] = 40_000 if status == "running" else 30_000
    record.update(status=status, iteration=1 if status == "running" else 30_000)
    (Path(write_host_run(tmp_path / "run", 1)) / "gs_addons_run.json").write_text(json.dumps(record))
    assert main(["compare", "--run", "a", str(tmp_path / "run"), "--output", str(tmp_path / "out")]) == exit_status
    results = json.loads((tmp_path / "out" / "results.json").read_text())
    assert [problem["status"] for problem in results["problems"]] == ["incomplete"] * exit_status
    assert (results["summary"][0]["psnr"] is None) == bool(exit_status)


def test_kernel_compilation_is_not_training_time(monkeypatch, tmp_path):
    clock, blend_forward, demo = [0], cpu_pass.blend_forward, demo_scene(16)

    def compile_and_blend(*arguments):
        clock[0] = 1000
        return blend_forward(*arguments)

    monkeypatch.setattr(cpu_pass, "blend_forward", compile_and_blend)
    monkeypatch.setattr(loop, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    monkeypatch.setattr(built_in_jobs, "load_cached_scene", lambda *_: demo)
    assert main([*FAST_FLAGS, "--addons=none", "--seeds=1", "--iterations=2", f"--output={tmp_path}"]) == 0
    assert json.loads((tmp_path / "results.json").read_text())["runs"][0]["seconds"] == 0


def test_compare_reports_invalid_run_directories(tmp_path, capsys):
    valid, other, unrendered = (write_host_run(tmp_path / name, 1, image_seed=seed) for seed, name in enumerate("abc"))
    shutil.rmtree(tmp_path / "c/test")
    for directories, message in (
        ([valid, other], "different ground-truth images"),
        ([unrendered], "render.py"),
        (["nowhere"], "has neither"),
        ([], "takes a name"),
    ):
        assert main(["compare", "--output", str(tmp_path / "out"), "--run", "name", *directories]) == 2
        assert message in capsys.readouterr().err


@pytest.fixture
def report(tmp_path):
    blurred, sharp = (
        [write_host_run(tmp_path / f"{blur}-{seed}", blur + seed / 20) for seed in range(2)] for blur in (2, 0.5)
    )
    arguments = "compare", str(tmp_path / "@<b>scene"), "--run", "plain", *blurred, "--run", INJECTION_NAME, *sharp
    assert main([*arguments, "--output", str(tmp_path / "out")]) == 0
    return tmp_path / "out"


def test_csv_escapes_formula_names(report):
    with open(report / "results.csv", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["name"] for row in rows] == ["plain"] * 2 + [f"'{INJECTION_NAME}"] * 2
    assert (rows[0]["scene"], rows[0]["gaussians"]) == ("'@<b>scene", "900")


@pytest.mark.skipif(
    not (shutil.which("chromium") and shutil.which("chromedriver")), reason="needs Chromium and its driver"
)
def test_page_is_self_contained_and_interactive_in_browser(report):
    from selenium import webdriver
    from selenium.webdriver.support.select import Select

    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    flags = (
        "headless",
        "disable-gpu",
        "disable-quic",
        "no-first-run",
        "disable-background-networking",
        "disable-component-update",
    )
    for flag in (*flags, "disable-sync", *["no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)):
        options.add_argument(f"--{flag}")
    standalone_page = shutil.copy(report / comparison.PAGE_FILENAME, report.parent / "alone.html")
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as browser:

        def find_element(selector):
            return browser.find_element("css selector", selector)

        browser.get(standalone_page.as_uri())
        assert browser.title == "@<b>scene: gs_addons comparison"
        assert find_element("tr:last-child th").text == INJECTION_NAME
        assert "better" in find_element("tr:last-child").text
        assert (
            browser.execute_script(
                "return [...document.images].map(i => i.naturalWidth > 0 && i.src.startsWith('data:'))"
            )
            == [True] * 18
        )
        left, right = find_element(".slider img"), find_element(".slider img + img")
        find_element("input").send_keys(webdriver.Keys.END)
        assert "100%" in right.value_of_css_property("clip-path")
        assert left.get_attribute("src") != right.get_attribute("src")
        Select(find_element("#right")).select_by_index(0)
        assert left.get_attribute("src") == right.get_attribute("src")
