"""The discriminator of StyleGAN2 (Karras et al. 2020, Section 4.1), which StyleGAN3 keeps."""

import math

import torch
from torch import Tensor, nn

from aliasfree.networks.config import DiscriminatorConfig
from aliasfree.networks.mapping import LRELU_GAIN, LRELU_SLOPE, Dense, Mapping, draw_normal
from aliasfree.networks.script_support import ConfiguredNetwork
from aliasfree.networks.tensors import check_shape, get_layer_dtype, pad_channels
from dnnlib.errors import UserError
from torch_utils import devices
from torch_utils.ops.activation import activate
from torch_utils.ops.conv2d import conv2d
from torch_utils.ops.filters import build_binomial_filter
from torch_utils.ops.upfirdn2d import upfirdn2d
from torch_utils.ops.weights import WeightFormat, pack_weights

BRANCH_GAIN = math.sqrt(0.5)  # Keeps the variance of the sum of two branches.

PackedWeights = dict["Conv", Tensor]


class Conv(nn.Module):
    """An equalized convolution, with 2x downsampling if `downsample`, and a bias and a leaky ReLU if `activated`."""

    constant_buffers = ("resample_filter",)
    resample_filter: Tensor

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel: int,
        clamp: float | None,
        *,
        downsample: bool = False,
        activated: bool = True,
        gain: float = 1,
    ) -> None:
        super().__init__()
        self.clamp, self.downsample, self.gain = clamp, downsample, gain
        self.weight = nn.Parameter(draw_normal(out_channels, in_channels, kernel, kernel))
        self.bias = nn.Parameter(torch.zeros(out_channels)) if activated else None
        self.register_buffer("resample_filter", build_binomial_filter())

    def get_weight_format(self, dtype: torch.dtype, pad_inputs: bool) -> WeightFormat:
        out_channels, in_channels, kernel, _ = self.weight.shape
        gain = (self.gain if self.bias is None else 1) / math.sqrt(in_channels * kernel**2)
        padded_inputs = devices.align_channels(in_channels, self.weight.device) if pad_inputs else in_channels
        return WeightFormat(dtype, out_channels, padded_inputs, gain)

    def forward(self, x: Tensor, weights: PackedWeights) -> Tensor:
        x = self._convolve(x, weights[self])
        if self.bias is None:
            return x
        clamp = self.clamp and self.clamp * self.gain
        return activate(x, bias=self.bias, gain=self.gain * LRELU_GAIN, slope=LRELU_SLOPE, clamp=clamp)

    def _convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        kernel = weight.shape[-1]
        if not self.downsample:
            return conv2d(x, weight, padding=kernel // 2)
        if kernel == 1:
            return conv2d(upfirdn2d(x, self.resample_filter, down=2, padding=1), weight)
        return conv2d(upfirdn2d(x, self.resample_filter, padding=kernel // 2 + 1), weight, stride=2)


class Block(nn.Module):
    """Downsamples by 2. The first block reads the image."""

    constant_buffers = ("resample_filter",)

    def __init__(self, resolution: int, config: DiscriminatorConfig) -> None:
        super().__init__()
        in_channels, out_channels, clamp = (
            config.get_channel_count(resolution),
            config.get_channel_count(resolution // 2),
            config.conv_clamp,
        )
        self.fp16 = config.uses_fp16(resolution)
        self.fromrgb = (
            Conv(config.img_channels, in_channels, 1, clamp) if resolution == config.resolutions[-1] else None
        )
        self.conv0 = Conv(in_channels, in_channels, 3, clamp)
        residual = config.architecture == "resnet"
        self.conv1 = Conv(in_channels, out_channels, 3, clamp, downsample=True, gain=BRANCH_GAIN if residual else 1)
        self.skip = (
            Conv(in_channels, out_channels, 1, None, downsample=True, activated=False, gain=BRANCH_GAIN)
            if residual
            else None
        )
        self.register_buffer("resample_filter", build_binomial_filter())  # Unused, but StyleGAN3's checkpoints have it.

    def forward(self, x: Tensor, weights: PackedWeights, force_fp32: bool) -> Tensor:
        x = x.to(get_layer_dtype(self.fp16, force_fp32, x.device), memory_format=torch.channels_last)
        if self.fromrgb is not None:
            x = self.fromrgb(pad_channels(x, weights[self.fromrgb].shape[1]), weights)
        y = self.conv1(self.conv0(x, weights), weights)
        return y if self.skip is None else self.skip(x, weights) + y


class Epilogue(nn.Module):
    def __init__(self, config: DiscriminatorConfig) -> None:
        super().__init__()
        channels, pixel_count = config.get_channel_count(4), math.prod(config.get_size(4))
        self.mbstd = MinibatchStd(config.mbstd_group_size)
        self.conv = Conv(channels + 1, channels, 3, config.conv_clamp)
        self.fc = Dense(channels * pixel_count, channels)
        self.out = Dense(channels, channels if config.c_dim else 1)

    def forward(self, x: Tensor, weights: PackedWeights, batch_count: int) -> Tensor:
        x = x.float()
        std = self.mbstd(x, batch_count).expand(-1, weights[self.conv].shape[1] - x.shape[1], *x.shape[2:])
        x = self.conv(torch.cat([x, std], dim=1), weights)  # The copies of std after the first have zero weights.
        return self.out(self.fc(x.flatten(1), activated=True))


class MinibatchStd(nn.Module):
    """The mean standard deviation in each sample's group. Groups are interleaved."""

    def __init__(self, group_size: int | None) -> None:
        super().__init__()
        self.group_size = group_size

    def forward(self, x: Tensor, batch_count: int = 1) -> Tensor:
        """`[batch, 1, 1, 1]`"""
        batch = len(x) // batch_count
        size = min(self.group_size or batch, batch)
        if batch % size:
            raise UserError(f"the discriminator needs a batch that divides into groups of {size}, not one of {batch}")
        groups = x.unflatten(0, (batch_count, size, -1))
        deviations = groups - groups.mean(1, keepdim=True)
        std = ((deviations * deviations).mean(1, keepdim=True) + 1e-8).sqrt().mean((3, 4, 5), keepdim=True)
        return std.expand(-1, size, -1, -1, -1, -1).flatten(0, 2)


class Discriminator(ConfiguredNetwork):
    config: DiscriminatorConfig

    def __init__(self, config: DiscriminatorConfig) -> None:
        super().__init__()
        self.config, self.c_dim = config, config.c_dim
        self.img_size, self.img_resolution, self.img_channels = (
            config.img_size,
            max(config.img_size),
            config.img_channels,
        )
        self.block_resolutions = config.resolutions[:0:-1]
        for resolution in self.block_resolutions:
            self.add_module(f"b{resolution}", Block(resolution, config))
        self.mapping = Mapping(0, config.c_dim, config.get_channel_count(4), config.map_depth) if config.c_dim else None
        self.b4 = Epilogue(config)

    @property
    def blocks(self) -> list[Block]:
        return [getattr(self, f"b{resolution}") for resolution in self.block_resolutions]

    def estimate_activation_bytes(self, device: torch.device) -> int:
        """A block keeps about six maps of its input's size, for each image."""
        itemsizes = 4, devices.get_reduced_dtype(device).itemsize
        return 6 * sum(
            len(block.conv0.weight) * (math.prod(self.img_size) >> 2 * index) * itemsizes[block.fp16]
            for index, block in enumerate(self.blocks)
        )

    def list_freezable_layers(self) -> list[nn.Module]:
        """The layers that Freeze-D counts, from the highest resolution (Mo et al. 2020)."""
        return [layer for block in self.blocks for layer in block.children()]

    def forward(self, img: Tensor, c: Tensor | None = None, force_fp32: bool = False, batch_count: int = 1) -> Tensor:
        """Logits, `[batch, 1]`, that are high for real images.

        `img` may be `batch_count` equal batches, concatenated, which then share no minibatch statistics.
        """
        x, weights = check_shape("img", img, self.img_channels, *self.img_size), self._pack_weights(force_fp32)
        for block in self.blocks:
            x = block(x, weights, force_fp32)
        x = self.b4(x, weights, batch_count)
        if self.mapping is None:
            return x
        return (x * self.mapping(None, c)).sum(1, keepdim=True) / math.sqrt(x.shape[1])  # Projection.

    def _pack_weights(self, force_fp32: bool) -> PackedWeights:
        formats = {
            conv: conv.get_weight_format(
                get_layer_dtype(block.fp16, force_fp32, conv.weight.device), pad_inputs=conv is block.fromrgb
            )
            for block in self.blocks
            for conv in block.children()
            if isinstance(conv, Conv)
        }
        formats[self.b4.conv] = self.b4.conv.get_weight_format(torch.float32, pad_inputs=True)
        packed = pack_weights(tuple(conv.weight for conv in formats), tuple(formats.values()))
        return dict(zip(formats, packed, strict=True))
