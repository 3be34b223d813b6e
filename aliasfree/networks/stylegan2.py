"""The synthesis network of StyleGAN2, with noise inputs and output skips (Karras et al. 2020, Figures 2d and 7b).

Without hooks, the network bypasses its modules' calls: it computes all modulations together, and each `conv0` applies
the style of `conv1` to its output.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from aliasfree.networks.config import SkipSettings
from aliasfree.networks.fourier import FourierInput
from aliasfree.networks.mapping import LRELU_GAIN, LRELU_SLOPE, Dense, draw_normal
from aliasfree.networks.modulation import Modulation, compute_modulations
from aliasfree.networks.schedule import FIRST_RATE, Signal, compute_octave_spectrum
from aliasfree.networks.script_support import DescribedModule
from aliasfree.networks.sizes import Size
from aliasfree.networks.synthesis import FeatureMap, NoiseMode, Synthesis, check_noise_mode, has_hooks
from aliasfree.networks.tensors import check_shape, copy_features, get_layer_dtype
from dnnlib.errors import UserError
from torch_utils import devices
from torch_utils.ops.activation import activate
from torch_utils.ops.conv2d import conv2d, upsample_conv2d
from torch_utils.ops.filters import build_binomial_filter
from torch_utils.ops.upfirdn2d import upfirdn2d
from torch_utils.ops.weights import WeightFormat

BAND_PIXELS = 1024


class ModulatedLayer(DescribedModule):
    """The base of the synthesis layers and ToRGB."""

    def __init__(self, in_channels: int, out_channels: int, kernel: int, in_size: Size, config: SkipSettings) -> None:
        super().__init__()
        self.in_channels, self.out_channels, self.in_size = in_channels, out_channels, in_size
        self.w_dim, self.clamp = config.w_dim, config.conv_clamp
        self.affine = Dense(config.w_dim, in_channels, bias=1)
        self.weight = nn.Parameter(draw_normal(out_channels, in_channels, kernel, kernel))

    def get_weight_format(self, dtype: torch.dtype) -> WeightFormat:
        return WeightFormat(dtype, self.out_channels, self.in_channels, None)

    def _prepare_call(self, x: Tensor, w: Tensor) -> tuple[Tensor, Modulation]:
        """A layer computes in the data type of `x`, but in at most 32 bits."""
        check_shape("w", w, self.w_dim, batch=check_shape("x", x, self.in_channels, *self.in_size).shape[0])
        x = x if x.dtype in (torch.float16, torch.bfloat16) else x.float()
        return x, compute_modulations([self], (self.get_weight_format(x.dtype),), w.float()[:, None])[0]


class SynthesisLayer(ModulatedLayer):
    """A modulated convolution that upsamples by `up`, then noise, a bias and a leaky ReLU."""

    constant_buffers = ("resample_filter", "noise_const")
    resample_filter: Tensor
    noise_const: Tensor | None

    def __init__(self, in_channels: int, out_channels: int, size: Size, config: SkipSettings, *, up: int) -> None:
        super().__init__(in_channels, out_channels, 3, (size[0] // up, size[1] // up), config)
        self.up, self.size, self.noise_count = up, size, math.prod(size) if config.use_noise_inputs else 0
        self.noise_strength = nn.Parameter(torch.zeros([])) if self.noise_count else None
        self.bias = nn.Parameter(torch.zeros(out_channels))
        self.register_buffer("resample_filter", build_binomial_filter())
        self.register_buffer("noise_const", draw_normal(*size) if self.noise_count else None)

    def forward(self, x: Tensor, w: Tensor, noise_mode: NoiseMode = "random") -> Tensor:
        """The layer's features, from those of the previous layer and `w`, `[batch, w_dim]`."""
        x, modulation = self._prepare_call(x, w)
        check_noise_mode(noise_mode, x.shape[0], self.noise_count)
        return copy_features(self.run_fused(_modulate_input(x, modulation), modulation, noise_mode), self.out_channels)

    def run_fused(self, x: Tensor, modulation: Modulation, noise: NoiseMode, post: Tensor | None = None) -> Tensor:
        """From features times `modulation.direction` to features times `post`."""
        return activate(
            self._convolve(x, modulation.weight),
            scale=modulation.scale,
            bias=self.bias,
            noise=self._get_noise(noise, x.shape[0]),
            strength=self.noise_strength,
            post=post,
            gain=LRELU_GAIN,
            slope=LRELU_SLOPE,
            clamp=self.clamp,
        )

    def _convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        if self.up == 1:
            return conv2d(x, weight, padding=1)
        return upfirdn2d(upsample_conv2d(x, weight), self.resample_filter, padding=1, gain=4)

    def _get_noise(self, mode: NoiseMode, batch: int) -> Tensor | None:
        if self.noise_const is None:
            return None
        if isinstance(mode, Tensor):
            return mode.unflatten(1, (1, *self.size))
        if mode == "random":
            return torch.randn(batch, 1, *self.size, device=self.noise_const.device)
        return self.noise_const[None, None] if mode == "const" else None


