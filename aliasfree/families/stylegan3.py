"""StyleGAN3 (Karras et al. 2021). Configs D to H, T and R differ only in their settings."""

from typing import Any

from torch import nn

from aliasfree.families.base import NvidiaRecord, register_family
from aliasfree.families.gan import DTYPE_NAMES, StyleConfig, get_attributes
from aliasfree.networks.config import AliasFreeSettings, DiscriminatorConfig, GeneratorDesign
from aliasfree.networks.fourier import FourierInput
from aliasfree.networks.layers import ModulatedLayer, ToRGB
from aliasfree.networks.schedule import LayerSpec, build_layer_table
from aliasfree.networks.sizes import format_size
from aliasfree.networks.stylegan3 import AliasFreeSynthesis
from dnnlib.settings import Settings


@register_family("stylegan3")
class GeneratorConfig(AliasFreeSettings, StyleConfig):
    @property
    def has_input_transform(self) -> bool:
        return True

    @property
    def has_canvas(self) -> bool:
        return True

    @property
    def preset(self) -> str:
        if self.layer_schedule == "flexible":
            return "stylegan3-r" if self.use_radial_filters else "stylegan3-t"
        if self.layer_schedule == "oversampled":
            return "config-h" if self.use_input_affine else "config-g"
        if self.lrelu_upsampling > 1:
            return "config-f"
        return "config-e" if self.upsampling_filter == "sinc" else "config-d"

    @classmethod
    def get_design_class(cls) -> type[Settings]:
        return GeneratorDesign

    @classmethod
    def get_preset_defaults(cls) -> dict[str, Any]:
        design = GeneratorDesign()
        return design.model_dump(include={"use_radial_filters", "conv_kernel"}) | design.get_extensions()

    def get_model_options(self, D: DiscriminatorConfig | None) -> dict[str, Any]:
        options = super().get_model_options(D)
        return options | {"generator": options["generator"] | self.get_extensions()}

    def build_synthesis(self) -> AliasFreeSynthesis:
        table = build_layer_table(self)
        return AliasFreeSynthesis(self, table, table[0].input)

    def get_default_width(self) -> int:
        return 2 if self.use_radial_filters else 1

    def get_color_layers(self) -> dict[str, float]:
        return {f"synthesis.{build_layer_table(self)[-1].name}": 1 / self.output_scale}

    def list_layer_rows(self) -> list[list[str]]:
        return format_layer_rows(build_layer_table(self))

    def get_nvidia_record(self, module: nn.Module) -> NvidiaRecord:
        self.check_pickle_export()
        if isinstance(module, AliasFreeSynthesis):
            design = get_attributes(self, "num_layers", "num_critical", "margin_size", "output_scale", "num_fp16_res")
            return "SynthesisNetwork", design | get_attributes(
                module, "w_dim", "num_ws", "img_resolution", "img_channels", "layer_names"
            )
        if isinstance(module, FourierInput):
            signal = module.signal
            grid = {"size": list(signal.size[::-1]), "sampling_rate": signal.rate, "bandwidth": signal.cutoff}
            return "SynthesisInput", grid | {"w_dim": self.w_dim, "channels": signal.channels}
        assert isinstance(module, ModulatedLayer)
        spec, attributes = module.spec, get_attributes(self, "w_dim", "conv_clamp", "magnitude_ema_beta")
        for side, signal in (("in", spec.input), ("out", spec.output)):
            attributes |= {
                f"{side}_{key}": value
                for key, value in get_attributes(signal, "channels", "cutoff", "half_width").items()
            }
            attributes |= {f"{side}_size": list(signal.size[::-1]), f"{side}_sampling_rate": signal.rate}
        attributes |= {"up_factor": spec.up, "down_factor": spec.down} | get_attributes(spec, "up_taps", "down_taps")
        return "SynthesisLayer", attributes | {
            "is_torgb": isinstance(module, ToRGB),
            "is_critically_sampled": spec.index >= self.num_layers - self.num_critical,
            "use_fp16": spec.fp16,
            "tmp_sampling_rate": spec.lrelu_rate,
            "conv_kernel": spec.kernel,
            "down_radial": spec.radial,
            "padding": list(spec.padding),
        }


def format_layer_rows(table: list[LayerSpec]) -> list[list[str]]:
    heading = ["layer", "size", "channels", "rate", "cutoff", "stopband", "filter", "type on a GPU"]
    return [heading, *map(_format_row, table)]


def _format_row(spec: LayerSpec) -> list[str]:
    out, filter_type = spec.output, "none" if spec.down == 1 else "radial" if spec.radial else "separable"
    numbers = (out.channels, out.rate, round(out.cutoff, 2), round(out.cutoff + out.half_width, 2))
    return [
        spec.name,
        format_size(out.size),
        *(f"{number:g}" for number in numbers),
        filter_type,
        DTYPE_NAMES[spec.fp16],
    ]
