"""A minimal 3DGS-style trainer that interfaces.py times. Prints the milliseconds per iteration."""

import argparse
import time
import types

import torch
from timing import synchronize_device
from workload import create_model, create_views

import gs_addons as ga
from gs_addons.trainer import rendering


def render_view(view, model):
    rendered = rendering.render_model(model, view)
    return {"render": rendered.image, "rendered": rendered}


def run_training(options):
    device = rendering.choose_device(options.device)
    model, views = create_model(options.count, device), create_views(options.width, options.height, device)
    scene = types.SimpleNamespace(getTrainCameras=lambda: views)
    cameras = scene.getTrainCameras()
    if options.decorate:
        arguments = {"model": model, "opt": options, "views": cameras, "render": lambda view: render_view(view, model)}
        ga.with_hooks(options.decorate, max_gaussians=options.count, **arguments)(model.optimizer)
    for iteration in range(1, options.iterations + 1):
        if iteration == 2:  # iteration 1 loads the kernels
            synchronize_device(device)
            start_time = time.perf_counter()
        view = cameras[iteration % len(cameras)]
        result = render_view(view, model)
        image, gt_image = result["render"], view.original_image
        ga.ops.photometric_loss(image, gt_image).backward()
        with torch.no_grad():
            if iteration < options.densify_until_iter:
                model.add_densification_stats(result["rendered"].screen_points, result["rendered"].radii)
                if iteration % options.densification_interval == 0:
                    model.densify_and_prune(1.0, False)
            model.optimizer.step()
            model.optimizer.zero_grad(set_to_none=True)
    synchronize_device(device)
    print(1000 * (time.perf_counter() - start_time) / (options.iterations - 1))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for name in ("count", "width", "height"):
        parser.add_argument(name, type=int)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--decorate", metavar="PRESET")
    parser.set_defaults(iterations=132, densify_from_iter=0, densify_until_iter=110, densification_interval=100)
    run_training(parser.parse_args())
