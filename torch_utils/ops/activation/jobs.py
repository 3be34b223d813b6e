"""The leaky ReLU with its derivatives, and a feature map's mean square, as streaming jobs.

In all of them `scale` and `post` are `[batch, channels]`, `bias` is `[channels]`, `noise` is
`[batch or 1, 1, height, width]` and `strength` is a scalar. None stands for the identity.
"""

import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_utils import devices
from torch_utils.ops.runtime.arguments import get_address, get_aligned_image, get_row_major
from torch_utils.ops.runtime.streaming import Job, Kernel, Sampler, Variant, has_wide_lanes, is_supported_image

KINDS = ("Activate", "Gate", "GateGradient", "MeanSquare")  # enum Kind of pointwise.h
GPU_LANES = 1 << 18  # Lanes that saturate a large GPU. Beyond that, longer runs give fewer partial sums.


class ActivationSettings(NamedTuple):
    """`clamp(leaky_relu(gain * x, slope))`"""

    gain: float
    slope: float
    clamp: float | None


class Activate(NamedTuple):
    """`post * activation(x * scale + bias + strength * noise)`"""

    x: Tensor
    scale: Tensor | None
    bias: Tensor | None
    noise: Tensor | None
    strength: Tensor | None
    post: Tensor | None
    settings: ActivationSettings

    def compute_portable(self) -> tuple[Tensor]:
        x, (gain, slope, clamp) = _scale_channels(self.x, self.scale), self.settings
        x = x if self.bias is None else x + self.bias[:, None, None]
        if self.noise is not None:
            x = x + (self.noise if self.strength is None else self.noise * self.strength)
        x = F.leaky_relu(x * gain, slope)
        return (_scale_channels(x if clamp is None else F.hardtanh(x, -clamp, clamp), self.post).to(self.x.dtype),)

    def get_variant(self) -> Variant | None:
        return _get_variant(Activate, self.x, 0)

    def launch(self, kernel: Kernel) -> tuple[Tensor, ...]:
        operands = self.scale, self.post, self.bias, self.noise, self.strength
        return _launch_pointwise(kernel, [self.x], 1, 0, self.settings, *operands)[:1]

    @staticmethod
    def draw_example(variant: Variant, draw: Sampler) -> "Activate":
        x = _draw_image(variant, draw)
        scale, post, noise = draw(*x.shape[:2]), draw(*x.shape[:2]), draw(len(x), 1, *x.shape[2:])
        return Activate(x, scale, draw(x.shape[1]), noise, draw(), post, ActivationSettings(1.3, 0.2, 1.5))


class Gate(NamedTuple):
    """With `m` the derivative of the activation where `Activate` gave `y`: `dy * m * scale`, and sums over the pixels.

    With a `sum_count` of 4 the sums are `[4, batch, channels]`: of `dy * m`, of `dy * m * noise`, of `dy * y`, and of
    `dy * y` where `y` is not clamped. With 1 there is only the first, which is also summed over the batch.
    """

    dy: Tensor
    y: Tensor
    scale: Tensor | None
    noise: Tensor | None
    post: Tensor | None
    settings: ActivationSettings
    sum_count: int

    def compute_portable(self) -> tuple[Tensor, ...]:
        slope, unclamped = self.compute_slopes()
        gated = self.dy * slope
        dx = _scale_channels(gated, self.scale).to(self.dy.dtype)
        if self.sum_count < 4:
            return (dx, gated.sum((0, 2, 3))[None, None])[: 1 + self.sum_count]
        product = self.dy.to(slope.dtype) * self.y
        terms = gated, gated * (0 if self.noise is None else self.noise), product, product * unclamped
        return dx, torch.stack([term.sum((2, 3)) for term in terms])

    def compute_slopes(self) -> tuple[Tensor, Tensor]:
        """`m`, in float32 or wider, and the mask of the values that are not clamped."""
        y, (gain, slope, clamp) = self.y.detach(), self.settings
        post = y.new_ones((), dtype=torch.promote_types(y.dtype, torch.float32))
        post = post if self.post is None else self.post.detach()[..., None, None]
        unclamped = ~(y.abs() >= (post.abs() * (math.inf if clamp is None else clamp)).to(y.dtype))
        return torch.where(y * post.sign() > 0, post.new_full((), gain), gain * slope) * unclamped, unclamped

    def get_variant(self) -> Variant | None:
        return _get_variant(Gate, self.dy, self.sum_count)

    def launch(self, kernel: Kernel) -> tuple[Tensor, ...]:
        dx, sums = _launch_pointwise(
            kernel, self[:2], 1, self.sum_count, self.settings, self.scale, self.post, None, self.noise
        )
        if not self.sum_count:
            return (dx,)
        return dx, sums.sum(0) if self.sum_count > 1 else sums.sum((0, 2))[None]

    @staticmethod
    def draw_example(variant: Variant, draw: Sampler) -> "Gate":
        dy, y = _draw_image(variant, draw), _draw_image(variant, draw).clamp(-1.5, 1.5)
        scale, post, noise = draw(*y.shape[:2]), 2 * draw(*y.shape[:2]).sign(), draw(len(y), 1, *y.shape[2:])
        return Gate(dy, y, scale, noise, post, ActivationSettings(1.3, 0.2, 0.75), dict(variant.constants)["SUMS"])


