"""Estimates the memory of an iteration from what each network reports of itself."""

import math
from typing import NamedTuple

import torch
from torch import nn

from aliasfree.families import FamilyConfig
from aliasfree.networks import Discriminator, DiscriminatorConfig
from torch_utils import devices
from training.recipes.base import Recipe

AUGMENTATION_BYTES = 200  # For each value of an image.


class MemoryEstimate(NamedTuple):
    weight_bytes: dict[str, int]
    bytes_per_image: int

    @property
    def fixed_bytes(self) -> int:
        """Weights, their scaled copies, two copies of the gradients, Adam's two tensors and the EMA."""
        return 6 * sum(self.weight_bytes.values()) + self.weight_bytes["G"]


def estimate_memory(
    G_config: FamilyConfig,
    D_config: DiscriminatorConfig | None,
    recipe: Recipe,
    device: torch.device,
    precision: str | None,
) -> MemoryEstimate:
    with devices.precision(precision):
        G = G_config.build_template()
        G_bytes = G.estimate_activation_bytes(device) + recipe.estimate_activation_bytes(G_config)
        if D_config is None:
            return MemoryEstimate({"G": _count_weight_bytes(G)}, G_bytes)
        with torch.device("meta"):
            D = Discriminator(D_config)
        D_bytes = D.estimate_activation_bytes(device)
    augmentation_bytes = AUGMENTATION_BYTES * D_config.img_channels * math.prod(D_config.img_size)
    weight_bytes = {"G": _count_weight_bytes(G), "D": _count_weight_bytes(D)}
    # R1 differentiates through the discriminator twice.
    return MemoryEstimate(weight_bytes, max(G_bytes + D_bytes, 3 * D_bytes) + augmentation_bytes)


def _count_weight_bytes(network: nn.Module) -> int:
    return 4 * sum(parameter.numel() for parameter in network.parameters())
