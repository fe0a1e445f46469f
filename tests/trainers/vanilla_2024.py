"""A small trainer modeled on the 2024 version of vanilla 3DGS: `tmp_radii`, exposure, masks and sparse Adam."""

import torch
import toy


class Model(toy.Model):
    def __init__(self, sparse=False):
        self.sparse = sparse
        self._exposure = torch.nn.Parameter(torch.eye(3, 4, device=toy.DEVICE).repeat(5, 1, 1))
        self.exposure_optimizer = torch.optim.Adam([self._exposure], lr=0.01)

    def make_optimizer(self, groups):
        if not self.sparse:
            return super().make_optimizer(groups)
        from diff_gaussian_rasterization import SparseGaussianAdam

        return SparseGaussianAdam(groups, lr=0.0, eps=1e-15)

    def get_extra_columns(self, rows):
        return [self.tmp_radii[rows]]

    def densification_postfix(
        self, new_xyz, new_features_dc, new_features_rest, new_opacities, new_scaling, new_rotation, new_tmp_radii
    ):
        self.append_rows([new_xyz, new_features_dc, new_features_rest, new_opacities, new_scaling, new_rotation])
        self.clear_statistics()
        self.tmp_radii = torch.cat([self.tmp_radii, new_tmp_radii])

    def prune_points(self, mask):
        self.remove_rows(mask, [*self.STATISTICS, "tmp_radii"])

    def densify_and_prune(self, max_grad, min_opacity, extent, max_screen_size, radii):
        self.tmp_radii = radii
        self.apply_density_control(min_opacity, self.compute_mean(self.xyz_gradient_accum), max_grad, extent)
        self.tmp_radii = None


def render(camera, model, background, use_trained_exp=False, separate_sh=False):
    sh_inputs = {"dc": model._features_dc, "shs": model._features_rest} if separate_sh else {}
    screen, rendered, radii, _ = toy.rasterize_model(camera, model, background, sh_inputs, antialiasing=False)
    if use_trained_exp:
        exposure = model._exposure[camera.uid]
        rendered = torch.einsum("cyx,cd->dyx", rendered, exposure[:, :3]) + exposure[:, 3, None, None]
    return {"render": rendered.clamp(0, 1), "screen": screen, "visible": (radii > 0).nonzero(), "radii": radii}


def training(options):
    sparse = options.optimizer_type == "sparse_adam"
    model = Model(sparse)
    scene = toy.Scene(model)
    model.training_setup(options)
    steps = toy.prepare_steps(model, options)
    print(len(scene.getTrainCameras()), "views")
    for step in steps:
        camera, background = toy.pick_camera(scene, step), toy.pick_background(options)
        outputs = render(camera, model, background, use_trained_exp=options.train_test_exp, separate_sh=sparse)
        rendered, screen = outputs["render"], outputs["screen"]
        if camera.alpha_mask is not None:
            rendered *= camera.alpha_mask
        target = camera.original_image.to(toy.DEVICE)
        loss = (rendered - target).abs().mean()
        loss.backward()

        with torch.no_grad():
            if step == options.iterations:
                toy.save_model(model, options)
            if step < options.densify_until_iter:
                model.add_densification_stats(screen, outputs["visible"])
            if toy.is_densification_step(options, step):
                model.densify_and_prune(
                    options.densify_grad_threshold, 0.005, scene.cameras_extent, None, outputs["radii"]
                )
            if toy.is_opacity_reset_step(options, step):
                model.reset_opacity()
            if step < options.iterations:
                model.exposure_optimizer.step()
                model.exposure_optimizer.zero_grad(set_to_none=True)
                if sparse:
                    model.optimizer.step(outputs["radii"] > 0, len(outputs["radii"]))
                else:
                    model.optimizer.step()
                model.optimizer.zero_grad(set_to_none=True)
            toy.save_checkpoint(model, options, step)
    return model


if __name__ == "__main__":
    command_line = toy.make_parser()
    command_line.add_argument("--optimizer_type", default="default")
    command_line.add_argument("--train_test_exp", action="store_true")
    command_line.add_argument("--antialiasing", action="store_true")
    arguments = command_line.parse_args()
    toy.start_process()
    trained = training(arguments)
