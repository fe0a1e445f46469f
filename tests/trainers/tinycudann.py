"""A minimal CPU mock of tiny-cuda-nn for Compact-3DGS: a one-level hash grid and a linear head."""

import torch

_CELL_COUNT, _FEATURE_COUNT = 4096, 8


class Encoding(torch.nn.Module):
    def __init__(self, n_input_dims, encoding_config):
        super().__init__()
        self.is_grid = encoding_config["otype"] == "HashGrid"
        self.n_output_dims = _FEATURE_COUNT if self.is_grid else n_input_dims
        self.params = torch.nn.Parameter(0.01 * torch.randn(_CELL_COUNT * _FEATURE_COUNT * self.is_grid))

    def forward(self, points):
        if not self.is_grid:
            return points
        cells = ((points.float() * 256).long() * torch.tensor([1, 61, 3721])).sum(1) % _CELL_COUNT
        return self.params.float().view(_CELL_COUNT, _FEATURE_COUNT).index_select(0, cells)


class Network(torch.nn.Module):
    def __init__(self, n_input_dims, n_output_dims, network_config):
        super().__init__()
        self.params = torch.nn.Parameter(0.3 * torch.randn(n_input_dims * n_output_dims))

    def forward(self, inputs):
        return inputs @ self.params.float().view(inputs.shape[1], -1)
