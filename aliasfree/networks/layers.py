"""StyleGAN3's layers: a modulated convolution, then the filtered leaky ReLU.

The filtered leaky ReLU applies both scales of a modulation at no cost: this layer's demodulation to its input, and the
next layer's style to its output. In a sequence of `Step`s, a layer is therefore one convolution and one fused kernel.
A call of a layer is a sequence of one step.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from aliasfree.networks.config import AliasFreeSettings
from aliasfree.networks.mapping import Dense, draw_normal
from aliasfree.networks.modulation import Modulation, compute_modulations
from aliasfree.networks.schedule import Crop, LayerSpec
from aliasfree.networks.script_support import DescribedModule
from aliasfree.networks.synthesis import NoiseMode
from aliasfree.networks.tabulated import TabulatedSettings
from aliasfree.networks.tensors import check_shape, copy_features, get_layer_dtype, pad_channels
from torch_utils import devices
from torch_utils.ops.activation import activate
from torch_utils.ops.activation.jobs import MeanSquare
from torch_utils.ops.conv2d import conv2d
from torch_utils.ops.filtered_lrelu import filtered_lrelu
from torch_utils.ops.runtime.streaming import run_job
from torch_utils.ops.weights import WeightFormat


class ModulatedLayer(DescribedModule):
    """The base of the synthesis layers and ToRGB."""

    constant_buffers = ("up_filter", "down_filter")
    magnitude_ema: Tensor
    up_filter: Tensor | None
    down_filter: Tensor | None

    def __init__(self, spec: LayerSpec, config: AliasFreeSettings | TabulatedSettings) -> None:
        super().__init__()
        self.spec, self.clamp, self.magnitude_ema_beta = spec, config.conv_clamp, config.magnitude_ema_beta
        self.w_dim, self.in_channels, self.out_channels = config.w_dim, spec.input.channels, spec.output.channels
        self.affine = Dense(config.w_dim, self.in_channels, bias=1)
        self.weight = nn.Parameter(draw_normal(self.out_channels, self.in_channels, spec.kernel, spec.kernel))
        self.bias = nn.Parameter(torch.zeros(self.out_channels))
        self.register_buffer("magnitude_ema", torch.ones([]))
        self.register_buffer("up_filter", spec.design_up_filter())
        self.register_buffer("down_filter", spec.design_down_filter())

    def forward(
        self,
        x: Tensor,
        w: Tensor,
        noise_mode: NoiseMode = "random",
        force_fp32: bool = False,
        update_emas: bool = False,
    ) -> Tensor:
        """The layer's features, from those of the previous layer and `w`, `[batch, w_dim]`. It has no noise input."""
        check_shape("w", w, self.w_dim, batch=self.check_input(x).shape[0])
        (step,) = compute_steps([self], w.float()[:, None], force_fp32, update_emas)
        return copy_features(step.run(modulate_input(x, step)), self.out_channels)

    def check_input(self, x: Tensor) -> Tensor:
        return check_shape("x", x, self.in_channels, *self.spec.input.size)

    def get_weight_format(self, force_fp32: bool) -> WeightFormat:
        device = self.weight.device
        out_channels, in_channels = (devices.pad_channel_count(count, device) for count in self.weight.shape[:2])
        return WeightFormat(get_layer_dtype(self.spec.fp16, force_fp32, device), out_channels, in_channels, None)

    def update_magnitude(self, x: Tensor, direction: Tensor) -> Tensor:
        """Update `magnitude_ema` from the features `x / direction`, and return the gain that normalizes them."""
        job = MeanSquare(x.detach(), direction.detach(), self.in_channels)
        return self.magnitude_ema.lerp_(run_job(job, x.device)[0], 1 - self.magnitude_ema_beta).rsqrt()

    def convolve(self, x: Tensor, modulation: Modulation) -> Tensor:
        return conv2d(x.to(modulation.dtype), modulation.weight, padding=self.spec.kernel - 1)

    def apply_activation(self, x: Tensor, scale: Tensor, post: Tensor | None, crop: Crop | None) -> Tensor:
        """Everything after the convolution, whose result is `x * scale`."""
        raise NotImplementedError


class SynthesisLayer(ModulatedLayer):
    def apply_activation(self, x: Tensor, scale: Tensor, post: Tensor | None, crop: Crop | None) -> Tensor:
        pad_count = x.shape[1] - self.out_channels
        bias, padding = F.pad(self.bias, (0, pad_count)) if pad_count else self.bias, (crop or self.spec).padding
        filters, factors = (self.up_filter, self.down_filter), (self.spec.up, self.spec.down)
        return filtered_lrelu(x, *filters, bias, *factors, padding, clamp=self.clamp, scale=scale, post=post)


class ToRGB(ModulatedLayer):
    """Linear, and neither demodulated nor filtered."""

    def get_weight_format(self, force_fp32: bool) -> WeightFormat:
        outputs = devices.align_channels(self.out_channels, self.weight.device)
        return super().get_weight_format(force_fp32)._replace(outputs=outputs, gain=1 / math.sqrt(self.in_channels))

    def apply_activation(self, x: Tensor, scale: Tensor, post: Tensor | None, crop: Crop | None) -> Tensor:
        colors = x.permute(0, 2, 3, 1)[..., : self.out_channels].permute(0, 3, 1, 2)  # Its gradient is channels-last.
        x = torch.addcmul(self.bias[:, None, None], colors.contiguous(), scale[:, :1, None, None])
        return x if self.clamp is None else F.hardtanh(x, -self.clamp, self.clamp)


class Step(NamedTuple):
    """One of consecutive layers that run fused."""

    layer: ModulatedLayer
    modulation: Modulation
    post: Tensor | None  # The direction of the next step's style.
    update_emas: bool

    def run(self, x: Tensor, crop: Crop | None = None) -> Tensor:
        """From features times `modulation.direction` to features times `post`, both with zero-padded channels."""
        layer, scale = self.layer, self.modulation.scale
        if self.update_emas:
            scale = scale * layer.update_magnitude(x, self.modulation.direction)
        return layer.apply_activation(layer.convolve(x, self.modulation), scale, self.post, crop)


def compute_steps(layers: Sequence[ModulatedLayer], ws: Tensor, force_fp32: bool, update_emas: bool) -> list[Step]:
    """A step for each layer. `ws` is `[batch, layers, w_dim]`."""
    formats = tuple(layer.get_weight_format(force_fp32) for layer in layers)
    # With `update_emas`, a layer's gain depends on its input.
    gains = None if update_emas else torch.stack([layer.magnitude_ema for layer in layers]).rsqrt()
    modulations = compute_modulations(layers, formats, ws, gains)
    posts = [*(modulation.direction for modulation in modulations[1:]), None]
    return [Step(*fields, update_emas) for fields in zip(layers, modulations, posts, strict=True)]


def modulate_input(x: Tensor, step: Step) -> Tensor:
    """The input of the first of consecutive steps, from the features `x`."""
    direction = step.modulation.direction
    return activate(pad_channels(x.float(), direction.shape[1]), post=direction)
