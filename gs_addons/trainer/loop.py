"""The training loop."""

import time
from pathlib import Path
from typing import Any, Dict, List, Mapping, Optional, Sequence

import torch
from torch import Tensor

from ..core.hook import Hook
from ..datasets.views import Scene, View, sample_evenly
from ..hooks.kernel_fusion import KernelFusion
from ..hosts.attachment import attach
from ..ops import photometric_loss
from .mcmc_model import McmcGaussians
from .model import MIN_OPACITY, ClassicGaussians, Gaussians, create_initial_values
from .rendering import RenderOutput, render_model
from .settings import TrainerConfig

_INITIAL_BUDGET_FRACTION = 0.25  # the remainder of the budget is reserved for densification
_HISTORY_POINTS = 200
_TRANSPARENCY_SAMPLE_SIZE = 20


def select_view(views: Sequence[View], iteration: int, seed: int) -> View:
    """Shuffle the views once per epoch. The order depends only on `seed`, so a resumed run reproduces it."""
    epoch, index = divmod(iteration - 1, len(views))
    generator = torch.Generator().manual_seed(seed * 1_000_003 + epoch)
    return views[int(torch.randperm(len(views), generator=generator)[index])]


def assign_random_backgrounds(views: Sequence[View]) -> List[View]:
    """On a fixed black background, black Gaussians would get zero importance scores."""
    colors = torch.rand(len(views), 3, generator=torch.Generator().manual_seed(0))
    return [view.replace_background(color) for view, color in zip(views, colors)]


