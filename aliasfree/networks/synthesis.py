"""The base class of synthesis networks."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from aliasfree.networks.config import ImageConfig
from aliasfree.networks.script_support import DescribedModule
from aliasfree.networks.sizes import Size
from aliasfree.networks.tensors import check_shape
from dnnlib.errors import UserError
from torch_utils import devices
from torch_utils.hooks import has_forward_hooks

# Or standard normal values, `[batch, noise_count]`: the noise images of all layers, concatenated.
NoiseMode = Literal["const", "random", "none"] | Tensor


class FeatureMap(NamedTuple):
    """A layer's output."""

    name: str
    channels: int
    size: Size
    fp16: bool  # On a GPU.


class Synthesis(DescribedModule, ABC):
    """From one w for each layer to an image."""

    noise_count = 0  # Noise values of one image.
    saved_map_count = 2  # Of a layer's size, that a training pass keeps.

    def __init__(self, config: ImageConfig, w_dim: int, num_ws: int) -> None:
        super().__init__()
        self.w_dim, self.num_ws = w_dim, num_ws
        self.img_resolution, self.img_channels = max(config.img_size), config.img_channels

    def forward(
        self,
        ws: Tensor,
        noise_mode: NoiseMode = "random",
        force_fp32: bool = False,
        update_emas: bool = False,
        transform: Tensor | None = None,
    ) -> Tensor:
        """Float32 images, nominally in -1..1. A network without noise inputs ignores `noise_mode`.

        `transform`, `[3, 3]` or `[batch, 3, 3]`, overrides `self.input.transform` in this call.
        """
        ws = self._check_ws(ws)
        check_noise_mode(noise_mode, ws.shape[0], self.noise_count)
        return self._synthesize_images(ws, noise_mode, force_fp32, update_emas, transform)

    def _check_ws(self, ws: Tensor) -> Tensor:
        return check_shape("ws", ws, self.num_ws, self.w_dim).float()

    @abstractmethod
    def _synthesize_images(
        self, ws: Tensor, noise: NoiseMode, force_fp32: bool, update_emas: bool, transform: Tensor | None
    ) -> Tensor: ...

    @abstractmethod
    def features(
        self, ws: Tensor, force_fp32: bool = False, transform: Tensor | None = None
    ) -> Iterator[tuple[str, Tensor]]:
        """The name and the output of each layer, except those that output colors."""

    @abstractmethod
    def list_feature_maps(self) -> list[FeatureMap]:
        """Those of the convolution layers, except those that output colors."""

    def get_style_indices(self) -> dict[str, int]:
        """The index of the w that modulates each submodule or tensor, by its name. Empty if that is unknown."""
        return {}

    def estimate_activation_bytes(self, device: torch.device) -> int:
        """A layer keeps its maps and a byte of signs for each value. The backward pass needs three more at a time."""
        itemsizes = 4, devices.get_reduced_dtype(device).itemsize
        layer_bytes = [
            devices.pad_channel_count(layer.channels, device)
            * math.prod(layer.size)
            * (1 + self.saved_map_count * itemsizes[layer.fp16])
            for layer in self.list_feature_maps()
        ]
        return sum(layer_bytes) + 3 * max(layer_bytes)


def check_noise_mode(noise_mode: NoiseMode, batch: int, noise_count: int) -> None:
    if not isinstance(noise_mode, Tensor):
        if noise_mode not in ("const", "random", "none"):
            raise UserError(f"`noise_mode` must be const, random or none, not {noise_mode!r}")
    elif noise_count and noise_mode.shape != (1, noise_count):
        check_shape("noise_mode", noise_mode, noise_count, batch=batch)


def has_hooks(module: nn.Module) -> bool:
    """Whether `module` must be called, because it or a submodule has a forward or a backward hook."""
    return has_forward_hooks(module) or any(
        part._backward_hooks or part._backward_pre_hooks for part in module.modules()
    )
