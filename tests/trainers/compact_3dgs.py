"""A small trainer modeled on Compact-3DGS: colors from a network, and two render calls."""

import torch
import toy


class Model(toy.Model):
    def recolor(self, points):
        return points.detach().sin()

    def mlp_head(self, inputs):
        return 2 * (inputs[:, -3:] + 0.1 * inputs[:, :3]).tanh()

    def mask_prune(self):
        self.prune_points(self._opacity[:, 0] < -20)


def render(camera, model, background, itr=0, rvq_iter=False):
    colors = model.mlp_head(torch.cat([model.recolor(model._xyz), model._features_dc[:, 0]], 1))
    sh_coefficients = torch.cat([colors[:, None], colors.new_zeros(len(colors), 3, 3)], 1)
    screen, rendered, radii = toy.rasterize_model(camera, model, background, {"shs": sh_coefficients})
    return {"render": rendered, "screen": screen, "visible": radii > 0}


def training(options):
    model = Model()
    scene = toy.Scene(model)
    model.training_setup(options)
    steps = toy.prepare_steps(model, options)
    print(len(scene.getTrainCameras()), "views")
    for step in steps:
        camera, background = toy.pick_camera(scene, step), toy.pick_background(options)
        if step <= 90:
            outputs = render(camera, model, background, itr=step, rvq_iter=False)
        else:
            outputs = render(camera, model, background, itr=step, rvq_iter=True)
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
            if step % 70 == 0:
                model.mask_prune()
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
