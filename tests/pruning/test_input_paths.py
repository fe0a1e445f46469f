"""Directory names and arguments as users write them."""

import pytest

pytest.importorskip("pycolmap")

from gs_addons.commands.prune import _parse_keep, _parse_size
from gs_addons.common.errors import AddonsError
from gs_addons.datasets.colmap import find_colmap_models
from gs_addons.datasets.images import ImageDirectory
from gs_addons.pruning.metadata import find_model
from gs_addons.pruning.scene_selection import _find_image_directory


def write_file(path, contents=b""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(contents)


def test_latest_iteration_is_preferred_to_copies(tmp_path):
    for suffix in ("900", "900 (2)", "900 - Copy", "80_2024", "best"):
        write_file(tmp_path / "point_cloud" / f"iteration_{suffix}" / "point_cloud.ply")
    assert find_model(tmp_path).parent.name == "iteration_900"


@pytest.mark.parametrize(("text", "expected"), [("1,000", 1000), ("2,500", 2500), ("0,250", 2000), ("1,0", 8000)])
def test_keep_distinguishes_thousands_separator_from_decimal_comma(text, expected):
    assert _parse_keep(text)(8000) == expected


@pytest.mark.parametrize(
    "text", ["1.5MB", " 1,5 mb", "1.500M", "1,500 kB", "1500000", "1 500 000 bytes", ".0015GB", "1.5 megabytes"]
)
def test_max_size_accepts_units_and_separators(text):
    assert _parse_size(text) == 1_500_000 and _parse_size("2MiB") == 2 << 20


@pytest.mark.parametrize("text", ["20", "", "MB", "0MB", "-1MB", "1,2,3MB", "20%", "1.2.3MB", "20 iB", "nan"])
def test_max_size_rejects_invalid_text(text):
    with pytest.raises(AddonsError, match="--max-size must be a positive size"):
        _parse_size(text)


def test_reconstructions_are_sorted_by_image_count(tmp_path):
    for name, count in (("0", 2), ("10", 4), ("2", 4)):
        write_file(tmp_path / "sparse" / name / "cameras.bin")
        write_file(tmp_path / "sparse" / name / "images.bin", count.to_bytes(8, "little"))
    write_file(tmp_path / "sparse/1/cameras.txt")
    write_file(tmp_path / "sparse/1/images.txt", b"# header\n" + b"1 1 0 0 0 0 0 0 1 a.png\n0.5 0.5 -1\n" * 3)
    assert [path.name for path in find_colmap_models(tmp_path)] == ["2", "10", "1", "0"]


@pytest.mark.parametrize("recorded_path", ["IMAGES_2/", ".\\images_2\\", "D:\\data\\images_2", "/removed/images_2"])
def test_downscaled_images_are_found_with_another_spelling_and_extension(tmp_path, recorded_path):
    write_file(tmp_path / "images_2" / "a.1.png")
    images = ImageDirectory(_find_image_directory(tmp_path, recorded_path))
    assert images.find_image("a.1.JPG").samefile(tmp_path / "images_2" / "a.1.png") and not images.find_image("a.jpg")
