"""The trainer-specific facts that the patcher and the CUDA emulation need."""

from typing import NamedTuple, Optional, Tuple


class TrainerProfile(NamedTuple):
    name: str
    marker_identifiers: Tuple[str, ...]  # all occur in its training script, model or renderer
    rasterizer: str  # its variant in gs_addons.cuda_emulation.contracts, or "gsplat"
    sparse_adam_rasterizer: Optional[str] = None  # the variant required for sparse Adam
    per_view_keywords: Tuple[str, ...] = ()  # render keywords that are valid only for the current view
    has_inline_noise: bool = False
    takes_first_render: bool = False  # for a loop with several render calls of the training view
    integration_type: str = "loop"  # "loop" (3DGS), "strategy" (gsplat), or "plug-in" (nothing to patch)
