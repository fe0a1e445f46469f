"""The output directory of an external trainer."""

import torch
from PIL import ImageFilter

from gs_addons.evaluation.image_grid import convert_to_pil_image


def write_host_run(directory, blur, layout=("renders", "gt"), image_seed=0):
    """Write the files that an external trainer's train.py and render.py produce."""
    for iteration, count in ((7000, 500), (30000, 900)):
        (directory / f"point_cloud/iteration_{iteration}").mkdir(parents=True)
        (directory / f"point_cloud/iteration_{iteration}/point_cloud.ply").write_text(f"ply\nelement vertex {count}\n")
    gt_image = convert_to_pil_image(torch.rand(3, 48, 64, generator=torch.Generator().manual_seed(image_seed)))
    for name, image in zip(layout, (gt_image.filter(ImageFilter.GaussianBlur(blur)), gt_image)):
        (directory / "test/ours_30000" / name).mkdir(parents=True)
        image.save(directory / "test/ours_30000" / name / "00000.png")
    return str(directory)
