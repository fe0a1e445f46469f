"""Splatfacto's configuration, with `AddonsModel` as the model."""

import copy

from nerfstudio.configs.method_configs import method_configs
from nerfstudio.plugins.types import MethodSpecification

from .model import AddonsModel, AddonsModelConfig

_config = copy.deepcopy(method_configs["splatfacto"])
_config.method_name = "splatfacto-addons"
_config.pipeline.model = AddonsModelConfig(**{**vars(_config.pipeline.model), "_target": AddonsModel})

METHOD = MethodSpecification(_config, "Splatfacto with the density control of gs_addons.")
