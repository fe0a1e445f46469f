import re
import shutil
import subprocess

import pytest
import torch
from harness import FAMILIES, PAPER_SHARP_HOOKS, TRAINERS_DIRECTORY
from hypothesis import given, settings
from hypothesis import strategies as st
from processes import CPU_LAUNCHER, run_forked

from gs_addons.cli import main
from gs_addons.patching.patch import MARKER, apply_patch, insert_supply_call, revert_patch
from gs_addons.patching.recognition import detect_rasterizer, detect_trainer
from gs_addons.patching.syntax import Source

VANILLA_SOURCE = (TRAINERS_DIRECTORY / "vanilla_2023.py").read_text()
RENDER = "        outputs = render(camera, model, background)\n"
BACKWARD = "        loss.backward()\n"
STEP = "                model.optimizer.step()\n"


def patch_source(contents, family="vanilla_2023"):
    contents = contents.encode() if isinstance(contents, str) else contents
    return apply_patch(Source(contents, "train.py"), detect_trainer(TRAINERS_DIRECTORY / f"{family}.py"))


def get_inserted_lines(contents):
    return [
        line.strip()[: -len(MARKER) - 2] for line in contents.decode("utf-8-sig").splitlines() if line.endswith(MARKER)
    ]


def apply_replacements(text, *changes):
    for old, new in changes:
        assert old in text
        text = text.replace(old, new)
    return text


@pytest.fixture
def trainer_directory(tmp_path):
    directory = tmp_path / "my traîner"
    directory.mkdir()
    shutil.copy(TRAINERS_DIRECTORY / "toy.py", directory)
    (directory / "train.py").write_text(VANILLA_SOURCE)
    return directory


def test_each_trainer_family_is_detected():
    names = [detect_trainer(TRAINERS_DIRECTORY / f"{family}.py").name for family in FAMILIES]
    assert names == [
        "vanilla 3DGS (2023)",
        "vanilla 3DGS (2024)",
        "Mip-Splatting",
        "Pixel-GS",
        "3DGS-MCMC",
        "SteepGS",
        "Compact-3DGS",
    ]


def test_patch_inserts_expected_lines():
    assert get_inserted_lines(patch_source((TRAINERS_DIRECTORY / "mcmc.py").read_bytes(), "mcmc")) == [
        "import gs_addons.patched",
        "addons = gs_addons.patched.is_wanted() and gs_addons.patched.attach(model, options, scene.getTrainCameras, "
        "lambda camera: render(camera, model, background), delegate_noise=True)",
        "addons and addons.after_backward(step, camera, rendered, target)",
        "if (step < options.iterations) and not (addons and addons.adds_noise):",
        "addons and addons.after_step(step)",
        "gs_addons.patched.add_arguments(command_line)",
    ]


REFORMATTINGS = [
    lambda text: text.replace("render(camera, model, ", "render(  # é\n camera,\n\n   model, "),
    lambda text: text.replace("loss.backward()", "loss \\\n  .backward( );  # ü"),
    lambda text: text.replace('"render"', "'render'").replace(" = ", "="),
    lambda text: text.replace(":\n", ":  \n\n# comment\n"),
    lambda text: text.replace("import toy\n", "\x0c\nimport toy\n"),
    lambda text: text + "\n\n# the end",
]


@settings(max_examples=20)
@given(
    st.sampled_from(FAMILIES), st.lists(st.sampled_from(REFORMATTINGS), max_size=4, unique=True),
    st.sampled_from(["\n", "\r\n", "mixed"]), st.sampled_from(["utf-8", "utf-8-sig"]), st.booleans(),
    st.sampled_from(["    ", "  ", "\t"]),
)  # fmt: skip
def test_patch_is_identical_idempotent_and_revertible_for_any_formatting(
    family, changes, newline, encoding, stripped, indent
):
    original = (TRAINERS_DIRECTORY / f"{family}.py").read_text()
    text = original.replace("    ", indent)
    for change in changes:
        text = change(text)
    text = text.rstrip("\n") if stripped else text
    unpatched = (text.replace(")\n", ")\r\n") if newline == "mixed" else text.replace("\n", newline)).encode(encoding)
    patched_source = patch_source(unpatched, family)
    compile(patched_source, "train.py", "exec")
    assert get_inserted_lines(patched_source) == get_inserted_lines(patch_source(original, family))
    assert patch_source(patched_source, family) == patched_source
    assert revert_patch(Source(patched_source, "train.py")) == unpatched
    assert newline != "\r\n" or patched_source.count(b"\n") == patched_source.count(b"\r\n")


