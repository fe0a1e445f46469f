"""CUDA kernels: sources, compiled PTX, and launchers with the same signatures as the PyTorch fallbacks."""
