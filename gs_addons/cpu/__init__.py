"""CPU rasterizer with the interface of diff_gaussian_rasterization. Requires the `train` extra."""
