"""Resampling with a short filter, as a streaming job."""

import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_utils.ops.runtime.arguments import get_aligned_image
from torch_utils.ops.runtime.streaming import MAX_ELEMENTS, Kernel, Sampler, Variant, has_wide_lanes, is_supported_image
from torch_utils.ops.upfirdn2d import reference
from torch_utils.ops.upfirdn2d.geometry import Pair

MAX_TAPS = 16
IMAGE_CHANNELS = 4  # Images with at most this many channels are resampled plane by plane.


class Resample(NamedTuple):
    """Inserts zeros, pads, correlates with `gain * f`, and drops pixels. Pairs are (vertical, horizontal)."""

    x: Tensor
    f: Tensor
    up: Pair
    down: Pair
    padding: Sequence[int]  # Left, right, top, bottom.
    flip: bool
    gain: float

    def compute_portable(self) -> tuple[Tensor]:
        f = self.f.flip(0, 1) if self.flip else self.f
        f = f.to(self.x.device, torch.promote_types(f.dtype, self.x.dtype))
        return (reference.correlate(self.x, (f * self.gain).to(self.x.dtype), self.up, self.down, self.padding),)

    def get_variant(self) -> Variant | None:
        taps = self.f.shape[0], self.f.shape[1]
        small = self.f.numel() <= MAX_TAPS and max(*self.up, *self.down) <= 2 and max(map(abs, self.padding)) <= 64
        if not (small and is_supported_image(self.x) and self.x.numel() * math.prod(self.up) < MAX_ELEMENTS):
            return None
        if any(side * down % up for side, down, up in zip(_get_block(taps), self.down, self.up, strict=True)):
            return None
        phase = -self.padding[2] % self.up[0], -self.padding[0] % self.up[1]
        return build_variant(self.x.dtype, has_wide_lanes(self.x), taps, self.up, self.down, phase)

    def launch(self, kernel: Kernel) -> tuple[Tensor]:
        batch, channels, *input_size = self.x.shape
        axes = zip(input_size, self.up, (self.padding[2:], self.padding[:2]), self.f.shape, self.down, strict=True)
        size = [(side * up + sum(padding) - taps) // down + 1 for side, up, padding, taps, down in axes]
        if channels <= IMAGE_CHANNELS:
            x, y, batch, channels = self.x.contiguous(), self.x.new_empty(batch, channels, *size), batch * channels, 1
        else:
            x, y = get_aligned_image(self.x), self.x.new_empty(batch, *size, channels).permute(0, 3, 1, 2)
        f = self.f.to(x.device, torch.float32).contiguous()
        origin = -self.padding[2] // self.up[0], -self.padding[0] // self.up[1]
        args = struct.pack(  # struct Args of resample.h
            "3P7if", x.data_ptr(), y.data_ptr(), f.data_ptr(), *input_size, *size, *origin, self.flip, self.gain
        )
        rows, columns = (math.ceil(side / block) for side, block in zip(size, _get_block(f.shape), strict=True))
        kernel((batch, rows, columns, channels), args)
        return (y,)

    @staticmethod
    def draw_example(variant: Variant, draw: Sampler) -> "Resample":
        constants = dict(variant.constants)
        taps, up, down, phase = ((constants[f"{name}_Y"], constants[f"{name}_X"]) for name in _PAIR_NAMES)
        x = draw(2, 24 if variant.pack > 1 else 3, 13, 11, image=True)
        return Resample(x, draw(*taps), up, down, (6 - phase[1], 5, 4 - phase[0], 7), True, 1.5)


_PAIR_NAMES = ("TAPS", "UP", "DOWN", "PHASE")


def build_variant(
    dtype: torch.dtype, wide: bool, taps: Pair, up: Pair = (1, 1), down: Pair = (1, 1), phase: Pair = (0, 0)
) -> Variant:
    pairs = (*zip(_PAIR_NAMES, (taps, up, down, phase), strict=True), ("OUTPUTS", _get_block(taps)))
    constants = tuple((f"{name}_{axis}", value) for name, pair in pairs for axis, value in zip("YX", pair, strict=True))
    pack = 8 // dtype.itemsize if max(down) > 1 else 4  # A GPU thread also holds a block of sums.
    return Variant(Resample, "resample", dtype, pack if wide else 1, constants)


def _get_block(taps: Sequence[int]) -> Pair:
    """Rows and columns of a lane's outputs. Neighbors along a filter share their loads."""
    return (2, 4) if min(taps) > 1 else (8, 1) if taps[0] > 1 else (1, 8)
