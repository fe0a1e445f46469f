"""Code shared by the small trainers, which reproduce the real trainers' signatures, call order and pitfalls.

Like the real trainers they request CUDA and compiled extensions. In-process tests set `DEVICE` to "cpu".
"""

import argparse
import math
import os
import random
import sys

import numpy as np
import torch
import torch.nn.functional as F

DEVICE = "cuda"
ATTRIBUTES = {
    "xyz": "_xyz",
    "f_dc": "_features_dc",
    "f_rest": "_features_rest",
    "opacity": "_opacity",
    "scaling": "_scaling",
    "rotation": "_rotation",
}
LEARNING_RATES = {"xyz": 1e-3, "f_dc": 0.02, "f_rest": 1e-3, "opacity": 0.05, "scaling": 5e-3, "rotation": 1e-3}
MOMENT_KEYS = "exp_avg", "exp_avg_sq"
WIDTH, HEIGHT, DEPTH = 64, 48, 2.0


def make_parser():
    parser = argparse.ArgumentParser()
    parser.add_argument("--model_path", "-m", default="")
    parser.add_argument("--start_checkpoint")
    parser.add_argument("--checkpoint_iterations", nargs="+", type=int, default=[])
    parser.add_argument("--white_background", action="store_true")
    parser.add_argument("--random_background", action="store_true")
    parser.add_argument("--densify_grad_threshold", type=float, default=1e-3)
    parser.add_argument("--iterations", type=int, default=100)
    parser.add_argument("--densify_from_iter", type=int, default=10)
    parser.add_argument("--densify_until_iter", type=int, default=60)
    parser.add_argument("--densification_interval", type=int, default=10)
    parser.add_argument("--opacity_reset_interval", type=int, default=30)
    return parser


class StdoutWrapper:
    """Like the real trainers' stdout replacement, it has only `write` and `flush`."""

    def __init__(self, stream):
        self.write, self.flush = stream.write, stream.flush


def start_process():
    sys.stdout = StdoutWrapper(sys.stdout)
    random.seed(0)
    torch.manual_seed(0)


def compute_wall_texture(x, y):
    """A constant color for y < 0 and a high-frequency checker pattern elsewhere."""
    checker = 0.5 + 0.4 * (28 * x).sin() * (28 * y).sin() + 0.1 * (3 * x).sin()
    return torch.stack([torch.where(y < 0, torch.full_like(x, sky), checker) for sky in (0.4, 0.6, 0.9)])


class Camera:
    def __init__(self, index, width=WIDTH, height=HEIGHT):
        self.uid, self.image_width, self.image_height = index, width, height
        self.tangents = 0.5, 0.5 * height / width
        eye = torch.tensor([0.06 * math.cos(2.0 * index), 0.06 * math.sin(2.0 * index), -DEPTH])
        pose, projection = torch.eye(4), torch.zeros(4, 4)
        pose[3, :3] = -eye
        projection[[0, 1, 2, 2], [0, 1, 2, 3]] = torch.tensor([1 / self.tangents[0], 1 / self.tangents[1], 1, 1])
        self.world_view_transform, self.full_proj_transform = pose.to(DEVICE), (pose @ projection).to(DEVICE)
        self.camera_center = eye.to(DEVICE)
        x, y = ((torch.arange(size) + 0.5 - size / 2) * DEPTH / width for size in (width, height))
        self.original_image = compute_wall_texture(*torch.broadcast_tensors(x + eye[0], y[:, None] + eye[1])).to(DEVICE)
        self.alpha_mask = None


class Scene:
    cameras_extent = np.float64(4.0)  # a numpy scalar makes weights-only torch.load reject the checkpoint

    def __init__(self, model, columns=20, **size):
        self.cameras = [Camera(index, **size) for index in range(5)]
        coordinates = (torch.arange(columns) + 0.5) * 2.4 / columns - 1.2
        points = F.pad(torch.cartesian_prod(coordinates, coordinates[coordinates.abs() < 0.95]), (0, 1))
        points[:, 2] = 0.01 * torch.rand(len(points), generator=torch.Generator().manual_seed(0))
        model.create_from_pcd(points.to(DEVICE), self.cameras_extent)

    def getTrainCameras(self):
        return self.cameras


def save_model(model, options):
    if options.model_path:
        tensors = {name: getattr(model, name).detach() for name in ATTRIBUTES.values()}
        torch.save(tensors, os.path.join(options.model_path, "model.pt"))


