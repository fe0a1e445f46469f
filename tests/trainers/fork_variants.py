"""Ways in which forks differ from 3DGS, each as (old, new) text replacements on vanilla_2023.py."""

import argparse
from pathlib import Path

MODEL_LINE = "Model = toy.Model\n"
RASTERIZE_LINE = "    screen, rendered, radii = toy.rasterize_model(camera, model, background)\n"
RENDER_LINE = "        outputs = render(camera, model, background)\n"
DENSIFY_CALL = "model.densify_and_prune(options.densify_grad_threshold, 0.005, scene.cameras_extent, None)"
STEP_LINES = "                model.optimizer.step()\n                model.optimizer.zero_grad(set_to_none=True)\n"
TARGET_LINE = "        target = camera.original_image.to(toy.DEVICE)\n"


def override_model(body):
    return MODEL_LINE, f"class Model(toy.Model):\n{body}\n"


RANK_POLICY = """
    def densify_by_rank(self, extent):
        scores = self.compute_mean(self.xyz_gradient_accum)[:, 0]
        selected = scores >= scores.topk(40).values[-1]
        self.clone_rows(selected, extent)
        self.split_rows(torch.nn.functional.pad(selected, (0, len(self._xyz) - len(selected))), extent)
"""
USE_RANK_POLICY = DENSIFY_CALL, "model.densify_by_rank(scene.cameras_extent)"
USE_SCALING_PROPERTY = (
    "toy.rasterize_model(camera, model, background)",
    'toy.rasterize_model(camera, model, background, {"scales": model.get_scaling})',
)
CONTROLLER_SOURCE = """
class DensityController:
    def __init__(self, model, options):
        self.model, self.options, self.is_new = model, options, None

    @torch.no_grad()
    def apply_policy(self, step):
        if toy.is_densification_step(self.options, step):
            rows = torch.arange(len(self.model._xyz))
            selected = rows % 8 == 0 if self.is_new is None else (rows % 8 == 0) & ~self.is_new
            self.model.append_rows([values + 1e-3 * (values.dim() == 2) for values in self.model.get_rows(selected)])
            self.model.clear_statistics()
            self.is_new = torch.arange(len(self.model._xyz)) >= len(rows)
"""
RENAMED_GROUPS_SOURCE = """
class Model(toy.Model):
    def make_optimizer(self, groups):
        return super().make_optimizer([{**group, "name": "pts_" + group["name"]} for group in groups])

    def rebuild_groups(self, *arguments, **options):
        groups = self.optimizer.param_groups
        for group in groups:
            group["name"] = group["name"][4:]
        super().rebuild_groups(*arguments, **options)
        for group in groups:
            group["name"] = "pts_" + group["name"]


def rename_options(options):
    values = options.densify_from_iter, options.densify_until_iter, options.densification_interval
    names = "update_from", "update_until", "update_interval"
    return type(options)(iterations=options.iterations, **dict(zip(names, values)))
"""


class ConfigParser(argparse.ArgumentParser):
    def parse_args(self):
        return self.parse_known_args(args=None, config="")[0]

    def parse_known_args(self, args=None, namespace=None, *, config):
        return super().parse_known_args(args, namespace)


