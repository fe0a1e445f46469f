"""Measures scene loading and `gs-addons prune` at a typical size and at 10× that size, each in a subprocess."""

import json
import tempfile
from pathlib import Path

import pycolmap
import torch
from interfaces import run_python
from timing import print_table
from workload import create_model, create_views

from gs_addons.model_io.ply import write_ply

SIZE_MULTIPLIERS = 1, 10
GAUSSIAN_COUNT, ITERATIONS, MAX_SIDE = 100_000, 100, 160
FORMATS = ".ply", ".sog"
# Prints the CPU seconds and the peak resident memory (Linux only), both excluding imports.
_MEASUREMENT_SCRIPT = """
import json, re, sys, time
import gs_addons.commands.prune, pycolmap
from pathlib import Path
from gs_addons.cli import main
from gs_addons.datasets.loading import load_scene
read_peak = lambda: int(re.search("VmHWM:(.*)kB", Path("/proc/self/status").read_text())[1]) / 1e3
seconds, megabytes = time.process_time(), read_peak()
{}
print(json.dumps([time.process_time() - seconds, read_peak() - megabytes]))
"""


def measure_subprocess(code, *arguments):
    return json.loads(run_python("-c", _MEASUREMENT_SCRIPT.format(code), *arguments)[0].splitlines()[-1])


def replicate_scene(scene, copy_count, directory):
    """Write a COLMAP scene with `copy_count` copies of each image and point. Returns the image and point counts."""
    source, replica = pycolmap.Reconstruction(str(scene / "sparse" / "0")), pycolmap.Reconstruction()
    (directory / "images").mkdir(parents=True)
    (directory / "sparse").mkdir()
    for camera in source.cameras.values():
        replica.add_camera_with_trivial_rig(camera)
    for copy_index in range(copy_count):
        (directory / "images" / str(copy_index)).symlink_to((scene / "images").resolve())
        for image in source.images.values():
            duplicate = pycolmap.Image(
                name=f"{copy_index}/{image.name}", camera_id=image.camera_id, image_id=replica.num_images() + 1
            )
            replica.add_image_with_trivial_frame(duplicate, image.cam_from_world())
        for point in source.points3D.values():
            replica.add_point3D(point.xyz, pycolmap.Track(), point.color)
    replica.write(str(directory / "sparse"))
    return replica.num_images(), replica.num_points3D()


def generate_camera_entries():
    """Entries of 3DGS's cameras.json. Without images, fine-tuning uses the unpruned model's renders as targets."""
    for view in create_views(MAX_SIDE, MAX_SIDE * 3 // 4, torch.device("cpu")):
        (fx, fy, _), rotation = view.intrinsics.diagonal().tolist(), view.world_to_camera[:3, :3].T.tolist()
        size = {"width": view.image_width, "height": view.image_height, "fx": fx, "fy": fy}
        yield {"img_name": view.image_name, "position": view.camera_center.tolist(), "rotation": rotation, **size}


def benchmark_pruning(device, scene):
    load_rows, prune_rows = [], []
    with tempfile.TemporaryDirectory() as name:
        for copy_count in SIZE_MULTIPLIERS:
            directory = Path(name, str(copy_count))
            image_count, point_count = replicate_scene(scene, copy_count, directory)
            metrics = measure_subprocess(f"load_scene(Path(sys.argv[1]), {MAX_SIDE})", directory)
            load_rows.append([f"{image_count:,}", f"{point_count:,}", *metrics])
            model_path = directory / "model.ply"
            write_ply(model_path, create_model(copy_count * GAUSSIAN_COUNT, torch.device("cpu")).parameters)
            (directory / "cameras.json").write_text(json.dumps(list(generate_camera_entries())))
            for suffix in FORMATS:
                flags = ["--max-side", MAX_SIDE, "--keep", "10%", "--fine-tune", ITERATIONS, "--device", device]
                flags += ["--output", directory / f"pruned{suffix}"]
                metrics = measure_subprocess("assert not main(sys.argv[1:])", "prune", model_path, *flags)
                prune_rows.append([f"{copy_count * GAUSSIAN_COUNT:,}", f"`{suffix}`", *metrics])
    print_table(["images", "points", "loading, s", "MB"], load_rows)
    print_table(["Gaussians", "format", f"`prune --keep 10% --fine-tune {ITERATIONS}`, s", "MB"], prune_rows)
    return {}
