"""Naive implementations of the ops: the benchmarks' baseline and, in float64, the tests' reference."""

import math
from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor


def upfirdn2d(
    x: Tensor,
    f: Tensor | None,
    up: int = 1,
    down: int = 1,
    padding: Sequence[int] = (0, 0, 0, 0),
    flip_filter: bool = False,
    gain: float = 1,
) -> Tensor:
    batch, channels, height, width = x.shape
    upsampled = x.new_zeros(batch, channels, height * up, width * up)
    upsampled[..., ::up, ::up] = x * gain
    left, right, top, bottom = padding
    margin = max(map(abs, padding))
    x = F.pad(upsampled, [margin] * 4)[
        ..., margin - top : margin + height * up + bottom, margin - left : margin + width * up + right
    ]
    for taps in [] if f is None else [f] if f.ndim == 2 else [f[None, :], f[:, None]]:
        taps = taps.to(x) if flip_filter else taps.to(x).flip(0, 1)
        x = F.conv2d(x, taps.expand(channels, 1, -1, -1), groups=channels)
    return x[..., ::down, ::down]


def filtered_lrelu(
    x: Tensor,
    fu: Tensor | None,
    fd: Tensor | None,
    b: Tensor,
    up: int,
    down: int,
    padding: Sequence[int],
    slope: float = 0.2,
    clamp: float | None = None,
    flip_filter: bool = False,
    *,
    scale: Tensor | None = None,
    post: Tensor | None = None,
) -> Tensor:
    x = x if scale is None else x * scale[..., None, None]
    x = upfirdn2d(x + b[:, None, None], fu, up, 1, padding, flip_filter, up**2)
    x = F.leaky_relu(x, slope) * math.sqrt(2)
    x = x if clamp is None else x.clamp(-clamp, clamp)
    x = upfirdn2d(x, fd, 1, down, flip_filter=flip_filter)
    return x if post is None else x * post[..., None, None]