def test_patch_handles_latin1_script_without_trailing_newline():
    loop = VANILLA_SOURCE[
        VANILLA_SOURCE.index("def training") : VANILLA_SOURCE.index("            toy.save_checkpoint")
    ].rstrip()
    unpatched = f"# coding: latin-1\nx = p.parse_args()  # é\n{loop}".encode("latin-1")
    patched_source = patch_source(unpatched)
    assert patched_source.endswith(b"\n            addons and addons.after_step(step)  # gs_addons")
    assert revert_patch(Source(patched_source, "train.py")) == unpatched


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        (
            [
                ("rendered", "x"),
                ("target", "y"),
                ("camera,", "c,"),
                ("camera.", "c."),
                ("steps", "span"),
                ("step", "i"),
                (".i()", ".step()"),
            ],
            "addons and addons.after_backward(i, c, x, y)",
        ),
        (
            [
                (
                    BACKWARD,
                    "        normal = render(other, model, background)['render']\n        loss += normal.mean()\n"
                    + BACKWARD,
                )
            ],
            None,
        ),
        (
            [
                (
                    BACKWARD,
                    "        depth = render(camera, model, background, 2)['render']\n        loss += depth.mean()\n"
                    + BACKWARD,
                )
            ],
            None,
        ),
        (
            [(BACKWARD, "        if amp:\n            scaler.scale(loss).backward()\n        else:\n    " + BACKWARD)],
            None,
        ),
        ([(STEP, "                scaler.step(model.optimizer)\n                deform.optimizer.step()\n")], None),
        ([(RENDER, "        with torch.autocast('cuda'):\n    " + RENDER)], None),
        (
            [("- target", "- camera.original_image")],
            "addons and addons.after_backward(step, camera, rendered, camera.original_image)",
        ),
        (
            [("    steps =", "    addons = []\n    steps =")],
            "addons_ and addons_.after_backward(step, camera, rendered, target)",
        ),
    ],
    ids=["renamed", "other view", "second render", "branches", "scaler", "autocast", "inline target", "name collision"],
)
def test_patch_finds_anchors_in_forks(changes, expected):
    lines = get_inserted_lines(patch_source(apply_replacements(VANILLA_SOURCE, *changes)))
    assert lines[2] == (expected or "addons and addons.after_backward(step, camera, rendered, target)")
    assert re.search(r"attach\(model, options, .*: render\(\w+, model, background\)\)$", lines[1])


def test_patch_does_not_delegate_noise_that_cannot_be_skipped():
    text = apply_replacements(
        (TRAINERS_DIRECTORY / "mcmc.py").read_text(),
        ("add_(perturbation)\n", "add_(perturbation)\n                log(step)\n"),
    )
    assert "noise" not in "".join(get_inserted_lines(patch_source(text, "mcmc")))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ((BACKWARD, ""), r"no loss.backward\(\) call"),
        ((BACKWARD, BACKWARD * 2), r"more than one backward\(\) call in .* \(line \d+, line \d+\)"),
        ((STEP, ""), "no loop that calls"),
        ((RENDER, RENDER * 2), "more than one render"),
        (("camera.original_image", "load(step)"), "no render"),
        (("getTrainCameras", "views"), "no scene"),
        (("    toy.start_process()", "    other.parse_args()"), "more than one parse_args"),
    ],
)
def test_patch_prints_instructions_and_writes_nothing_on_anchor_error(trainer_directory, capsys, change, message):
    script = trainer_directory / "train.py"
    script.write_text(apply_replacements(VANILLA_SOURCE, change))
    assert main(["patch", str(trainer_directory)]) == 2
    error = capsys.readouterr().err
    assert re.search(message, error)
    assert "addons.after_step(iteration)" in error
    assert script.read_text() == apply_replacements(VANILLA_SOURCE, change)
    assert main(["doctor", str(trainer_directory)]) == 1
    assert re.search(message, capsys.readouterr().out)


