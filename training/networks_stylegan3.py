"""StyleGAN3's generator with NVIDIA's constructor, for scripts that were written against NVlabs/stylegan3."""

from typing import Any

from aliasfree import networks
from aliasfree.checkpoints.foreign.nvidia import GENERATOR_ARGUMENTS, convert_arguments
from aliasfree.families import GeneratorConfig


class Generator(networks.Generator):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        """Takes `z_dim`, `c_dim`, `w_dim`, `img_resolution`, `img_channels`, `mapping_kwargs` and settings."""
        super().__init__(GeneratorConfig.parse(convert_arguments(GENERATOR_ARGUMENTS, arguments, options), "Generator"))
