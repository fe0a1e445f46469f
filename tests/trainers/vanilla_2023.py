"""A small trainer modeled on the 2023 version of vanilla 3DGS."""

import torch
import toy

Model = toy.Model


def render(camera, model, background):
    screen, rendered, radii = toy.rasterize_model(camera, model, background)
    return {"render": rendered, "screen": screen, "visible": radii > 0}


def training(options):
    model = Model()
    scene = toy.Scene(model)
    model.training_setup(options)
    steps = toy.prepare_steps(model, options)
    print(len(scene.getTrainCameras()), "views")
    for step in steps:
        camera, background = toy.pick_camera(scene, step), toy.pick_background(options)
        outputs = render(camera, model, background)
        rendered, screen = outputs["render"], outputs["screen"]
        target = camera.original_image.to(toy.DEVICE)
        loss = (rendered - target).abs().mean()
        loss.backward()

        with torch.no_grad():
            if step == options.iterations:
                toy.save_model(model, options)
            if step < options.densify_until_iter:
                model.add_densification_stats(screen, outputs["visible"])
            if toy.is_densification_step(options, step):
                model.densify_and_prune(options.densify_grad_threshold, 0.005, scene.cameras_extent, None)
            if toy.is_opacity_reset_step(options, step):
                model.reset_opacity()
            if step < options.iterations:
                model.optimizer.step()
                model.optimizer.zero_grad(set_to_none=True)
            toy.save_checkpoint(model, options, step)
    return model


if __name__ == "__main__":
    command_line = toy.make_parser()
    arguments = command_line.parse_args()
    toy.start_process()
    trained = training(arguments)
