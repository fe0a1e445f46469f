"""Use `with_hooks` in a loop with no model class or renderer. The loss moves the Gaussians onto a unit sphere."""

import torch

import gs_addons as ga

ITERATIONS = 300

torch.manual_seed(0)
means = torch.randn(4000, 3, requires_grad=True)
log_scales = torch.full((4000, 3), -2.0, requires_grad=True)
quaternions = torch.randn(4000, 4, requires_grad=True)
opacity_logits = torch.zeros(4000, requires_grad=True)
groups = [
    {"name": "means", "params": [means], "lr": 0.02},
    {"name": "scaling", "params": [log_scales], "lr": 0.005},
    {"name": "rotation", "params": [quaternions], "lr": 0.001},
    {"name": "opacity", "params": [opacity_logits], "lr": 0.05},
]

add_denoising = ga.with_hooks(ga.MomentumSGLD(), ga.CoherenceSplitter(), iterations=ITERATIONS, names={"xyz": "means"})
optimizer = add_denoising(torch.optim.Adam(groups, eps=1e-15))
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.995)

for _ in range(ITERATIONS):
    loss = (means.norm(dim=1) - 1).square().mean() + 0.01 * log_scales.exp().mean()
    loss.backward()
    optimizer.step()  # hooks may add Gaussians here; the parameter tensors are resized in place
    optimizer.zero_grad()
    scheduler.step()

print(f"{len(means)} Gaussians, loss {loss.item():.4f}")
