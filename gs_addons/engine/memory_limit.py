"""Estimates how many Gaussians fit in GPU memory."""

from typing import Optional

import torch

from .tensors import ModelTensors

_USABLE_FRACTION = 0.9  # the remainder is for image-sized buffers and fragmentation
# A row is stored twice during an edit, and also needs gradients and rasterizer buffers. At SH degree 3 this gives
# 2.1 kB, which is what full-resolution runs of vanilla 3DGS use in addition to their images.
_COPY_COUNT, _TRANSIENT_ROW_BYTES = 2, 700


def compute_memory_limit(model: ModelTensors) -> Optional[int]:
    """Return a global count that is at least the current one, or None on a CPU. Every rank must call it."""
    device, ranks = model.device, model.ranks
    if device.type != "cuda":
        return None
    stored_bytes = sum(tensor.numel() * tensor.element_size() for tensor, _ in model.columns())
    other_bytes = torch.cuda.memory_allocated(device) - stored_bytes
    available_bytes = _USABLE_FRACTION * (torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device))
    row_bytes = _COPY_COUNT * stored_bytes / max(1, model.count) + _TRANSIENT_ROW_BYTES
    local_limit = min(ranks.gather_values(int((available_bytes - other_bytes) / row_bytes)))
    return max(model.get_global_count(), local_limit * (ranks.size if ranks.sharded else 1))
