"""One adapter per trainer family. To support another family, subclass `Host` or `InriaHost`; see docs/new-host.md."""

from ..core.rows import Column
from .base import Host
from .inria import InriaHost
from .wrapping import override_attributes, wrap_method

__all__ = ["Column", "Host", "InriaHost", "override_attributes", "wrap_method"]
