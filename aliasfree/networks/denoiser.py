"""The noise-predicting U-Net of a diffusion model (Ho et al. 2020), which is diffusers' `UNet2DModel`."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from aliasfree.networks.config import DiffusionSettings
from aliasfree.networks.generator import BaseGenerator
from aliasfree.networks.sizes import Size, get_nominal_resolution
from dnnlib.errors import UserError, require_extra
from torch_utils.modules import replace_convolutions

if TYPE_CHECKING:
    from aliasfree.families import DiffusionConfig

ATTENTION_RESOLUTION = 16


class Denoiser(BaseGenerator):
    config: "DiffusionConfig"

    def __init__(self, config: "DiffusionConfig") -> None:
        super().__init__(config)
        fixed_arguments: dict[str, Any] = {
            "in_channels": self.img_channels,
            "out_channels": self.img_channels,
            "dropout": 0.0,
        }
        fixed_arguments |= {"sample_size": self.img_size, "num_class_embeds": self.c_dim or None}
        unet_class = import_unet_class()
        try:
            self.unet = unet_class(**config.unet | fixed_arguments)
        except Exception as error:  # diffusers does not validate its arguments, so they raise arbitrary errors.
            raise UserError(f"diffusers cannot build its U-Net ({error!s:.100})") from error
        replace_convolutions(self.unet)
        self.alpha_bars = np.cumprod(1 - compute_betas(config))

    def forward(self, x: Tensor, t: Tensor, c: Tensor | None = None) -> Tensor:
        """The noise in `x`, which has been through `t + 1` steps of the forward process. `c` is one-hot."""
        return self.unet(x, t, class_labels=c.argmax(1) if self.c_dim and c is not None else None).sample

    def count_largest_activation(self) -> int:
        return self.unet.config.block_out_channels[0] * math.prod(self.img_size)

    def estimate_activation_bytes(self, device: torch.device) -> int:
        """A level has five residual blocks, which keep about eight maps each."""
        levels = enumerate(self.unet.config.block_out_channels)
        return 4 * sum(40 * channels * (math.prod(self.img_size) >> 2 * level) for level, channels in levels)


def import_unet_class() -> Any:
    require_extra("diffusion", "diffusers")
    from diffusers import UNet2DModel

    return UNet2DModel


def compute_betas(config: DiffusionSettings) -> np.ndarray:
    """The forward process's variances. The last branch is the cosine schedule of Nichol and Dhariwal 2021."""
    if config.beta_schedule == "linear":
        return np.linspace(config.beta_start, config.beta_end, config.timesteps)
    if config.beta_schedule == "scaled_linear":
        return np.linspace(config.beta_start**0.5, config.beta_end**0.5, config.timesteps) ** 2
    signal = np.cos((np.linspace(0, 1, config.timesteps + 1) + 0.008) / 1.008 * np.pi / 2) ** 2
    return np.minimum(1 - signal[1:] / signal[:-1], 0.999)


def design_unet(size: Size, channel_base: int, channel_max: int) -> dict[str, Any]:
    """At 32x32 with 256 channels at most, this is the paper's network for CIFAR-10."""
    resolution = get_nominal_resolution(size)
    levels = [resolution >> halvings for halvings in range(resolution.bit_length() - 2)]
    limits = (min(channel_base // level, channel_max // (2 if level >= min(resolution, 32) else 1)) for level in levels)
    widths = [max(limit // 8, 1) * 8 for limit in limits]
    prefixes = ["Attn" * (level == ATTENTION_RESOLUTION) for level in levels]
    return {
        "block_out_channels": widths,
        "down_block_types": [f"{prefix}DownBlock2D" for prefix in prefixes],
        "up_block_types": [f"{prefix}UpBlock2D" for prefix in reversed(prefixes)],
        "layers_per_block": 2,
        "attention_head_dim": None,  # One head.
        "norm_num_groups": math.gcd(32, *(width // 4 for width in widths)),
    }
