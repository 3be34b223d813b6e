"""The settings that determine a network. Their names are the ones that StyleGAN3's checkpoints use."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from aliasfree.networks.sizes import MAX_SIDE, Size, check_size, get_nominal_resolution
from dnnlib.errors import UserError
from dnnlib.settings import Settings

MAX_LABEL_WIDTH, MAX_MAP_DEPTH = 1 << 16, 1024
Width = Annotated[int, Field(ge=1, le=1 << 13)]
Decay = Annotated[float, Field(ge=0, le=1)]
FLEXIBLE_FIELDS = ("num_layers", "num_critical", "first_cutoff", "first_stopband", "last_stopband_rel")


def declare_extension(default: str | bool) -> Any:
    """A field that NVIDIA's constructors and older readers of snapshots lack. Dumps omit it while it is `default`."""
    return Field(default, exclude_if=lambda value: value == default)


class ImageConfig(Settings):
    img_size: Annotated[Size, AfterValidator(check_size)]
    img_channels: Literal[1, 3, 4] = 3
    c_dim: int = Field(0, ge=0, le=MAX_LABEL_WIDTH)


class NetworkConfig(ImageConfig):
    """The settings that a GAN's generator and discriminator share."""

    channel_base: int = Field(32768, ge=1, le=1 << 24)
    channel_max: Width = 512
    num_fp16_res: int = Field(4, ge=0, le=16)  # How many of the highest resolutions run in float16 on a GPU.
    conv_clamp: float | None = Field(256, gt=0)


class PyramidConfig(NetworkConfig):
    """A network with a block for each power of two from 4 to the nominal resolution."""

    @property
    def resolutions(self) -> list[int]:
        return [1 << power for power in range(2, get_nominal_resolution(self.img_size).bit_length())]

    def get_size(self, resolution: int) -> Size:
        height, width = (side * resolution // self.resolutions[-1] for side in self.img_size)
        return height, width

    def get_channel_count(self, resolution: int) -> int:
        return max(min(self.channel_base // resolution, self.channel_max), 1)

    def uses_fp16(self, resolution: int) -> bool:
        return resolution > 4 and resolution << self.num_fp16_res > self.resolutions[-1]


class LatentDesign(Settings):
    """The `generator` settings of all style-based generators."""

    z_dim: Width = 512
    w_dim: Width = 512
    lr_multiplier: float = Field(0.01, gt=0)  # Of the mapping network.

    def get_extensions(self) -> dict[str, Any]:
        """The values of the fields from `declare_extension`, including defaults."""
        return {name: getattr(self, name) for name, field in type(self).model_fields.items() if field.exclude_if}

    def check_pickle_export(self) -> None:
        for name, value in self.model_dump(include=set(self.get_extensions())).items():
            raise UserError(
                f"A .pkl cannot store a generator with `{name}={value}`. Export it as .safetensors or .onnx."
            )


class SkipDesign(LatentDesign):
    """The changes of Karras et al. 2021, Section 3.1, to StyleGAN2. The defaults are config A."""

    use_fourier_input: bool = declare_extension(False)  # Replaces the learned constant.
    use_noise_inputs: bool = declare_extension(True)
    normalize_jointly: bool = declare_extension(False)  # The latent with the embedded label, as in NVlabs/stylegan2.


class GeneratorDesign(LatentDesign):
    """The choices of Karras et al. 2021, Section 3.2, which a preset can change. The defaults are config T."""

    num_layers: int = Field(14, ge=2, le=64)  # Not counting ToRGB.
    num_critical: int = Field(2, ge=0)  # The last layers, which are critically sampled.
    first_cutoff: float = Field(2, ge=0.25, le=64)
    first_stopband: float = Field(2**2.1, ge=2, le=2048)
    last_stopband_rel: float = Field(2**0.3, ge=1, le=4)  # Relative to the last cutoff.
    margin_size: int = Field(10, ge=0, le=64)
    conv_kernel: Literal[1, 3] = 3
    filter_size: Literal[2, 4, 6, 8] = 6  # Taps per sample of the coarser grid.
    lrelu_upsampling: Literal[1, 2, 4] = 2
    use_radial_filters: bool = False
    output_scale: float = Field(0.25, gt=0)

    # "critical" (configs D to F) and "oversampled" (G and H) have two layers for each resolution.
    layer_schedule: Literal["flexible", "critical", "oversampled"] = declare_extension("flexible")
    upsampling_filter: Literal["sinc", "bilinear"] = declare_extension("sinc")
    use_input_affine: bool = declare_extension(True)  # Whether w rotates and translates the Fourier features.

    @model_validator(mode="after")
    def _check_design(self) -> Self:
        for name in FLEXIBLE_FIELDS if self.layer_schedule != "flexible" else ():
            if getattr(self, name) != GeneratorDesign.model_fields[name].default:
                raise ValueError(f"`{name}` has no effect with `layer_schedule={self.layer_schedule}`. Omit it.")
        if self.num_critical >= self.num_layers:
            raise ValueError(f"num_critical must be less than num_layers, which is {self.num_layers}.")
        if self.first_cutoff >= self.first_stopband:
            raise ValueError(f"`first_cutoff` must be less than `first_stopband`, which is {self.first_stopband:g}.")
        return self


class MappingSettings(NetworkConfig, LatentDesign):
    map_depth: int = Field(2, ge=0, le=MAX_MAP_DEPTH)
    w_avg_beta: Decay = 0.998

    @model_validator(mode="after")
    def _check_depth(self) -> Self:
        if not self.map_depth and (self.c_dim or self.z_dim != self.w_dim):
            raise ValueError("with `map_depth=0` there can be no labels, and `z_dim` must equal `w_dim`.")
        return self


class AliasFreeSettings(MappingSettings, GeneratorDesign):
    """StyleGAN3."""

    magnitude_ema_beta: Decay = 0.999


class SkipSettings(MappingSettings, SkipDesign, PyramidConfig):
    """StyleGAN2."""

    map_depth: int = Field(8, ge=0, le=MAX_MAP_DEPTH)


class DiffusionSettings(ImageConfig):
    """The defaults are those of Ho et al. 2020."""

    unet: dict[str, Any]  # Arguments of diffusers' UNet2DModel, apart from the sizes above.
    timesteps: int = Field(1000, ge=1, le=100_000)
    beta_schedule: Literal["linear", "scaled_linear", "squaredcos_cap_v2"] = "linear"
    beta_start: float = Field(1e-4, gt=0, lt=1)
    beta_end: float = Field(0.02, gt=0, lt=1)
    clip: float | None = Field(1, gt=0)  # The bound of the image that a sampler predicts at each step.
    variance: Literal["small", "large"] = "large"

    @model_validator(mode="after")
    def _check_depth(self) -> Self:
        if self.unet.get("layers_per_block", 2) not in range(1, 17) or len(str(self.unet)) > 10_000:
            raise ValueError("the U-Net must have 1 to 16 layers a block, and at most 10 kB of settings.")
        levels = self.unet.get("block_out_channels")
        if isinstance(levels, list | tuple) and len(levels) > MAX_SIDE.bit_length():
            raise ValueError(f"its U-Net has {len(levels)} levels, and at most {MAX_SIDE.bit_length()} are supported.")
        return self


class DiscriminatorConfig(PyramidConfig):
    architecture: Literal["resnet", "orig"] = "resnet"  # With or without residual connections.
    mbstd_group_size: int | None = Field(4, ge=1)  # None makes one group of the whole batch.
    map_depth: int = Field(8, ge=0, le=MAX_MAP_DEPTH)  # Of the labels' mapping.