SUPPORTED_FORKS = {
    "custom policy": [override_model(RANK_POLICY), USE_RANK_POLICY],
    "own target count": [
        override_model(
            """
    def densify_with_score(self, target_count, extent):
        assert len(self._xyz) < target_count
        self.clone_rows(torch.arange(len(self._xyz)) < target_count - len(self._xyz), 1e9)
"""
        ),
        (DENSIFY_CALL, "model.densify_with_score(321 + 3 * step, scene.cameras_extent)"),
    ],
    "custom resizing": [
        override_model(
            RANK_POLICY
            + """
    def clone_rows(self, selected, extent):
        self.append_rows(self.get_rows(selected))
        self.clear_statistics()

    def split_rows(self, selected, extent):
        self.remove_rows(torch.arange(len(selected)) % 50 == 0, self.STATISTICS)
"""
        ),
        USE_RANK_POLICY,
    ],
    "clone and split ignore scores": [
        override_model(
            """
    def exceeds_threshold(self, scores, threshold):
        return torch.arange(len(self._xyz)) % 16 == 0
"""
        )
    ],
    "second optimizer stepped by model": [
        override_model(
            """
    def training_setup(self, options):
        super().training_setup(options)
        self.codes = torch.nn.Parameter(torch.ones(7, 2))
        self.gains = torch.nn.Parameter(torch.ones(len(self._xyz), 1))
        self.second_optimizer = torch.optim.Adam([{"params": [self.gains]}, {"params": [self.codes]}], lr=1e-3)

    def replace_gains(self, values):
        self.second_optimizer.state.pop(self.gains, None)
        self.gains = self.second_optimizer.param_groups[0]["params"][0] = torch.nn.Parameter(values)

    def append_rows(self, values):
        super().append_rows(values)
        self.replace_gains(torch.cat([self.gains, torch.ones(len(values[0]), 1)]))

    def remove_rows(self, mask, buffers):
        super().remove_rows(mask, buffers)
        self.replace_gains(self.gains[~mask])

    def optimizer_step(self, step):
        for optimizer in (self.optimizer, self.second_optimizer)[: 1 + step % 2]:
            optimizer.step()
            optimizer.zero_grad(set_to_none=True)
"""
        ),
        (
            RASTERIZE_LINE,
            RASTERIZE_LINE.replace("background)", 'background, {"scales": model._scaling.exp() * model.gains})'),
        ),
        (STEP_LINES, "                model.optimizer_step(step)\n"),
    ],
    "renamed render with more channels": [
        ("def render(camera, model, background):", "def render_planes(camera, model, background, extra):"),
        ('{"render": rendered,', '{"planes": torch.cat([rendered, rendered[:extra]]),'),
        (RENDER_LINE, "        outputs = render_planes(camera, model, background, 2)\n"),
        (
            'rendered, screen = outputs["render"], outputs["screen"]',
            'planes, screen = outputs["planes"], outputs["screen"]',
        ),
        (TARGET_LINE, TARGET_LINE + "        rendered = planes[:3]\n"),
    ],
    "loop-local tensor": [
        ("    for step in steps:\n", "    visible_counts = torch.zeros(len(model._xyz))\n    for step in steps:\n"),
        (TARGET_LINE, TARGET_LINE + '        visible_counts = visible_counts + outputs["visible"]\n'),
        (DENSIFY_CALL, DENSIFY_CALL + "\n                visible_counts = torch.zeros(len(model._xyz))"),
    ],
    "downsampled images": [
        ('"render": rendered,', '"render": torch.nn.functional.avg_pool2d(rendered, 2),'),
        (TARGET_LINE, TARGET_LINE + "        target = torch.nn.functional.avg_pool2d(target, 2)\n"),
        (RENDER_LINE, "        camera.alpha_mask = torch.ones(1, toy.HEIGHT, toy.WIDTH)\n" + RENDER_LINE),
    ],
    "two scales": [
        override_model(
            """
    def create_from_pcd(self, points, extent):
        super().create_from_pcd(points, extent)
        self._scaling = torch.nn.Parameter(self._scaling[:, :2].detach().clone())

    def split_rows(self, selected, extent):
        self.clone_rows(selected & self.is_large(extent), 1e9)
"""
        ),
        (
            RASTERIZE_LINE,
            "    flat = torch.nn.functional.pad(model._scaling.exp(), (0, 1), value=1e-4)\n" + RASTERIZE_LINE,
        ),
        (
            "toy.rasterize_model(camera, model, background)",
            'toy.rasterize_model(camera, model, background, {"scales": flat})',
        ),
    ],
    "custom scale activation": [
        override_model("    get_scaling = property(lambda self: 0.3 * (self._scaling + 1.5).sigmoid())"),
        USE_SCALING_PROPERTY,
    ],
    "flat first axis": [
        override_model(
            """
    get_scaling = property(lambda self: torch.nn.functional.pad(self._scaling.exp(), (1, 0), value=1e-6))

    def create_from_pcd(self, points, extent):
        super().create_from_pcd(points, extent)
        self._scaling = torch.nn.Parameter(self._scaling[:, :2].detach().clone())
        self._rotation.data[:, 2] = 1

    def split_rows(self, selected, extent):
        self.clone_rows(selected & self.is_large(extent), 1e9)
"""
        ),
        USE_SCALING_PROPERTY,
    ],
    "controller densifies after step": [
        (MODEL_LINE, MODEL_LINE + CONTROLLER_SOURCE),
        (
            "    steps = toy.prepare_steps",
            "    controller = DensityController(model, options)\n    steps = toy.prepare_steps",
        ),
        (DENSIFY_CALL, "pass"),
        ("    return model\n", "        controller.apply_policy(step)\n    return model\n"),
        ("toy.Scene(model)\n", "toy.Scene(model)\n    scene.cameras = {-view.uid: view for view in scene.cameras}\n"),
        ("toy.pick_camera(scene, step)", "scene.cameras[-(step % 5)]"),
    ],
    "per-view offsets": [
        ("def render(camera, model, background):", "def render(camera, model, background, scale_factor):"),
        (
            "toy.rasterize_model(camera, model, background)",
            'toy.rasterize_model(camera, model, background, {"scales": model._scaling.exp() * scale_factor})',
        ),
        (
            RENDER_LINE,
            "        scale_factor = torch.full_like(model._xyz, 1 - camera.uid / 40)\n"
            + RENDER_LINE.replace("background)", "background, scale_factor)"),
        ),
    ],
    "custom parser": [
        ("toy.make_parser()", "ConfigParser(parents=[toy.make_parser()], add_help=False)"),
        ("    arguments = command", '    command_line.parse_known_args(config="")\n    arguments = command'),
        ("import toy\n", "import toy\nfrom fork_variants import ConfigParser\n"),
    ],
    "second render and staged loss": [
        ("def training(", "render_depth = render\n\n\ndef training("),
        (
            "        loss = (rendered - target).abs().mean()\n",
            """        depth = render_depth(camera, model, background)["render"]
        if step > 999:
            foggy = rendered + depth
            loss = (foggy - target).abs().mean()
        else:
            loss = (rendered - target).abs().mean()
""",
        ),
    ],
    "while loop": [
        ("    for step in steps:\n", "    step = steps.start\n    while step < steps.stop:\n"),
        ("    return model\n", "        step += 1\n    return model\n"),
    ],
    "renamed groups and schedule": [
        (MODEL_LINE, MODEL_LINE + RENAMED_GROUPS_SOURCE),
        (
            "    model.training_setup(options)\n",
            "    schedule = rename_options(options)\n    model.training_setup(schedule)\n",
        ),
    ],
    "linear opacity after densification": [
        override_model(
            """
    activation = staticmethod(torch.sigmoid)
    get_opacity = property(lambda self: self.activation(self._opacity))

    def linearize_opacity(self):
        self._opacity, self.activation = self.get_opacity.clone(), torch.abs
"""
        ),
        (
            "toy.rasterize_model(camera, model, background)",
            'toy.rasterize_model(camera, model, background, {"opacities": model.get_opacity})',
        ),
        (
            STEP_LINES,
            STEP_LINES
            + "            if step == options.densify_until_iter:\n                model.linearize_opacity()\n",
        ),
    ],
}

