"""CPU emulation of CUDA and of the rasterizer extensions, installed by `run --cpu`. Requires the `cpu` extra."""
