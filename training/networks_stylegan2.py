"""StyleGAN2's networks with NVIDIA's constructors, for scripts that were written against NVlabs/stylegan3."""

from contextlib import ExitStack
from typing import Any

from torch import Tensor

from aliasfree import networks
from aliasfree.checkpoints.foreign import nvidia
from aliasfree.families import StyleGAN2Config


class Generator(networks.Generator):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        """Takes `z_dim`, `c_dim`, `w_dim`, `img_resolution`, `img_channels`, `mapping_kwargs` and settings."""
        values = nvidia.convert_arguments(nvidia.GENERATOR_ARGUMENTS, arguments, options)
        super().__init__(StyleGAN2Config.parse(nvidia.drop_architecture(values, "Generator"), "Generator"))

    def forward(  # type: ignore[override]
        self, z: Tensor, *arguments: Any, input_is_w: bool = False, return_feature: bool = False, **options: Any
    ) -> Tensor | tuple[Tensor, list[Tensor]]:
        """DragGAN adds `input_is_w`, and `return_feature` for the features of each block."""
        features: list[Tensor] = []
        with ExitStack() as stack:
            for block in self.synthesis.children() if return_feature else ():
                stack.enter_context(block.register_forward_hook(lambda _, inputs, outputs: features.append(outputs[0])))
            if input_is_w:
                images = self.synthesis(z, **{key: value for key, value in options.items() if "truncation" not in key})
            else:
                images = super().forward(z, *arguments, **options)
        return (images, features) if return_feature else images


class Discriminator(networks.Discriminator):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        """Takes `c_dim`, `img_resolution`, `img_channels` and the design's settings."""
        values = nvidia.convert_arguments(nvidia.DISCRIMINATOR_ARGUMENTS, arguments, options)
        super().__init__(networks.DiscriminatorConfig.parse(values, "Discriminator"))
