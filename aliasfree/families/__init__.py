"""Generator families: one registered config class for each, which builds its network and describes it."""

from aliasfree.families.base import FAMILIES, AnyFamilyConfig, FamilyConfig, parse_family_config, register_family
from aliasfree.families.ddpm import DiffusionConfig
from aliasfree.families.gan import GanConfig
from aliasfree.families.module import ModuleConfig
from aliasfree.families.stylegan2 import StyleGAN2Config
from aliasfree.families.stylegan3 import GeneratorConfig

__all__ = [
    "FAMILIES",
    "AnyFamilyConfig",
    "DiffusionConfig",
    "FamilyConfig",
    "GanConfig",
    "GeneratorConfig",
    "ModuleConfig",
    "StyleGAN2Config",
    "parse_family_config",
    "register_family",
]
