"""A custom hook with per-Gaussian state: prune the Gaussians whose opacity stays low for many iterations."""

from dataclasses import dataclass

import torch

import gs_addons as ga


@dataclass(frozen=True)
class FaintPruner(ga.Hook):
    opacity: float = 0.05
    min_faint_iterations: int = 50

    def setup(self, run):
        # One value per Gaussian. It stays aligned through splits and prunes, and is saved in checkpoints.
        run.rows.declare("faint_iterations", 0.0)

    def after_step(self, run):
        faint_iterations = run.rows["faint_iterations"]
        faint_iterations.add_(1).mul_(run.primitives.opacities < self.opacity)
        if run.iteration % self.min_faint_iterations == 0:
            return ga.Edit(prune=faint_iterations >= self.min_faint_iterations)
        return None


# A toy optimization that lowers the opacity of the 500 Gaussians with x < 0.
dimensions = {"xyz": 3, "scaling": 3, "rotation": 4, "opacity": 1}
ramp = torch.linspace(-1, 1, 1000)[:, None]
parameters = {name: ramp.repeat(1, dimension).requires_grad_() for name, dimension in dimensions.items()}
groups = [{"name": name, "params": [tensor]} for name, tensor in parameters.items()]
optimizer = ga.with_hooks(FaintPruner(), iterations=200)(torch.optim.Adam(groups, lr=0.1))
for _ in range(200):
    loss = (parameters["opacity"] - 5 * parameters["xyz"][:, :1].detach().sign()).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()

print(f"{len(parameters['xyz'])} Gaussians, loss {loss.item():.4f}")
