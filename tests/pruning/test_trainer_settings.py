"""`prune` renders a 3DGS run as its trainer did."""

import json
import re
from argparse import Namespace

import numpy as np
import pytest
import torch

pytest.importorskip("pycolmap")

from PIL import Image
from scenes import colmap_original, run_cli, scene  # noqa: F401

from gs_addons.datasets.loading import load_scene
from gs_addons.evaluation.image_grid import convert_to_pil_image
from gs_addons.model_io.ply import read_ply, write_ply
from gs_addons.trainer.model import create_initial_values, create_trained_model
from gs_addons.trainer.rendering import render_model


@pytest.fixture
def write_run(scene, tmp_path):
    """Replaces the scene's images by renders of a model, with random exposures if `train_test_exp` is set."""
    loaded, directory = load_scene(scene, 64), tmp_path / "run"
    values = create_initial_values(loaded.points, loaded.colors, 0, opacity=0.9)
    (directory / "point_cloud" / "iteration_30000").mkdir(parents=True)
    write_ply(directory / "point_cloud" / "iteration_30000" / "point_cloud.ply", values)
    model = create_trained_model(values, 1.0, torch.device("cpu"))

    @torch.no_grad()
    def write_files(edit_image=lambda index, image: image, **arguments):
        generator, exposures = torch.Generator().manual_seed(0), {}
        for index, view in enumerate(loaded.views):
            exposure = torch.eye(3, 4)
            if arguments.get("train_test_exp"):
                exposure = 0.7 * exposure + 0.1 * torch.rand(3, 4, generator=generator)
            image = render_model(model, view.replace_settings(kernel_size=arguments.get("kernel_size"))).image
            image = (image.permute(1, 2, 0) @ exposure[:, :3] + exposure[:, 3]).permute(2, 0, 1)
            convert_to_pil_image(edit_image(index, image)).save(scene / "images" / view.image_name)
            exposures[view.image_name] = exposure.tolist()
        (directory / "exposure.json").write_text(json.dumps(exposures), "utf-8-sig")
        (directory / "cfg_args").write_text(str(Namespace(source_path=str(scene), eval=True, **arguments)))
        return directory

    return write_files


def measure_psnrs(capsys, *arguments):
    assert run_cli("prune", *arguments, "--keep", "100%", "--overwrite") == 0
    return list(map(float, re.findall(r"PSNR ([\d.]+)", capsys.readouterr().out)))


@pytest.mark.parametrize("arguments", [{"train_test_exp": True}, {"kernel_size": 0.2}])
def test_exact_model_matches_its_images(write_run, tmp_path, capsys, arguments):
    output = tmp_path / "pruned.ply"
    before, after = measure_psnrs(capsys, write_run(**arguments), "--fine-tune", 30, "--output", output)
    assert before > 50 and after > 38 and (b"SplatRenderMode" in output.read_bytes()) == ("kernel_size" in arguments)


def test_held_out_half_is_measured_and_not_trained_on(write_run, tmp_path, capsys):
    def brighten_right_half(index, image):
        return image + 0.05 * (index % 8 == 0) * (torch.arange(64) >= 32)

    paths = tmp_path / "a.ply", tmp_path / "b.ply"
    measure_psnrs(capsys, write_run(train_test_exp=True), "--fine-tune", 20, "--output", paths[0])
    run = write_run(brighten_right_half, train_test_exp=True)
    assert measure_psnrs(capsys, run, "--fine-tune", 20, "--output", paths[1])[0] == pytest.approx(26.02, abs=0.2)
    torch.testing.assert_close(*map(read_ply, paths), atol=0, rtol=0)


@pytest.mark.parametrize(("resolution", "size"), [(2, (32, 24)), (45, (45, 33))])
def test_images_are_resized_as_in_3dgs(write_run, scene, resolution, size):
    from gs_addons.pruning.metadata import find_model, read_training_metadata
    from gs_addons.pruning.scene_selection import _generate_scenes

    metadata = read_training_metadata(find_model(write_run(resolution=resolution)))
    view = next(_generate_scenes(metadata, True)).views[0]
    assert np.array_equal(view.pixels.permute(1, 2, 0), Image.open(scene / "images" / view.image_name).resize(size))
