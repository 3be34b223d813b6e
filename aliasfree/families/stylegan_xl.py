"""StyleGAN-XL (Sauer et al. 2022): StyleGAN3's layers in a grown schedule, with a mean of W for each class."""

from typing import ClassVar

from aliasfree.families.base import register_family
from aliasfree.families.gan import StyleConfig
from aliasfree.families.stylegan3 import format_layer_rows
from aliasfree.networks.class_mapping import ClassMapping
from aliasfree.networks.stylegan3 import AliasFreeSynthesis
from aliasfree.networks.tabulated import TabulatedSettings


@register_family("stylegan-xl")
class StyleGANXLConfig(TabulatedSettings, StyleConfig):
    takes_label_vectors: ClassVar[bool] = False

    @property
    def has_input_transform(self) -> bool:
        return True

    @property
    def has_canvas(self) -> bool:
        return True

    def build_synthesis(self) -> AliasFreeSynthesis:
        return AliasFreeSynthesis(self, self.build_layer_table(), self.fourier_input.to_signal())

    def build_mapping(self, num_ws: int) -> ClassMapping:
        return ClassMapping(self, num_ws, self.embedding_shape)

    def get_color_layers(self) -> dict[str, float]:
        return {f"synthesis.{self.build_layer_table()[-1].name}": 1 / self.output_scale}

    def list_layer_rows(self) -> list[list[str]]:
        return format_layer_rows(self.build_layer_table())