class Trainer:
    """One training run, advanced by `step`. `scene` must already be on `device`."""

    def __init__(
        self,
        scene: Scene,
        settings: TrainerConfig,
        device: torch.device,
        checkpoint: Optional[Dict[str, Any]] = None,
        hooks: Optional[Sequence[Hook]] = None,
        output_directory: Optional[Path] = None,
    ) -> None:
        hooks = settings.create_hooks() if hooks is None else hooks
        self.settings = settings
        self.views = self._get_train_views(scene)
        self.schedule, self.randomizes_background = settings.schedule, self._should_randomize_background()
        self.model = self._create_model(scene, device, checkpoint and checkpoint["parameters"])
        if device.type == "cuda" and any(isinstance(hook, KernelFusion) and hook.adam for hook in hooks):
            for group in self.model.optimizer.param_groups:
                group["fused"] = False  # KernelFusion replaces only the plain step
        self.iteration, self.seconds = 0, 0.0
        self.count_history: List[List[int]] = [[0, len(self.model)]]  # [iteration, Gaussian count] pairs
        self.peak_count = len(self.model)
        if checkpoint:
            self._restore_checkpoint(checkpoint)
        self.addons = attach(
            self.model,
            hooks,
            opt=settings,
            views=assign_random_backgrounds(self.views) if self.randomizes_background else self.views,
            render=lambda view: render_model(self.model, view).image,
            max_gaussians=settings.max_gaussians,
            final_gaussians=settings.final_gaussians,
            delegate_noise=settings.densify == "mcmc",
            seed=settings.seed,
            output_directory=output_directory,
        )

    def _get_train_views(self, scene: Scene) -> Sequence[View]:
        return scene.views if self.settings.all_views else scene.train_views

    def _should_randomize_background(self) -> bool:
        """Random backgrounds force transparent pixels to be learned as empty space."""
        return any(view.has_transparency for view in sample_evenly(self.views, _TRANSPARENCY_SAMPLE_SIZE))

    def _create_model(self, scene: Scene, device: torch.device, values: Optional[Mapping[str, Tensor]]) -> Gaussians:
        model_class = McmcGaussians if self.settings.densify == "mcmc" else ClassicGaussians
        return model_class(values or self._create_initial_values(scene), scene.extent, device, self.settings.seed)

    def _create_initial_values(self, scene: Scene) -> Dict[str, Tensor]:
        settings = self.settings
        rows = torch.arange(len(scene.points))
        if settings.max_gaussians is not None:
            shuffled = torch.randperm(len(rows), generator=torch.Generator().manual_seed(settings.seed))
            rows = shuffled[: max(1, int(_INITIAL_BUDGET_FRACTION * settings.max_gaussians))].sort().values
        overrides = {"opacity": 0.5, "size": 0.1} if settings.densify == "mcmc" else {}
        return create_initial_values(scene.points[rows], scene.colors[rows], settings.sh_degree, **overrides)

    def step(self) -> Tensor:
        """Train on one view and return its loss."""
        start_time = time.perf_counter()
        settings, model = self.settings, self.model
        self.iteration = iteration = self.iteration + 1
        position_lr = self._update_schedules()
        view = select_view(self.views, iteration, settings.seed)
        if self.randomizes_background and view.has_transparency:
            generator = torch.Generator().manual_seed(settings.seed + iteration)
            view = view.replace_background(torch.rand(3, generator=generator))
        rendered, target = render_model(model, view), view.original_image
        loss = photometric_loss(rendered.image, target, view.alpha_mask)
        (loss + model.compute_regularization() if isinstance(model, McmcGaussians) else loss).backward()
        self.addons.after_backward(iteration, view, rendered.image, target)
        with torch.no_grad():
            if iteration < self.schedule.growth_end:
                self._densify_model(rendered)
            self.peak_count = max(self.peak_count, len(model))
            model.optimizer.step()
            model.optimizer.zero_grad(set_to_none=True)
            if isinstance(model, McmcGaussians) and not self.addons.adds_noise:
                model.add_noise(settings.noise_lr * position_lr, ((settings.seed % 2**20 + 1) << 32) + iteration)
        self.addons.after_step(iteration)
        self.peak_count = max(self.peak_count, len(model))
        if iteration % max(1, settings.iterations // _HISTORY_POINTS) == 0:
            self.count_history.append([iteration, len(model)])
        self.seconds += time.perf_counter() - start_time
        return loss.detach()

    def _update_schedules(self) -> float:
        """Update the active SH degree and the position learning rate, and return the latter."""
        self.model.active_sh_degree = min(self.model.max_sh_degree, self.iteration // self.settings.sh_interval)
        return self.model.update_learning_rate(self.iteration / self.settings.iterations)

    def _densify_model(self, rendered: RenderOutput) -> None:
        model, settings, iteration = self.model, self.settings, self.iteration
        is_densification_step = iteration in self.schedule.densifications
        if isinstance(model, ClassicGaussians):
            model.add_densification_stats(rendered.screen_points, rendered.radii)
            if is_densification_step:
                model.densify_and_prune(settings.densify_grad_threshold, iteration > settings.opacity_reset_interval)
            if iteration % settings.opacity_reset_interval == 0:
                model.reset_opacity()
        elif isinstance(model, McmcGaussians) and is_densification_step:
            model.relocate_gs(dead_mask=model.opacities[:, 0] <= MIN_OPACITY)
            model.add_new_gs(cap_max=settings.cap_max)

    def build_checkpoint(self) -> Dict[str, Any]:
        """Return the plain tensors and numbers needed to resume the run exactly."""
        model = self.model
        return {
            "parameters": {name: parameter.detach() for name, parameter in model.parameters.items()},
            "optimizer": model.optimizer.state_dict(),
            "statistics": [model.xyz_gradient_accum, model.denom],
            "generator": {model.generator.device.type: model.generator.get_state()},
            "progress": [self.iteration, self.seconds, self.peak_count, self.count_history],
        }

    def _restore_checkpoint(self, checkpoint: Dict[str, Any]) -> None:
        model = self.model
        model.optimizer.load_state_dict(checkpoint["optimizer"])
        model.xyz_gradient_accum.copy_(checkpoint["statistics"][0])
        model.denom.copy_(checkpoint["statistics"][1])
        if model.generator.device.type in checkpoint["generator"]:
            model.generator.set_state(checkpoint["generator"][model.generator.device.type])
        self.iteration, self.seconds, self.peak_count, self.count_history = checkpoint["progress"]
        self._update_schedules()