class GateGradient(NamedTuple):
    """The gradients of `gate`'s `dy`, `y` and `scale`, from those of its two results. `d_sums` has all four rows."""

    gate: Gate
    ddx: Tensor
    d_sums: Tensor

    def compute_portable(self) -> tuple[Tensor, ...]:
        (dy, y, scale, noise, *_), (slope, unclamped) = self.gate, self.gate.compute_slopes()
        d_gated, d_noisy, d_product, d_unclamped = self.d_sums[..., None, None]
        d_product = d_product + d_unclamped * unclamped
        d_gated = _scale_channels(self.ddx, scale) + d_gated + (0 if noise is None else d_noisy * noise)
        d_dy, d_y = slope * d_gated + y * d_product, dy * d_product
        return d_dy.to(dy.dtype), d_y.to(dy.dtype), (slope * dy * self.ddx).sum((2, 3))

    def get_variant(self) -> Variant | None:
        return _get_variant(GateGradient, self.ddx, 1)

    def launch(self, kernel: Kernel) -> tuple[Tensor, ...]:
        dy, y, scale, noise, post, settings, _ = self.gate
        *images, sums = _launch_pointwise(
            kernel, (dy, y, self.ddx), 2, 1, settings, scale, post, None, noise, None, self.d_sums
        )
        return *images, sums.sum((0, 1))

    @staticmethod
    def draw_example(variant: Variant, draw: Sampler) -> "GateGradient":
        gate = Gate.draw_example(variant, draw)
        return GateGradient(gate, _draw_image(variant, draw), draw(4, *gate.y.shape[:2]))


class MeanSquare(NamedTuple):
    """The mean square of `x / post` over `channels` channels. Any further channels of `x` must be zero."""

    x: Tensor
    post: Tensor
    channels: int

    def compute_portable(self) -> tuple[Tensor]:
        return ((self.x[:, : self.channels] / self.post[:, : self.channels, None, None]).square().mean(),)

    def get_variant(self) -> Variant | None:
        return _get_variant(MeanSquare, self.x, 1)

    def launch(self, kernel: Kernel) -> tuple[Tensor]:
        gain = self.x.shape[1] / self.channels / self.x.numel()
        return (_launch_pointwise(kernel, [self.x], 0, 1, ActivationSettings(gain, 1, None), None, self.post)[0].sum(),)

    @staticmethod
    def draw_example(variant: Variant, draw: Sampler) -> "MeanSquare":
        x = _draw_image(variant, draw)
        return MeanSquare(x, draw(*x.shape[:2]).abs() + 0.5, x.shape[1])


def build_variant(job_type: type[Job], dtype: torch.dtype, wide: bool, sum_count: int) -> Variant:
    # A thread loads 16 bytes, unless it has four sums or their gradients to hold for each channel.
    pack = 4 if sum_count > 1 or job_type is GateGradient else 16 // dtype.itemsize
    constants = ("KIND", KINDS.index(job_type.__name__)), ("SUMS", sum_count)
    return Variant(job_type, "pointwise", dtype, pack if wide else 1, constants, 5 if sum_count > 1 else 0)


def _get_variant(job_type: type[Job], x: Tensor, sum_count: int) -> Variant | None:
    return build_variant(job_type, x.dtype, has_wide_lanes(x), sum_count) if is_supported_image(x) else None


def _launch_pointwise(
    kernel: Kernel,
    images: Sequence[Tensor],
    output_count: int,
    sum_count: int,
    settings: ActivationSettings,
    scale: Tensor | None,
    post: Tensor | None,
    bias: Tensor | None = None,
    noise: Tensor | None = None,
    strength: Tensor | None = None,
    d_sums: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """Returns the output images, and then the lanes' partial sums."""
    x, (batch, channels, height, width) = images[0], images[0].shape
    inputs = [*map(get_aligned_image, images), None, None][:3]
    outputs = [x.new_empty(batch, height, width, channels).permute(0, 3, 1, 2) for _ in range(output_count)]
    accelerated = devices.is_accelerator(x.device)
    run = _choose_run_length(x.numel(), sum_count, accelerated)
    parts = math.ceil(height * width / run)
    sums = x.new_empty(parts, sum_count, batch, channels, dtype=torch.float32)
    scale, post, noise = (None if t is None else get_row_major(t.float().flatten(1)) for t in (scale, post, noise))
    bias, strength, d_sums = (None if t is None else t.float().contiguous() for t in (bias, strength, d_sums))
    args = struct.pack(  # struct Args of pointwise.h
        "12P7i3f",
        *map(get_address, (*inputs, *[*outputs, None, None][:2], scale, post, bias, noise, strength, d_sums, sums)),
        # Adjacent GPU threads process adjacent pixels.
        *(height * width, run, *((1, parts) if accelerated else (run, 1))),
        *(0 if tensor is None or len(tensor) == 1 else tensor.stride(0) for tensor in (scale, post, noise)),
        *(settings.gain, settings.slope, math.inf if settings.clamp is None else settings.clamp),
    )
    kernel((batch, parts, 1, channels), args)
    return *outputs, sums


def _choose_run_length(value_count: int, sum_count: int, accelerated: bool) -> int:
    """Pixels of a lane, a multiple of 4."""
    if not sum_count:
        return 8
    return 16 * min(math.ceil(value_count / 8 / 16 / GPU_LANES), 4) if accelerated else 32


def _scale_channels(x: Tensor, scale: Tensor | None) -> Tensor:
    return x if scale is None else x * scale[..., None, None]


def _draw_image(variant: Variant, draw: Sampler) -> Tensor:
    return draw(2, 24 if variant.pack > 1 else 3, 13, 11, image=True)
