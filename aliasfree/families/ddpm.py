"""A denoising diffusion model (Ho et al. 2020)."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

from torch import Tensor

from aliasfree.diffusion import Sampler, denoise
from aliasfree.families.base import FamilyConfig, register_family
from aliasfree.networks import Denoiser
from aliasfree.networks.config import DiffusionSettings
from aliasfree.networks.denoiser import design_unet
from aliasfree.networks.sizes import format_size
from dnnlib.errors import UserError
from dnnlib.settings import Settings

PREVIEW_SAMPLER = Sampler(steps=20)


@register_family("ddpm")
class DiffusionConfig(DiffusionSettings, FamilyConfig):
    default_recipe: ClassVar[str] = "diffusion"
    supports_meta_device: ClassVar[bool] = True
    takes_label_vectors: ClassVar[bool] = False

    @classmethod
    def get_design_class(cls) -> type[Settings]:
        return Settings

    @classmethod
    def from_options(cls, common: Mapping[str, Any], design: Mapping[str, Any]) -> Self:
        unet = design_unet(common["img_size"], common["channel_base"], common["channel_max"])
        return super().from_options(common, {"unet": unet})

    def build(self) -> Denoiser:
        return Denoiser(self)

    def parse_sampler(self, options: Mapping[str, Any]) -> Sampler:
        return Sampler.parse(options, "Bad option").resolve_defaults(self)

    def sample(self, G: Denoiser, seeds: Sequence[int], c: Tensor, sampler: Sampler) -> Tensor:
        return denoise(G, seeds, c, sampler)

    def get_preview_shape(self) -> tuple[int, int]:
        return 4, 8  # Each image takes many passes.

    def generate_preview(self, G: Denoiser, latents: Tensor, c: Tensor) -> Tensor:
        return denoise(G, latents.tolist(), c, PREVIEW_SAMPLER)

    def adapt_config(self, target: FamilyConfig) -> Self:
        """The U-Net is tuned unchanged, so the data must be of its kind."""
        if (self.img_size, self.img_channels, self.c_dim) != (target.img_size, target.img_channels, target.c_dim):
            raise UserError(
                f"This diffusion model can be tuned only on {format_size(self.img_size)} images with "
                f"{self.img_channels} channels and {self.c_dim or 'no'} classes. Convert the data."
            )
        return self

    def list_layer_rows(self) -> list[list[str]]:
        levels = zip(self.unet.get("down_block_types", ()), self.unet.get("block_out_channels", ()), strict=False)
        return [["level", "channels"], *([str(kind), str(channels)] for kind, channels in levels)]