def save_checkpoint(model, options, step):
    if step in options.checkpoint_iterations:
        torch.save((model.capture(), step), os.path.join(options.model_path, f"chkpnt{step}.pth"))


def prepare_steps(model, options):
    """Restore `start_checkpoint`, if set, and return the remaining steps."""
    completed_steps = 0
    if options.start_checkpoint:
        model_state, completed_steps = torch.load(options.start_checkpoint)
        model.restore(model_state, options)
    return range(completed_steps + 1, options.iterations + 1)


def pick_camera(scene, step):
    """Deterministic in `step`, so that a resumed run sees the same views; only random backgrounds use the RNG."""
    return scene.cameras[step * 3 % len(scene.cameras)]


def pick_background(options):
    if options.random_background:
        return torch.rand(3, device=DEVICE)
    return torch.full((3,), float(options.white_background), device=DEVICE)


def is_densification_step(options, step):
    return options.densify_from_iter < step < options.densify_until_iter and step % options.densification_interval == 0


def is_opacity_reset_step(options, step):
    return step < options.densify_until_iter and step % options.opacity_reset_interval == 0


def rasterize_model(camera, model, background, inputs=(), **variant):
    """Return the screen-space positions that receive the gradient, followed by the rasterizer's outputs."""
    from diff_gaussian_rasterization import GaussianRasterizationSettings, GaussianRasterizer

    settings = GaussianRasterizationSettings(
        image_height=camera.image_height, image_width=camera.image_width, bg=background, scale_modifier=1.0,
        tanfovx=camera.tangents[0], tanfovy=camera.tangents[1], campos=camera.camera_center,
        viewmatrix=camera.world_view_transform, projmatrix=camera.full_proj_transform,
        sh_degree=model.active_sh_degree, prefiltered=False, debug=False, **variant,
    )  # fmt: skip
    screen = torch.zeros_like(model._xyz, requires_grad=True, device=DEVICE)
    tensors = {"opacities": model._opacity.sigmoid(), "scales": model._scaling.exp()}
    tensors.update({"shs": torch.cat([model._features_dc, model._features_rest], 1), **dict(inputs)})
    rasterizer = GaussianRasterizer(raster_settings=settings)
    return (screen, *rasterizer(means3D=model._xyz, means2D=screen, rotations=F.normalize(model._rotation), **tensors))