class ToRGB(ModulatedLayer):
    """A modulated 1x1 convolution that is not demodulated. Each sample has its own modulated weights."""

    def __init__(self, in_channels: int, size: Size, config: SkipSettings) -> None:
        super().__init__(in_channels, config.img_channels, 1, size, config)
        self.bias = nn.Parameter(torch.zeros(config.img_channels))

    def get_weight_format(self, dtype: torch.dtype) -> WeightFormat:
        """Float32 for any `dtype`: the weights are converted after modulation."""
        out_channels = devices.align_channels(self.out_channels, self.weight.device)
        return WeightFormat(torch.float32, out_channels, self.in_channels, self.in_channels**-0.5)

    def forward(self, x: Tensor, w: Tensor) -> Tensor:
        return self.compute_colors(*self._prepare_call(x, w))

    def compute_colors(self, x: Tensor, modulation: Modulation) -> Tensor:
        weights = modulation.weight.flatten(1) * modulation.direction[:, None] * modulation.scale[..., None]
        # One product for each band of pixels: with one for each image, few GPU threads compute the weight gradient.
        band_count = math.gcd(math.prod(x.shape[2:]), max(math.prod(x.shape[2:]) // BAND_PIXELS, 1))
        bands = x.flatten(2).mT.unflatten(1, (band_count if devices.is_accelerator(x.device) else 1, -1))
        y = (bands @ weights.to(x.dtype).mT[:, None]).flatten(1, 2)[..., : self.out_channels]
        y = y.mT.unflatten(2, x.shape[2:]).contiguous() + self.bias[:, None, None]
        return y if self.clamp is None else F.hardtanh(y, -self.clamp, self.clamp)


class Block(DescribedModule):
    """One resolution. The first has one convolution, and the others upsample in an additional one."""

    constant_buffers = ("resample_filter",)
    resample_filter: Tensor
    num_torgb = 1

    def __init__(self, resolution: int, config: SkipSettings) -> None:
        super().__init__()
        self.size, self.channels = config.get_size(resolution), config.get_channel_count(resolution)
        self.fp16, self.num_conv = config.uses_fp16(resolution), 1 if resolution == FIRST_RATE else 2
        has_const = resolution == FIRST_RATE and not config.use_fourier_input
        self.const = nn.Parameter(draw_normal(self.channels, *self.size)) if has_const else None
        if self.num_conv == 2:
            self.conv0 = SynthesisLayer(
                config.get_channel_count(resolution // 2), self.channels, self.size, config, up=2
            )
        self.conv1 = SynthesisLayer(self.channels, self.channels, self.size, config, up=1)
        self.torgb = ToRGB(self.channels, self.size, config)
        self.register_buffer("resample_filter", build_binomial_filter())
        self.noise_count = self.num_conv * self.conv1.noise_count

    @property
    def convs(self) -> dict[str, SynthesisLayer]:
        return {name: getattr(self, name) for name in ("conv0", "conv1")[-self.num_conv :]}

    def forward(
        self,
        x: Tensor | None,
        img: Tensor | None,
        ws: Tensor,
        force_fp32: bool = False,
        noise_mode: NoiseMode = "random",
    ) -> tuple[Tensor, Tensor]:
        """The features and the image so far. `ws` has a w for each convolution, then one for ToRGB.

        A block with a learned constant ignores `x`.
        """
        batch = check_shape("ws", ws, self.num_conv + self.num_torgb, self.torgb.w_dim).shape[0]
        check_noise_mode(noise_mode, batch, self.noise_count)
        if img is not None:
            check_shape("img", img, self.torgb.out_channels, self.size[0] // 2, self.size[1] // 2, batch=batch)
        *_, features = self.call_convs(x, ws, force_fp32, noise_mode)
        return features, self._add_skip(self.torgb(features, ws[:, -1]), img)

    def call_convs(self, x: Tensor | None, ws: Tensor, force_fp32: bool, noise: NoiseMode) -> Iterator[Tensor]:
        """The output of each convolution."""
        convs = list(self.convs.values())
        y = check_shape("x", self._select_input(x, ws.shape[0]), convs[0].in_channels, *convs[0].in_size)
        y = y.to(get_layer_dtype(self.fp16, force_fp32, y.device))
        for layer, w, layer_noise in zip(convs, ws.unbind(1), _split_noise(noise, convs), strict=False):
            yield (y := layer(y, w, noise_mode=layer_noise))

    def run_fused(
        self, x: Tensor | None, img: Tensor | None, modulations: Mapping[ModulatedLayer, Modulation], noise: NoiseMode
    ) -> tuple[Tensor, Tensor]:
        convs, last = list(self.convs.values()), modulations[self.conv1]
        x = self._select_input(x, last.scale.shape[0])
        assert x is not None
        x = _modulate_input(x, modulations[convs[0]])
        for layer, layer_noise in zip(convs, _split_noise(noise, convs), strict=True):
            x = layer.run_fused(x, modulations[layer], layer_noise, None if layer is self.conv1 else last.direction)
        return x, self._add_skip(self.torgb.compute_colors(x, modulations[self.torgb]), img)

    def _select_input(self, x: Tensor | None, batch: int) -> Tensor | None:
        return x if self.const is None else self.const.expand(batch, -1, -1, -1)

    def _add_skip(self, colors: Tensor, img: Tensor | None) -> Tensor:
        if img is None:
            return colors
        return colors + upfirdn2d(img, self.resample_filter, up=2, padding=(2, 1, 2, 1), gain=4)


class SkipSynthesis(Synthesis):
    saved_map_count = 6  # Two maps, and their first and second derivatives for the path length penalty.

    def __init__(self, config: SkipSettings) -> None:
        self.block_resolutions = config.resolutions
        super().__init__(config, config.w_dim, num_ws=2 * len(self.block_resolutions))
        for resolution in self.block_resolutions:
            self.add_module(f"b{resolution}", Block(resolution, config))
        self.input: FourierInput | None = None
        if config.use_fourier_input:
            signal = Signal(
                config.get_channel_count(FIRST_RATE), config.get_size(FIRST_RATE), *compute_octave_spectrum(FIRST_RATE)
            )
            self.input = FourierInput(config.w_dim, signal, config.img_size, use_affine=False)
        self.noise_count = sum(block.noise_count for block in self.blocks.values())

    @property
    def blocks(self) -> dict[str, Block]:
        return {f"b{resolution}": getattr(self, f"b{resolution}") for resolution in self.block_resolutions}

    def list_feature_maps(self) -> list[FeatureMap]:
        return [
            FeatureMap(f"{block_name}.{name}", block.channels, block.size, block.fp16)
            for block_name, block in self.blocks.items()
            for name in block.convs
        ]

    def get_style_indices(self) -> dict[str, int]:
        offsets = {"const": 0, "conv0": -1, "conv1": 0, "torgb": 1}
        blocks = enumerate(self.blocks)
        return {f"{name}.{part}": 2 * index + offset for index, name in blocks for part, offset in offsets.items()}

    def features(
        self, ws: Tensor, force_fp32: bool = False, transform: Tensor | None = None
    ) -> Iterator[tuple[str, Tensor]]:
        ws = self._check_ws(ws)
        if (x := self._compute_input(ws, transform)) is not None:
            yield "input", x
        for (block_name, block), block_ws in zip(self.blocks.items(), self._split_ws(ws), strict=True):
            outputs = list(block.call_convs(x, block_ws, force_fp32, "const"))
            yield from zip((f"{block_name}.{name}" for name in block.convs), outputs, strict=True)
            x = outputs[-1]

    def _synthesize_images(
        self, ws: Tensor, noise: NoiseMode, force_fp32: bool, update_emas: bool, transform: Tensor | None
    ) -> Tensor:
        blocks, x, img = list(self.blocks.values()), self._compute_input(ws, transform), None
        if any(map(has_hooks, self.children())):
            for block, block_ws, block_noise in zip(
                blocks, self._split_ws(ws), _split_noise(noise, blocks), strict=True
            ):
                x, img = block(x, img, block_ws, force_fp32=force_fp32, noise_mode=block_noise)
        else:
            modulations = _compute_all_modulations(blocks, ws, force_fp32)
            for block, block_noise in zip(blocks, _split_noise(noise, blocks), strict=True):
                x, img = block.run_fused(x, img, modulations, block_noise)
        assert img is not None
        return img

    def _compute_input(self, ws: Tensor, transform: Tensor | None) -> Tensor | None:
        if self.input is None and transform is not None:
            raise UserError(
                "This generator starts from a learned constant, so it has no input transform. Omit `transform`."
            )
        return None if self.input is None else self.input(ws[:, 0], transform=transform)

    def _split_ws(self, ws: Tensor) -> list[Tensor]:
        """Those of each block. A ToRGB shares its w with the first convolution of the next block."""
        return [ws[:, max(end - 3, 0) : end] for end in range(2, self.num_ws + 1, 2)]


def _compute_all_modulations(blocks: list[Block], ws: Tensor, force_fp32: bool) -> dict[ModulatedLayer, Modulation]:
    formats: dict[ModulatedLayer, WeightFormat] = {
        layer: layer.get_weight_format(get_layer_dtype(block.fp16, force_fp32, ws.device))
        for block in blocks
        for layer in block.convs.values()
    }
    formats |= {block.torgb: block.torgb.get_weight_format(torch.float32) for block in blocks}
    ws = torch.cat([ws[:, :-1], ws[:, 1::2]], dim=1)  # Those of the convolutions, then those of the ToRGBs.
    return dict(zip(formats, compute_modulations(list(formats), tuple(formats.values()), ws), strict=True))


def _modulate_input(x: Tensor, modulation: Modulation) -> Tensor:
    return activate(x.to(modulation.dtype, memory_format=torch.channels_last), post=modulation.direction)


def _split_noise(noise: NoiseMode, modules: Sequence[Block | SynthesisLayer]) -> Sequence[NoiseMode]:
    counts = [module.noise_count for module in modules]
    return noise.split(counts, dim=1) if isinstance(noise, Tensor) and any(counts) else [noise] * len(modules)
