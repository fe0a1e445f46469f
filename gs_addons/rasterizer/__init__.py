"""A differentiable Gaussian rasterizer for NVIDIA GPUs and CPUs, with diff_gaussian_rasterization's interface."""

from .interface import GaussianRasterizationSettings, GaussianRasterizer

__all__ = ["GaussianRasterizationSettings", "GaussianRasterizer"]