@pytest.mark.parametrize(
    ("text", "message"), [(None, "does not exist"), ("def (", "not valid Python"), ("pass", "not a known")]
)
def test_patch_reports_one_line_error_for_non_trainer(tmp_path, capsys, text, message):
    if text:
        (tmp_path / "train.py").write_text(text)
    assert main(["patch", str(tmp_path)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_patch_doctor_and_revert_preserve_file_contents_and_mode(trainer_directory, capsys):
    script = trainer_directory / "train.py"
    script.chmod(0o755)
    for command, expected_output in (
        (["doctor"], "(2023), patchable"), (["patch"], "Patched"), (["patch"], "already patched"),
        (["doctor"], "(2023), patched"), (["patch", "--revert"], "Removed"), (["patch", "--revert"], "not patched"),
    ):  # fmt: skip
        assert main([*command, str(trainer_directory)]) == 0
        assert expected_output in capsys.readouterr().out
    assert script.read_text() == VANILLA_SOURCE
    assert script.stat().st_mode & 0o777 == 0o755
    assert sorted(path.name for path in trainer_directory.iterdir()) == ["toy.py", "train.py"]


def test_revert_preserves_later_edits_after_reformatting():
    changes = [("0.005", "0.01")]
    wrapped = apply_replacements(
        patch_source(VANILLA_SOURCE).decode(), ("attach(model, ", "attach(\n        model,\n        "), *changes
    )
    assert revert_patch(Source(wrapped.encode(), "train.py")).decode() == apply_replacements(VANILLA_SOURCE, *changes)


@pytest.mark.parametrize(
    "unpatched", [VANILLA_SOURCE.encode(), VANILLA_SOURCE.replace("\n", "\r\n").rstrip().encode("utf-8-sig")]
)
def test_diff_applies_with_git(trainer_directory, capsysbinary, unpatched):
    (trainer_directory / "train.py").write_bytes(unpatched)
    assert main(["patch", str(trainer_directory), "--diff"]) == 0
    assert (trainer_directory / "train.py").read_bytes() == unpatched
    subprocess.run(
        ["git", "apply"], input=capsysbinary.readouterr().out, cwd=trainer_directory, check=True, capture_output=True
    )
    expected = insert_supply_call(Source(patch_source(unpatched), "train.py"), trainer_directory)
    assert (trainer_directory / "train.py").read_bytes() == expected


def test_run_matches_patched_script_without_modifying_files(trainer_directory):
    models = []
    for _ in range(2):
        result = run_forked(
            *CPU_LAUNCHER,
            trainer_directory / "train.py",
            "--addons",
            PAPER_SHARP_HOOKS,
            "--max_gaussians",
            400,
            "-m",
            trainer_directory,
        )
        assert "BlurDensifier: 40 blur updates" in result.stderr, result.stderr
        assert models or (trainer_directory / "train.py").read_text() == VANILLA_SOURCE
        models.append(torch.load(trainer_directory / "model.pt")["_xyz"])
        main(["patch", str(trainer_directory)])
    assert len(models[0]) == 400
    assert torch.equal(*models)


def test_run_traceback_uses_original_line_numbers(trainer_directory):
    (trainer_directory / "train.py").write_text(
        apply_replacements(VANILLA_SOURCE, (STEP, STEP + "                open('missing file')\n"))
    )
    result = run_forked(*CPU_LAUNCHER, trainer_directory / "train.py")
    assert result.returncode == 1
    assert re.search(r"open\('missing file'\)\n.*FileNotFoundError", result.stderr, re.S)


@pytest.mark.parametrize(
    ("flags", "file", "text", "variant"),
    [
        ([], "arguments/__init__.py", 'optimizer_type = "default"', "DepthRasterizer"),
        (["--optimizer_type=sparse_adam"], "empty.py", "", "AcceleratedRasterizer"),
        ([], "arguments/__init__.py", "optimizer_type='sparse_adam'", "AcceleratedRasterizer"),
        (
            [],
            "submodules/own/diff_gaussian_rasterization/__init__.py",
            "class SparseGaussianAdam",
            "AcceleratedRasterizer",
        ),
    ],
)
def test_rasterizer_variant_depends_on_sparse_adam_markers(tmp_path, flags, file, text, variant):
    (tmp_path / "train.py").write_bytes((TRAINERS_DIRECTORY / "vanilla_2024.py").read_bytes())
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_text(text)
    assert detect_rasterizer(tmp_path / "train.py", flags) == variant
