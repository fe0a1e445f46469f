"""A small trainer modeled on Mip-Splatting: a second score with a quantile threshold, and a 3D filter to refresh."""

import torch
import toy


class Model(toy.Model):
    STATISTICS = (*toy.Model.STATISTICS, "xyz_gradient_accum_abs")

    @torch.no_grad()
    def compute_3D_filter(self, cameras):
        self.filter_3D = 0.003 * (self._xyz - cameras[0].camera_center).norm(dim=1, keepdim=True)

    def add_densification_stats(self, viewspace_point_tensor, update_filter):
        self.accumulate_gradients(viewspace_point_tensor, update_filter)
        self.xyz_gradient_accum_abs += viewspace_point_tensor.grad[:, 2:]

    def densify_and_clone(self, grads, grad_threshold, grads_abs, grad_abs_threshold, scene_extent):
        self.clone_rows(
            self.exceeds_threshold(grads, grad_threshold) | self.exceeds_threshold(grads_abs, grad_abs_threshold),
            scene_extent,
        )

    def densify_and_split(self, grads, grad_threshold, grads_abs, grad_abs_threshold, scene_extent, N=2):
        self.split_rows(
            self.exceeds_threshold(grads, grad_threshold) | self.exceeds_threshold(grads_abs, grad_abs_threshold),
            scene_extent,
        )

    def densify_and_prune(self, max_grad, min_opacity, extent, max_screen_size):
        signed, absolute = self.compute_mean(self.xyz_gradient_accum), self.compute_mean(self.xyz_gradient_accum_abs)
        self.apply_density_control(
            min_opacity, signed, max_grad, absolute, absolute.quantile((signed < max_grad).float().mean()), extent
        )


def render(camera, model, background, kernel_size=0.1, subpixel_offset=None):
    if subpixel_offset is None:
        subpixel_offset = torch.zeros(camera.image_height, camera.image_width, 2, device=toy.DEVICE)
    scales = model._scaling.exp().hypot(model.filter_3D)
    opacities = model._opacity.sigmoid() * (model._scaling.exp() / scales).prod(1, keepdim=True)
    inputs = {"scales": scales, "opacities": opacities}
    screen, rendered, radii = toy.rasterize_model(
        camera, model, background, inputs, kernel_size=kernel_size, subpixel_offset=subpixel_offset
    )
    return {"render": rendered, "screen": screen, "visible": radii > 0}


def training(options):
    model = Model()
    scene = toy.Scene(model)
    model.training_setup(options)
    steps = toy.prepare_steps(model, options)
    model.compute_3D_filter(cameras=scene.getTrainCameras())
    for step in steps:
        camera, background = toy.pick_camera(scene, step), toy.pick_background(options)
        jitter = torch.full((camera.image_height, camera.image_width, 2), 0.1, device=toy.DEVICE)
        outputs = render(camera, model, background, kernel_size=0.1, subpixel_offset=jitter)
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
                model.compute_3D_filter(cameras=scene.getTrainCameras())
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
