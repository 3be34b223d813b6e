"""Alias-free GANs: the networks, their checkpoints, data sets and image generation.

The names are imported on first use, so that the command line can read the defaults without importing PyTorch.
"""

from typing import TYPE_CHECKING, Any

from aliasfree.shadowing import check_packages

check_packages()

from dnnlib.lazy import import_attribute  # noqa: E402

if TYPE_CHECKING:
    from aliasfree.animation import save_video
    from aliasfree.blending import blend_models
    from aliasfree.checkpoints import Snapshot, load_generator, load_snapshot, save_snapshot
    from aliasfree.comparison import compare_models
    from aliasfree.direction_sheets import draw_directions, find_directions
    from aliasfree.families import FamilyConfig, GeneratorConfig, ModuleConfig, StyleGAN2Config, register_family
    from aliasfree.image_saving import save_images
    from aliasfree.images import save_contact_sheet
    from aliasfree.info import describe_model, get_model_info
    from aliasfree.latents import save_latents
    from aliasfree.mixing import mix_styles
    from aliasfree.model import DiffusionModel, Model, generate_images, load
    from aliasfree.networks import BaseGenerator, Discriminator, DiscriminatorConfig, Generator
    from aliasfree.projection import project_image, project_images
    from aliasfree.sharing import export_hub_directory
    from aliasfree.tuning import tune_model

__all__ = [
    "BaseGenerator",
    "DiffusionModel",
    "Discriminator",
    "DiscriminatorConfig",
    "FamilyConfig",
    "Generator",
    "GeneratorConfig",
    "Model",
    "ModuleConfig",
    "Snapshot",
    "StyleGAN2Config",
    "blend_models",
    "compare_models",
    "describe_model",
    "draw_directions",
    "export_hub_directory",
    "find_directions",
    "generate_images",
    "get_model_info",
    "load",
    "load_generator",
    "load_snapshot",
    "mix_styles",
    "project_image",
    "project_images",
    "register_family",
    "save_contact_sheet",
    "save_images",
    "save_latents",
    "save_snapshot",
    "save_video",
    "tune_model",
]
# Each module follows those that it imports, so a lookup finds the definition and imports little else.
_MODULES = (
    *("networks", "images", "families", "checkpoints", "latents", "model"),
    *("info", "image_saving", "mixing", "blending", "direction_sheets", "comparison", "sharing"),
    *("animation", "projection", "tuning"),
)


def __getattr__(name: str) -> Any:
    return import_attribute(__name__, name, __all__, _MODULES)


def __dir__() -> list[str]:
    return __all__
