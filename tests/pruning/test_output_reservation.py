"""Concurrent and interrupted runs must not share an output file or a checkpoint."""

import pytest
import torch

pytest.importorskip("pycolmap")

from PIL import Image

from gs_addons.common.errors import AddonsError
from gs_addons.pruning.comparison_image import _select_views, write_comparison_image
from gs_addons.pruning.output import OutputRequest, get_checkpoint_path, reserve_output


def test_concurrent_runs_get_distinct_generated_names_and_leave_no_lock_files(tmp_path):
    request = OutputRequest(tmp_path / "m_pruned.compressed.ply", True)
    with reserve_output(request, None) as first, reserve_output(request, None) as second:
        assert (first, second.name) == (request.path, "m_pruned_2.compressed.ply")
    assert not list(tmp_path.iterdir())


def test_generated_name_selects_own_checkpoint_and_skips_others(tmp_path):
    request = OutputRequest(tmp_path / "m7_pruned.ply", True)
    for name, count in (("m7_pruned.ply", 10), ("m7_pruned_3.ply", 20)):
        torch.save({"run": {"count": count}}, get_checkpoint_path(tmp_path / name))
    for run_key, suffix in (({"count": 10}, ""), ({"count": 20}, "_3"), ({"count": 30}, "_2"), (None, "_2")):
        with reserve_output(request, run_key) as path:
            assert path.name == f"m7_pruned{suffix}.ply"


def test_explicit_output_is_rejected_while_locked_and_once_written(tmp_path):
    request = OutputRequest(tmp_path / "m.ply", False)
    with reserve_output(request, None) as path:
        with pytest.raises(AddonsError, match="another run"), reserve_output(request._replace(overwrite=True), None):
            pass
        path.touch()
    with pytest.raises(AddonsError, match="exists"), reserve_output(request, None):
        pass


def test_comparison_image_replaces_only_its_own_file_and_only_with_overwrite(tmp_path):
    image, user_path = Image.new("RGB", (2, 2)), tmp_path / "m.sog.comparison.png"
    Image.new("RGB", (5, 5)).save(user_path)
    contents = user_path.read_bytes()
    names = [write_comparison_image(image, tmp_path / "m.sog", overwrite).name for overwrite in (True, True, False)]
    assert names == [f"m.sog.comparison_{number}.png" for number in (2, 2, 3)] and user_path.read_bytes() == contents


def test_comparison_image_shows_largest_loss_and_lowest_psnr():
    psnrs = [(30, 29), (35, 28), (20, 19.5), (30, 30.2), (30, 28)]
    assert _select_views(psnrs) == [(1, "worst change"), (2, "lowest PSNR"), (0, "median change"), (3, "best change")]
