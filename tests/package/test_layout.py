"""Layout checks that the import-linter contracts in pyproject.toml cannot express."""

import ast
import importlib
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from harness import TRAINERS_DIRECTORY

from gs_addons.hosts.table import TRAINERS as TRAINER_TABLE

ROOT = TRAINERS_DIRECTORY.parents[1]


def test_internal_imports_are_at_module_level():
    nested_imports = []
    for path in (
        path for directory in ("gs_addons", "kernels", "patches") for path in (ROOT / directory).rglob("*.py")
    ):
        module = ast.parse(path.read_bytes())
        for node in ast.walk(module):
            if isinstance(node, (ast.Import, ast.ImportFrom)) and node not in module.body:
                name = getattr(node, "module", None) or node.names[0].name
                nested_imports += [f"{path.name}:{node.lineno}"] * bool(
                    getattr(node, "level", 0) or name.startswith("gs_addons")
                )
    assert not nested_imports


def test_every_profile_has_trainer_table_entry():
    names = [path.stem for path in (ROOT / "patches").glob("[a-z]*.py") if path.stem != "profile"]
    assert {importlib.import_module(f"gs_addons.patches.{name}").PROFILE for name in names} == {
        row.profile for row in TRAINER_TABLE
    }


def test_every_package_is_listed_in_setup_cfg():
    listed = (ROOT / "setup.cfg").read_text().split()
    assert all(
        ".".join(path.parent.relative_to(ROOT).parts) in listed for path in Path(ROOT, "gs_addons").rglob("__init__.py")
    )


def test_image_loading_preserves_pillow_pixel_limit(tmp_path):
    pytest.importorskip("PIL")
    code = (
        "import pathlib; from PIL import Image; Image.MAX_IMAGE_PIXELS = 10; Image.new('L', (9, 9)).save('large.tif')\n"
        "from gs_addons.datasets.images import ImageDirectory\n"
        "assert Image.MAX_IMAGE_PIXELS == 10\n"
        "with ImageDirectory(pathlib.Path()).open_image('large.tif') as image: image.load()\n"
        "assert Image.MAX_IMAGE_PIXELS == 10"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path).returncode == 0


def test_checkout_is_importable_without_installation(tmp_path):
    for directory in ("gs_addons", "kernels", "patches"):
        shutil.copytree(ROOT / directory, tmp_path / directory)
    code = "import os, gs_addons.kernels, gs_addons.patches; assert gs_addons.kernels.__file__.startswith(os.getcwd())"
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path).returncode == 0
