"""A model that consists only of optimizer parameter groups, with a quadratic loss whose minimum is at 1."""

import torch

FIELD_WIDTHS = {"xyz": 3, "scaling": 3, "rotation": 4, "opacity": 1}


def make_groups(row_count=400, device="cpu"):
    generator = torch.Generator().manual_seed(1)
    tensors = {
        name: torch.randn(row_count, width, generator=generator).to(device) for name, width in FIELD_WIDTHS.items()
    }
    return [{"params": [tensor.requires_grad_()], "lr": 0.01, "name": name} for name, tensor in tensors.items()]


def get_group_parameters(optimizer):
    return [group["params"][0] for group in optimizer.param_groups]


def compute_quadratic_loss(optimizer):
    return sum((parameter - 1).square().sum() for parameter in get_group_parameters(optimizer))


def run_optimizer_steps(optimizer, step_count, step=None):
    for _ in range(step_count):
        optimizer.zero_grad()
        compute_quadratic_loss(optimizer).backward()
        (step or optimizer.step)()
    return optimizer
