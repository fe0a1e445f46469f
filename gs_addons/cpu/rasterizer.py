"""The rasterizer with the interface of the 2023 version of 3DGS, and settings that take any keywords."""

from types import SimpleNamespace as GaussianRasterizationSettings

from ..rasterizer.variants import VARIANTS, build_module_members

_VARIANT = VARIANTS["GaussianRasterizer"]
GaussianRasterizer = build_module_members(_VARIANT._replace(inputs=(*_VARIANT.inputs, "dc")))["GaussianRasterizer"]

__all__ = ["GaussianRasterizationSettings", "GaussianRasterizer"]