class Model:
    """Replaces its parameters on every resize, and resizes only Adam's two moments and `STATISTICS` with them."""

    STATISTICS = "xyz_gradient_accum", "denom", "max_radii2D"

    def create_from_pcd(self, points, extent):
        from simple_knn._C import distCUDA2

        count = len(points)
        self.spatial_lr_scale, self.active_sh_degree, self.max_sh_degree = extent, 1, 1
        log_scales = (0.6 * distCUDA2(points).sqrt()).log()[:, None] + points.new_tensor([0, -0.1, -0.3])
        rotations = F.pad(torch.ones(count, 1), (0, 3))
        values = points, torch.zeros(count, 1, 3), torch.zeros(count, 3, 3), torch.ones(count, 1), log_scales, rotations
        for attribute, value in zip(ATTRIBUTES.values(), values):
            setattr(self, attribute, torch.nn.Parameter(value.to(DEVICE)))

    def make_optimizer(self, groups):
        return torch.optim.Adam(groups, lr=0.0, eps=1e-15)

    def training_setup(self, training_args):
        groups = [
            {"params": [getattr(self, ATTRIBUTES[name])], "lr": lr, "name": name} for name, lr in LEARNING_RATES.items()
        ]
        self.optimizer = self.make_optimizer(groups)
        self.clear_statistics()

    def clear_statistics(self):
        for name in self.STATISTICS:
            setattr(self, name, torch.zeros(len(self._xyz), 1, device=DEVICE))

    def get_rows(self, rows=slice(None)):
        return [getattr(self, attribute)[rows] for attribute in ATTRIBUTES.values()]

    def capture(self):
        statistics = (getattr(self, name) for name in Model.STATISTICS)
        parameters = (getattr(self, attribute) for attribute in ATTRIBUTES.values())
        return (self.active_sh_degree, *parameters, *statistics, self.optimizer.state_dict(), self.spatial_lr_scale)

    def restore(self, model_args, training_args):
        self.active_sh_degree, *tensors, optimizer_state, self.spatial_lr_scale = model_args
        assert len(model_args) == 12
        vars(self).update(zip(ATTRIBUTES.values(), tensors))
        self.training_setup(training_args)
        vars(self).update(zip(Model.STATISTICS, tensors[6:]))
        self.optimizer.load_state_dict(optimizer_state)

    def rebuild_groups(self, new_value, new_moment, names=ATTRIBUTES):
        for group in (group for group in self.optimizer.param_groups if group["name"] in names):
            (old,) = group["params"]
            state = self.optimizer.state.pop(old, None)
            group["params"] = [torch.nn.Parameter(new_value(group["name"], old.detach()))]
            setattr(self, ATTRIBUTES[group["name"]], group["params"][0])
            if state:
                moments = {key: new_moment(group["name"], state[key]) for key in MOMENT_KEYS}
                self.optimizer.state[group["params"][0]] = {**state, **moments}

    def append_rows(self, values):
        new = dict(zip(ATTRIBUTES, values))
        self.rebuild_groups(
            lambda name, old: torch.cat([old, new[name]]), lambda name, old: torch.cat([old, 0 * new[name]])
        )

    def densification_postfix(
        self, new_xyz, new_features_dc, new_features_rest, new_opacities, new_scaling, new_rotation
    ):
        self.append_rows([new_xyz, new_features_dc, new_features_rest, new_opacities, new_scaling, new_rotation])
        self.clear_statistics()

    def remove_rows(self, mask, buffers):
        self.rebuild_groups(lambda _, old: old[~mask], lambda _, old: old[~mask])
        for name in buffers:
            setattr(self, name, getattr(self, name)[~mask])

    def prune_points(self, mask):
        self.remove_rows(mask, self.STATISTICS)

    def reset_opacity(self):
        self.rebuild_groups(lambda _, old: old.clamp(max=-2), lambda _, old: 0 * old, names=["opacity"])

    def accumulate_gradients(self, screen, visible, weights=1.0):
        weights = weights * torch.zeros_like(self.denom).index_put_((visible.view(-1),), self.denom.new_ones(()))
        self.xyz_gradient_accum += weights * screen.grad[:, :2].norm(dim=1, keepdim=True)
        self.denom += weights

    def add_densification_stats(self, viewspace_point_tensor, update_filter):
        self.accumulate_gradients(viewspace_point_tensor, update_filter)

    def compute_mean(self, statistic):
        return (statistic / self.denom).nan_to_num(0)

    def exceeds_threshold(self, scores, threshold):
        return F.pad(scores[:, 0], (0, len(self._xyz) - len(scores))) >= threshold

    def is_large(self, extent):
        return self._scaling.exp().amax(1) > 0.015 * extent

    def get_extra_columns(self, rows):
        return []

    def clone_rows(self, selected, extent):
        rows = (selected & ~self.is_large(extent)).nonzero()[:, 0]
        self.densification_postfix(*self.get_rows(rows), *self.get_extra_columns(rows))

    def split_rows(self, selected, extent):
        selected = selected & self.is_large(extent)
        rows = selected.nonzero()[:, 0].repeat(2)
        children = self.get_rows(rows)
        # Fixed instead of random offsets, so that a resumed run is bitwise reproducible.
        signs = torch.tensor([1.0, -1.0], device=DEVICE).repeat_interleave(len(rows) // 2)[:, None]
        children[0], children[4] = children[0] + 0.5 * signs * children[4].exp(), children[4] - math.log(1.6)
        self.densification_postfix(*children, *self.get_extra_columns(rows))
        self.prune_points(F.pad(selected, (0, len(rows))))

    def densify_and_clone(self, grads, grad_threshold, scene_extent):
        self.clone_rows(self.exceeds_threshold(grads, grad_threshold), scene_extent)

    def densify_and_split(self, grads, grad_threshold, scene_extent, N=2):
        self.split_rows(self.exceeds_threshold(grads, grad_threshold), scene_extent)

    def apply_density_control(self, min_opacity, *selection):
        self.densify_and_clone(*selection)
        self.densify_and_split(*selection)
        self.prune_points(self._opacity[:, 0].sigmoid() < min_opacity)

    def densify_and_prune(self, max_grad, min_opacity, extent, max_screen_size):
        self.apply_density_control(min_opacity, self.compute_mean(self.xyz_gradient_accum), max_grad, extent)
