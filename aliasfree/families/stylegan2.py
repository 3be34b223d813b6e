"""StyleGAN2 (Karras et al. 2020), which gives configs A to C of Karras et al. 2021."""

import math
from typing import Any

from torch import nn

from aliasfree.families.base import NvidiaRecord, register_family
from aliasfree.families.gan import StyleConfig, get_attributes
from aliasfree.networks import stylegan2
from aliasfree.networks.config import DiscriminatorConfig, SkipDesign, SkipSettings
from aliasfree.networks.mapping import LRELU_GAIN, StyleMapping
from dnnlib.settings import Settings


@register_family("stylegan2")
class StyleGAN2Config(SkipSettings, StyleConfig):
    @property
    def has_noise_inputs(self) -> bool:
        return self.use_noise_inputs

    @property
    def has_input_transform(self) -> bool:
        return self.use_fourier_input

    @property
    def preset(self) -> str:
        if not self.use_fourier_input:
            return self.model
        return "config-b" if self.use_noise_inputs else "config-c"

    @classmethod
    def get_design_class(cls) -> type[Settings]:
        return SkipDesign

    @classmethod
    def get_preset_defaults(cls) -> dict[str, Any]:
        return SkipDesign().get_extensions()

    def get_model_options(self, D: DiscriminatorConfig | None) -> dict[str, Any]:
        options = super().get_model_options(D)
        return options | {"generator": options["generator"] | self.get_extensions()}

    def build_synthesis(self) -> stylegan2.SkipSynthesis:
        return stylegan2.SkipSynthesis(self)

    def build_mapping(self, num_ws: int) -> StyleMapping:
        mapping = super().build_mapping(num_ws)
        mapping.normalize_jointly = self.normalize_jointly
        return mapping

    def get_color_layers(self) -> dict[str, float]:
        return {f"synthesis.b{side}.torgb": float(side == self.resolutions[-1]) for side in self.resolutions}

    def get_nvidia_record(self, module: nn.Module) -> NvidiaRecord:
        self.check_pickle_export()
        if isinstance(module, stylegan2.SkipSynthesis):
            attributes = get_attributes(
                module, "w_dim", "num_ws", "img_resolution", "img_channels", "block_resolutions"
            )
            return "SynthesisNetwork", attributes | {
                "img_resolution_log2": module.img_resolution.bit_length() - 1
            } | get_attributes(self, "num_fp16_res")
        if isinstance(module, stylegan2.Block):
            resolution = max(module.size)
            return "SynthesisBlock", get_attributes(self, "w_dim", "img_channels") | {
                "in_channels": 0 if resolution == 4 else self.get_channel_count(resolution // 2),
                "resolution": resolution,
                "is_last": resolution == self.resolutions[-1],
                "architecture": "skip",
                "use_fp16": module.fp16,
                "channels_last": False,
                "fused_modconv_default": "inference_only",
                "num_conv": module.num_conv,
                "num_torgb": module.num_torgb,
            }
        assert isinstance(module, stylegan2.SynthesisLayer | stylegan2.ToRGB)
        common = get_attributes(module, "in_channels", "out_channels") | get_attributes(self, "w_dim", "conv_clamp")
        if isinstance(module, stylegan2.ToRGB):
            return "ToRGBLayer", common | {"weight_gain": 1 / math.sqrt(module.in_channels)}
        fixed = {"use_noise": True, "activation": "lrelu", "act_gain": LRELU_GAIN, "padding": 1}
        return "SynthesisLayer", common | fixed | {"resolution": module.size[0], "up": module.up}
