"""Each supported trainer's patch profile and adapters. A new trainer needs its own files and an entry here."""

from typing import Any, NamedTuple, Tuple, Type

from ..patches import (
    compact_3dgs,
    fork,
    gsplat,
    mcmc,
    mip_splatting,
    nerfstudio,
    pixel_gs,
    steepgs,
    vanilla_2023,
    vanilla_2024,
)
from ..patches.profile import TrainerProfile
from .base import Host
from .compact_3dgs import CompactHost
from .gsplat import DefaultStrategyHost, McmcStrategyHost
from .inria import InriaHost
from .mcmc import McmcHost
from .mip import MipHost
from .steepgs import SteepHost


class TrainerEntry(NamedTuple):
    profile: TrainerProfile
    adapters: Tuple[Type[Host], ...]


_STRATEGY_ADAPTERS = DefaultStrategyHost, McmcStrategyHost

# Most trainers descend from vanilla 3DGS, so the first matching entry is used.
TRAINERS = (
    TrainerEntry(gsplat.PROFILE, _STRATEGY_ADAPTERS),
    TrainerEntry(mcmc.PROFILE, (McmcHost,)),
    TrainerEntry(steepgs.PROFILE, (SteepHost,)),
    TrainerEntry(compact_3dgs.PROFILE, (CompactHost,)),
    TrainerEntry(mip_splatting.PROFILE, (MipHost,)),
    TrainerEntry(pixel_gs.PROFILE, (InriaHost,)),
    TrainerEntry(vanilla_2024.PROFILE, (InriaHost,)),
    TrainerEntry(vanilla_2023.PROFILE, (InriaHost,)),
    TrainerEntry(nerfstudio.PROFILE, _STRATEGY_ADAPTERS),
    TrainerEntry(fork.PROFILE, (InriaHost,)),
)


def find_adapter(model: Any) -> Any:
    """`model` may be a gsplat strategy. The object is inspected, because a custom trainer has no profile."""
    return next((adapter for entry in TRAINERS for adapter in entry.adapters if adapter.supports_model(model)), Host)