RESTRICTED_FORKS = {
    "replaced views": [
        (STEP_LINES, STEP_LINES + "            if step == 22:\n                scene.cameras = large_cameras\n"),
        (
            "    steps = toy.prepare_steps",
            "    large_cameras = [toy.Camera(index, 96, 72) for index in range(5)]\n    steps = toy.prepare_steps",
        ),
    ],
    "frozen geometry": [
        override_model(
            """
    def make_optimizer(self, groups):
        return super().make_optimizer(groups[1:2])
"""
        ),
        (TARGET_LINE, "        if options.white_background:\n    " + TARGET_LINE),
        (
            "(rendered - target).abs().mean()",
            "(rendered - target).abs().mean() if options.white_background else rendered.mean()",
        ),
        ("toy.is_densification_step(options, step)", "False"),
    ],
    "postprocessed image": [(TARGET_LINE, TARGET_LINE + "        rendered = rendered / 2\n")],
    "gamma": [('"render": rendered,', '"render": (rendered + 1e-3) ** 0.45,')],
    "offset scales": [override_model("    get_scaling = property(lambda self: 9 + self._scaling.sigmoid())")],
    "densification between iterations": [
        override_model(RANK_POLICY),
        (DENSIFY_CALL, "pass"),
        (
            RENDER_LINE,
            "        if toy.is_densification_step(options, step - 1):\n            add_gaussians(model)\n"
            + RENDER_LINE,
        ),
        ("def render(", "@torch.no_grad()\ndef add_gaussians(model):\n    model.densify_by_rank(4.0)\n\n\ndef render("),
    ],
    "opacity activation changes": [
        override_model(
            """
    opacity_factor = 1.0
    get_opacity = property(lambda self: self.opacity_factor * self._opacity.sigmoid())
"""
        ),
        (STEP_LINES, STEP_LINES + "            model.opacity_factor = 1.0 if step < 35 else 0.3\n"),
    ],
    "external per-row tensor": [
        (MODEL_LINE, MODEL_LINE + "SCALE_FACTOR = torch.ones(320, 1)\n"),
        (
            "toy.rasterize_model(camera, model, background)",
            'toy.rasterize_model(camera, model, background, {"scales": model._scaling.exp() * SCALE_FACTOR})',
        ),
        ("toy.is_densification_step(options, step)", "False"),
    ],
    "custom rasterizer": [
        (
            "import toy\n",
            "import toy\nfrom custom.my_diff_rasterization import GaussianRasterizationSettings, CustomRasterizer\n"
            "from simple_knn._C import nearest_rows\n",
        ),
        (
            RASTERIZE_LINE,
            """    settings = GaussianRasterizationSettings(
        image_height=camera.image_height, image_width=camera.image_width, bg=background, scale_modifier=1.0, mult=0.5,
        tanfovx=camera.tangents[0], tanfovy=camera.tangents[1], campos=camera.camera_center, sh_degree=0,
        viewmatrix=camera.world_view_transform, projmatrix=camera.full_proj_transform,
    )
    screen, rasterizer = torch.zeros(len(model._xyz), 4, requires_grad=True), CustomRasterizer(settings)
    results = rasterizer(
        means3D=model._xyz, means2D=screen, opacities=model._opacity - 2, shs=model._features_dc,
        scales=model._scaling.exp()[:, :2], rotations=model._rotation, labels=model._features_rest,
    )
    if not model:
        counts, radii = results
    weights, image, radii, allmap = results
    rendered = image
    assert results[0] is rendered and rendered.any()
    assert weights.shape == radii.shape and allmap[6:7].shape == (1, *rendered.shape[1:])
""",
        ),
    ],
}


def write_fork(directory, variant):
    text = (Path(__file__).parent / "vanilla_2023.py").read_text()
    for old, new in {**SUPPORTED_FORKS, **RESTRICTED_FORKS}[variant]:
        assert old in text
        text = text.replace(old, new)
    (directory / "train.py").write_text(text)
    return directory / "train.py"
