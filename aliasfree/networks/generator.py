"""The base class of all generators, and a GAN's generator with its mapping and synthesis networks."""

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from typing_extensions import TypeIs

from aliasfree.networks.script_support import ConfiguredNetwork, describe_modules
from aliasfree.networks.synthesis import NoiseMode

if TYPE_CHECKING:
    from aliasfree.families import FamilyConfig, GanConfig

TYPICAL_CHANNELS, TYPICAL_MAP_COUNT = 128, 40  # For networks that do not override the memory estimates.


class BaseGenerator(ConfiguredNetwork):
    config: "FamilyConfig"

    def __init__(self, config: "FamilyConfig") -> None:
        super().__init__()
        self.config, self.c_dim = config, config.c_dim
        self.img_size, self.img_channels = config.img_size, config.img_channels

    def count_largest_activation(self) -> int:
        """The values in one image's largest feature map, which sets the batch size of generation."""
        return TYPICAL_CHANNELS * math.prod(self.img_size)

    def estimate_activation_bytes(self, device: torch.device) -> int:
        """The bytes that a training pass on `device` saves for each image."""
        return 4 * TYPICAL_MAP_COUNT * self.count_largest_activation()


class Generator(BaseGenerator):
    config: "GanConfig"

    def __init__(self, config: "GanConfig") -> None:
        super().__init__(config)
        self.z_dim, self.w_dim = config.z_dim, config.get_w_dim()
        self.synthesis = config.build_synthesis()
        self.img_resolution, self.num_ws = self.synthesis.img_resolution, self.synthesis.num_ws
        self.mapping = config.build_mapping(self.num_ws)
        describe_modules(self.synthesis, config)

    def forward(
        self,
        z: Tensor,
        c: Tensor | None = None,
        truncation_psi: float = 1,
        truncation_cutoff: int | None = None,
        update_emas: bool = False,
        noise_mode: NoiseMode = "random",
        force_fp32: bool = False,
    ) -> Tensor:
        ws = self.mapping(z, c, truncation_psi, truncation_cutoff, update_emas)
        return self.synthesis(ws, noise_mode, force_fp32, update_emas)

    def count_largest_activation(self) -> int:
        return max(layer.channels * math.prod(layer.size) for layer in self.synthesis.list_feature_maps())

    def estimate_activation_bytes(self, device: torch.device) -> int:
        return self.synthesis.estimate_activation_bytes(device)


def has_mapping(G: BaseGenerator) -> TypeIs[Generator]:
    return G.config.has_mapping
