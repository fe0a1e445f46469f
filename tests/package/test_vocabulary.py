"""Identifiers and file names use standard technical terms."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
DIRECTORIES = "gs_addons", "kernels", "patches", "benchmarks", "examples", "tests", "docs", ".ci"
FORBIDDEN_TERMS = (
    "author", "backdrop", "belief", "boldness", "catch_up", "disown", "eventually", "evidence", "folder", "follower",
    "following", "give_up", "hand_over", "hands_over", "heir", "lanes", "lottery", "mistake", "ours", "owed", "owes",
    "panel", "patience", "photo", "picture", "pictured", "place", "pretend", "pretending", "recipe", "remembered",
    "revocable", "room", "sheet", "shot", "shrinking", "sighting", "sizer", "standin", "stray", "take_back", "tally",
    "theirs", "topped_up", "trouble", "wanted", "watch", "watcher",
)  # fmt: skip
FORBIDDEN_PATTERN = re.compile(rf"(?<![a-z])({'|'.join(FORBIDDEN_TERMS)})(?:e?s)?(?![a-z])")
# Public or stored names, each with the reason that it cannot change.
ALLOWED_NAMES = {
    "cuda_standin": "public: docs/kernels.md shows `python -m cuda_standin`",
    "pretend_gpu": "public: docs/kernels.md shows `python -m pretend_gpu`",
    "is_wanted": "stored: patched training scripts call gs_addons.patched.is_wanted()",
    "scene_folder": "stored: a key of metrics.json",
}


def find_forbidden_term(name):
    if name in ALLOWED_NAMES:
        return None
    snake_case = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|-", "_", name).lower()
    match = FORBIDDEN_PATTERN.search(re.sub(r"(?<![a-z])in_place(?![a-z])", "", snake_case))
    return match and match[1]


def list_paths(pattern):
    paths = (path for directory in DIRECTORIES for path in (ROOT / directory).rglob(pattern))
    return [path.relative_to(ROOT) for path in paths if "__pycache__" not in path.parts]


def collect_identifiers(source):
    """Every string field of an AST node is an identifier or a dotted name, except in literals."""
    nodes = (node for node in ast.walk(ast.parse(source)) if type(node).__name__ not in ("Constant", "Str"))
    values = (value for node in nodes for _, value in ast.iter_fields(node))
    return {name for value in values if isinstance(value, str) for name in value.split(".")}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("output_folders", "folder"),
        ("RGBPhoto", "photo"),
        ("_TAKE_BACK", "take_back"),
        ("photometric_loss", None),
        ("update_in_place", None),
        ("is_wanted", None),
    ],
)
def test_forbidden_terms_match_whole_words(name, expected):
    assert find_forbidden_term(name) == expected


def test_identifiers_are_collected_without_literals():
    source = "import a.b as c\ndef d(e):\n    f.g = h(i='text')"
    assert collect_identifiers(source) == set("abcdefghi")


def test_identifiers_contain_no_forbidden_term():
    violations = [
        f"{path}: {name}"
        for path in list_paths("*.py")
        for name in sorted(collect_identifiers((ROOT / path).read_bytes()))
        if find_forbidden_term(name)
    ]
    assert not violations, "\n".join(violations)


def test_file_names_contain_no_forbidden_term():
    assert not [str(path) for path in list_paths("*") if find_forbidden_term(path.stem)]
