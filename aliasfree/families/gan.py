"""What the GAN families share: a mapping and a synthesis network, and for ours, the adaptation of their weights."""

import math
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from aliasfree.families.base import FamilyConfig
from aliasfree.networks import Generator
from aliasfree.networks.config import DiscriminatorConfig, MappingSettings
from aliasfree.networks.mapping import StyleMapping
from aliasfree.networks.sizes import format_size
from aliasfree.networks.synthesis import Synthesis

DTYPE_NAMES = ("float32", "float16")


class GanConfig(FamilyConfig):
    """A generator that maps a latent to W, and W to an image."""

    z_dim: int

    @property
    def has_mapping(self) -> bool:
        return True

    def get_w_dim(self) -> int:
        raise NotImplementedError(f"{type(self).__qualname__} must define get_w_dim().")

    def build(self) -> Generator:
        return Generator(self)

    def build_synthesis(self) -> Synthesis:
        raise NotImplementedError(f"{type(self).__qualname__} must define build_synthesis().")

    def build_mapping(self, num_ws: int) -> StyleMapping:
        raise NotImplementedError(f"{type(self).__qualname__} must define build_mapping(num_ws).")

    def draw_preview_latents(self, rng: np.random.Generator, count: int) -> Tensor:
        return torch.from_numpy(rng.standard_normal((count, self.z_dim), np.float32))

    def generate_preview(self, G: Generator, latents: Tensor, c: Tensor) -> Tensor:
        device = G.mapping.w_avg.device
        return G(latents.to(device), c.to(device), noise_mode="const")

    def list_layer_rows(self) -> list[list[str]]:
        maps = self.build_template().get_submodule("synthesis").list_feature_maps()  # type: ignore[operator]
        rows = [[layer.name, format_size(layer.size), str(layer.channels), DTYPE_NAMES[layer.fp16]] for layer in maps]
        return [["layer", "size", "channels", "type on a GPU"], *rows]


class StyleConfig(MappingSettings, GanConfig):
    """A style-based generator, with StyleGAN's mapping network."""

    supports_meta_device: ClassVar[bool] = True

    def get_w_dim(self) -> int:
        return self.w_dim

    def build_mapping(self, num_ws: int) -> StyleMapping:
        return StyleMapping(
            self.z_dim, self.c_dim, self.w_dim, num_ws, self.map_depth, self.lr_multiplier, self.w_avg_beta
        )

    def get_default_width(self) -> int:
        """The option `generator_width` of the preset."""
        return 1

    def get_color_layers(self) -> dict[str, float]:
        """The layers that output colors, each with its contribution to an opaque alpha channel."""
        raise NotImplementedError

    def get_model_options(self, D: DiscriminatorConfig | None) -> dict[str, Any]:
        options = {"generator_width": self.get_default_width()} | super().get_model_options(D)
        width = options["generator_width"]
        return options | {"cbase": self.channel_base // width, "cmax": self.channel_max // width}

    def adapt_tensor(self, name: str, source: Tensor, shape: torch.Size, source_config: Any) -> Tensor | None:
        if (alpha := self.get_color_layers().get(name.rpartition(".")[0])) is not None:
            return convert_color_rows(source, shape[0], alpha if name.endswith("bias") else 0)
        if name == "mapping.fc0.weight":  # Labels are added or removed. New ones have no effect at first.
            latent = source[:, : source_config.z_dim] * math.sqrt(shape[1] / source.shape[1])
            return torch.cat([latent, latent.new_zeros(len(latent), shape[1] - source_config.z_dim)], dim=1)
        return source if name.startswith("synthesis.") else None

    def format_properties(self) -> dict[str, str]:
        num_ws = self.build_template().num_ws
        return {
            "Model": f"{self.preset}, with channel_base {self.channel_base} and channel_max {self.channel_max}",
            "Latents": f"z {self.z_dim}, w {num_ws} x {self.w_dim}, {self.map_depth} mapping layers",
        }


def convert_color_rows(rows: Tensor, channels: int, alpha: float) -> Tensor:
    """`rows` has one for each channel of an image. A new alpha row is filled with `alpha`."""
    if len(rows) == channels:
        return rows
    colors = rows[:3].mean(0, keepdim=True) if channels == 1 else rows[:3].expand(3, *rows.shape[1:])
    return torch.cat([colors, torch.full_like(rows[:1], alpha)]) if channels == 4 else colors


def get_attributes(source: object, *names: str) -> dict[str, Any]:
    return {name: getattr(source, name) for name in names}
