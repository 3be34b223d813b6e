"""Resampling in stock PyTorch ops: polyphase depthwise convolutions, never one over inserted zeros."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_utils.ops.upfirdn2d.geometry import Pair


def correlate(x: Tensor, f: Tensor, up: Pair, down: Pair, padding: Sequence[int]) -> Tensor:
    left, right, top, bottom = padding
    if up == (1, 1):
        if left == right >= 0 and top == bottom >= 0:
            return _correlate_depthwise(x, f, down, (top, left))
        return _correlate_depthwise(_pad_and_crop(x, padding), f, down, (0, 0))
    # The interleaved phases are the full correlation: every position at which the filter overlaps a pixel.
    extra_y, extra_x = -f.shape[0] % up[0], -f.shape[1] % up[1]
    f = F.pad(f, (extra_x, 0, extra_y, 0))
    phase_padding = f.shape[0] // up[0] - 1, f.shape[1] // up[1] - 1
    phases = [
        _correlate_depthwise(x, f[row :: up[0], column :: up[1]], (1, 1), phase_padding).permute(0, 2, 3, 1)
        for row in reversed(range(up[0]))
        for column in reversed(range(up[1]))
    ]
    rows = [_interleave_phases(phases[start : start + up[1]], 2) for start in range(0, len(phases), up[1])]
    full = _interleave_phases(rows, 1).permute(0, 3, 1, 2)
    excess = (f.shape[1] - extra_x - 1, f.shape[1] - up[1], f.shape[0] - extra_y - 1, f.shape[0] - up[0])
    return _pad_and_crop(full, [requested - existing for requested, existing in zip(padding, excess, strict=True)])[
        ..., :: down[0], :: down[1]
    ]


def _correlate_depthwise(x: Tensor, f: Tensor, stride: Pair, padding: Pair) -> Tensor:
    channels = x.shape[1]
    return F.conv2d(x, f.expand(channels, 1, -1, -1), stride=stride, padding=padding, groups=channels)


def _interleave_phases(parts: list[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.stack(parts, dim + 1).flatten(dim, dim + 1)


def _pad_and_crop(x: Tensor, padding: Sequence[int]) -> Tensor:
    """Pad before cropping: `F.pad` crops first, and so fails where a crop reaches into the other side's zeros."""
    if max(padding) > 0:
        x = F.pad(x, [max(amount, 0) for amount in padding])
    left, right, top, bottom = (max(-amount, 0) for amount in padding)
    return x[..., top : x.shape[2] - bottom, left : x.shape[3] - right]
