"""A small trainer modeled on SteepGS, whose split also requires a saddle point."""

import torch
import toy


class Model(toy.Model):
    options = ("steepest",)

    def densify_and_prune(self, max_grad, min_opacity, extent, max_screen_size):
        # Gaussians with x < 0 simulate those at a saddle point.
        matrices = self._xyz[:, :1, None] * torch.eye(3, device=toy.DEVICE)
        screen_grads, position_grads = self.compute_mean(self.xyz_gradient_accum), self._xyz * 1e-4
        result = self.densify_and_split_steepest(
            self.options, screen_grads, position_grads, matrices, max_grad, 1e-4, -1e-6, extent
        )
        self.prune_points(self._opacity[:, 0].sigmoid() < min_opacity)
        return result["selected_count"]

    def densify_and_split_steepest(
        self,
        options,
        screen_grads,
        position_grads,
        matrices,
        grad_threshold,
        stationary_threshold,
        saddle_threshold,
        extent,
    ):
        conditions = [] if "no_uncertain" in options else [screen_grads[:, 0] >= grad_threshold]
        if "no_saddle" not in options:
            conditions += [matrices[:, 0, 0] < saddle_threshold] * ("no_eig_cond" not in options)
            conditions += [(position_grads.norm(dim=1) <= stationary_threshold) & (self.denom[:, 0] >= 1)] * (
                "stationary" in options
            )
        selected = torch.stack(conditions).all(0)
        self.clone_rows(selected, extent)
        self.split_rows(self.exceeds_threshold(selected[:, None], 1), extent)
        return {"selected_count": int(selected.sum())}


def render(camera, model, background):
    matrices = {"splitting_mats": torch.zeros(len(model._xyz), 3, 3, requires_grad=True, device=toy.DEVICE)}
    screen, rendered, radii = toy.rasterize_model(camera, model, background, matrices, S_estimator=2)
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
