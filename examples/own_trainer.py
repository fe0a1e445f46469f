"""Use `attach` in a custom trainer that has no densification, so the hooks densify. Needs the `train` extra."""

import torch
import torch.nn.functional as F

import gs_addons as ga
from gs_addons.rasterizer import GaussianRasterizationSettings, GaussianRasterizer
from gs_addons.trainer.demo import demo_scene

ITERATIONS = 400
LEARNING_RATES = {"xyz": 1e-3, "f_dc": 0.02, "opacity": 0.05, "scaling": 0.01, "rotation": 1e-3}


class GaussianModel:
    def __init__(self, points):
        count = len(points)
        self.params = {
            "xyz": torch.nn.Parameter(points.clone()),
            "f_dc": torch.nn.Parameter(torch.zeros(count, 1, 3)),
            "opacity": torch.nn.Parameter(torch.zeros(count, 1)),
            "scaling": torch.nn.Parameter(torch.full((count, 3), -1.5)),
            "rotation": torch.nn.Parameter(torch.rand(count, 4)),
        }
        groups = [{"name": name, "params": [self.params[name]], "lr": lr} for name, lr in LEARNING_RATES.items()]
        self.optimizer = torch.optim.Adam(groups, eps=1e-15)
        # BlurDensifier reads the mean screen-space gradient from these. gs_addons resizes them with the parameters.
        self.xyz_gradient_accum, self.denom = torch.zeros(count, 1), torch.zeros(count, 1)

    def render_view(self, view):
        settings = GaussianRasterizationSettings(
            image_height=view.image_height, image_width=view.image_width, tanfovx=view.tan_x, tanfovy=view.tan_y,
            viewmatrix=view.world_view_transform, projmatrix=view.full_proj_transform, campos=view.camera_center,
            bg=torch.ones(3), scale_modifier=1.0, sh_degree=0,
        )  # fmt: skip
        params = self.params
        means_2d = torch.zeros_like(params["xyz"], requires_grad=True)
        image, radii, _ = GaussianRasterizer(settings)(
            means3D=params["xyz"], means2D=means_2d, shs=params["f_dc"], opacities=params["opacity"].sigmoid(),
            scales=params["scaling"].exp(), rotations=F.normalize(params["rotation"]),
        )  # fmt: skip
        return {"render": image, "means_2d": means_2d, "visible": radii > 0}


torch.manual_seed(0)
scene = demo_scene(max_side=64)
views, model = scene.train_views, GaussianModel(scene.points[::8])
addons = ga.attach(model, "sharp", iterations=ITERATIONS, views=views, render=model.render_view, max_gaussians=1500)

for iteration in range(1, ITERATIONS + 1):
    view = views[iteration * 11 % len(views)]
    outputs = model.render_view(view)
    loss = ga.ops.photometric_loss(outputs["render"], view.original_image)
    loss.backward()
    addons.after_backward(iteration, view, outputs["render"], view.original_image)
    model.xyz_gradient_accum += outputs["means_2d"].grad[:, :2].norm(dim=1, keepdim=True)
    model.denom += outputs["visible"][:, None]
    model.optimizer.step()
    model.optimizer.zero_grad()
    addons.after_step(iteration)

print(f"{len(model.denom)} Gaussians, loss {loss.item():.4f}")
