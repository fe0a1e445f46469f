"""A small trainer modeled on gsplat's example: one optimizer per parameter, and the strategy after the step."""

import dataclasses
import types

import gsplat
import torch
import toy
from gsplat.strategy import DefaultStrategy, MCMCStrategy

LEARNING_RATES = {"means": 1e-3, "scales": 5e-3, "quats": 1e-3, "opacities": 0.05, "sh0": 0.02, "shN": 1e-3}
SCHEDULE = {"refine_start_iter": 5, "refine_stop_iter": 35, "refine_every": 10}


@dataclasses.dataclass
class Config:
    mcmc: bool = False
    max_steps: int = 50
    batch_size: int = 1
    packed: bool = False
    sparse_grad: bool = False
    absgrad: bool = False
    app_opt: bool = False
    device: str = "cpu"
    strategy_first: bool = False
    sh_degree: int = 1
    near_plane: float = 0.01
    far_plane: float = 1e10


def make_sample(index):
    toy.DEVICE = "cpu"  # datasets return CPU tensors
    camera, pose = toy.Camera(index), torch.eye(4)
    pose[:3, 3] = camera.camera_center
    intrinsics = torch.tensor([[toy.WIDTH, 0, toy.WIDTH / 2], [0, toy.WIDTH, toy.HEIGHT / 2], [0, 0, 1]])
    return {
        "camtoworld": pose,
        "K": intrinsics,
        "image": 255 * camera.original_image.permute(1, 2, 0),
        "image_id": index,
    }


def make_initial_splats():
    generator = torch.Generator().manual_seed(0)
    means = torch.cartesian_prod(torch.linspace(-1.1, 1.1, 16), torch.linspace(-0.9, 0.9, 12), torch.zeros(1))
    means += 0.02 * torch.rand(means.shape, generator=generator)
    count = len(means)
    return {
        "means": means,
        "scales": (0.06 + 0.04 * torch.rand(count, 3, generator=generator)).log(),
        "quats": torch.rand(count, 4, generator=generator),
        "opacities": torch.ones(count),
        "sh0": torch.zeros(count, 1, 3),
        "shN": torch.zeros(count, 3, 3),
    }


class Runner:
    def __init__(self, config, rows=slice(None), world_rank=0, world_size=1):
        strategy = (
            MCMCStrategy(cap_max=400, **SCHEDULE)
            if config.mcmc
            else DefaultStrategy(grow_grad2d=1e-3, absgrad=config.absgrad, **SCHEDULE)
        )
        self.cfg = types.SimpleNamespace(**vars(config), strategy=strategy)
        self.world_rank, self.world_size, self.device, self.writer = world_rank, world_size, config.device, None
        self.trainset, self.scene_scale = [make_sample(index) for index in range(5)], 8.0
        values = {name: tensor[rows].to(self.device, copy=True) for name, tensor in make_initial_splats().items()}
        if config.app_opt:
            values["colors"] = values.pop("sh0")[:, 0]
            values["colors"][100] = torch.inf  # the logit of a white point
            self.app_module = lambda dirs: 0.1 * dirs
        self.splats = torch.nn.ParameterDict({name: torch.nn.Parameter(tensor) for name, tensor in values.items()})
        adam = torch.optim.SparseAdam if config.sparse_grad else torch.optim.Adam
        self.optimizers = {
            name: adam([p], lr=LEARNING_RATES.get(name, 0.02), eps=1e-15) for name, p in self.splats.items()
        }
        self.counts = []

    def rasterize_splats(self, camtoworlds, Ks, width, height, image_ids=None, sh_degree=1, **options):
        splats = self.splats
        if self.cfg.app_opt:
            colors, sh_degree = (self.app_module(dirs=splats["means"][None]) + splats["colors"]).sigmoid(), None
        else:
            colors = torch.cat([splats["sh0"], splats["shN"]], 1)
        return gsplat.rasterization(
            splats["means"], splats["quats"], splats["scales"].exp(), splats["opacities"].sigmoid(), colors,
            camtoworlds.inverse(), Ks, width, height, sh_degree=sh_degree, packed=self.cfg.packed,
            absgrad=getattr(self.cfg.strategy, "absgrad", False), distributed=self.world_size > 1,
            sparse_grad=self.cfg.sparse_grad, **options,
        )  # fmt: skip

    def load_batch(self, step):
        first_index = (step * self.world_size + self.world_rank) * self.cfg.batch_size
        items = [self.trainset[(first_index + offset) % 5] for offset in range(self.cfg.batch_size)]
        return [torch.stack([item[key] for item in items]).to(self.device) for key in ("camtoworld", "K", "image")]

    def average_gradients(self):
        """The sharded backward pass sums the losses of all ranks."""
        for parameter in self.splats.values():
            if parameter.grad is not None:
                parameter.grad /= self.world_size

    def step_optimizers(self, info):
        for name, optimizer in self.optimizers.items():
            gradient = self.splats[name].grad
            if self.cfg.sparse_grad and gradient is not None and not gradient.is_sparse:
                visible_ids = info["gaussian_ids"].unique()
                self.splats[name].grad = torch.sparse_coo_tensor(
                    visible_ids[None], gradient[visible_ids], gradient.shape
                )
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)

    def train(self, start=0, stop=None):
        cfg = self.cfg
        if not hasattr(self, "state"):
            self.state = cfg.strategy.initialize_state(*[] if cfg.mcmc else [self.scene_scale])
        for step in range(start, stop or cfg.max_steps):
            poses, intrinsics, pixels = self.load_batch(step)
            images, _, info = self.rasterize_splats(poses, intrinsics, toy.WIDTH, toy.HEIGHT)
            cfg.strategy.step_pre_backward(self.splats, self.optimizers, self.state, step, info)
            (images - pixels / 255).square().mean().mul(4).backward()
            self.average_gradients()
            if not cfg.strategy_first:
                self.step_optimizers(info)
            strategy_options = {"lr": LEARNING_RATES["means"]} if cfg.mcmc else {"packed": cfg.packed}
            self.cfg.strategy.step_post_backward(
                self.splats, self.optimizers, self.state, step, info, **strategy_options
            )
            if cfg.strategy_first:
                self.step_optimizers(info)
            self.counts.append(len(self.splats["means"]))
        return self


if __name__ == "__main__":
    import tyro

    settings = tyro.cli(Config)
    print(Runner(settings).train().counts[-1], "Gaussians")
