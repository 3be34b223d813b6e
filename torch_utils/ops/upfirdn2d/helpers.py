"""Resampling that keeps an image's extent, with the signatures of NVlabs/stylegan3."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_utils.ops.upfirdn2d.geometry import Padding, get_filter_size
from torch_utils.ops.upfirdn2d.op import upfirdn2d

MIN_SEPARABLE_TAPS = 8

Amounts = int | Sequence[int]


def setup_filter(
    f: Any,
    device: torch.device | str = "cpu",
    normalize: bool = True,
    flip_filter: bool = False,
    gain: float = 1,
    separable: bool | None = None,
) -> Tensor:
    """A float32 filter from taps. A short 1-D filter becomes 2-D, unless it is `separable`."""
    taps = torch.atleast_1d(torch.as_tensor(1 if f is None else f, dtype=torch.float32))
    if taps.ndim == 1 and not (len(taps) >= MIN_SEPARABLE_TAPS if separable is None else separable):
        taps = taps.outer(taps)
    scale = gain ** (taps.ndim / 2) / (taps.sum() if normalize else 1)  # A 1-D filter is applied twice.
    return (scale * (taps.flip(tuple(range(taps.ndim))) if flip_filter else taps)).to(device)


def filter2d(
    x: Tensor, f: Tensor | None, padding: Amounts = 0, flip_filter: bool = False, gain: float = 1, impl: str = "cuda"
) -> Tensor:
    return upfirdn2d(x, f, 1, 1, _center_padding(f, 1, 1, padding), flip_filter, gain, impl)


def upsample2d(
    x: Tensor,
    f: Tensor | None,
    up: int = 2,
    padding: Amounts = 0,
    flip_filter: bool = False,
    gain: float = 1,
    impl: str = "cuda",
) -> Tensor:
    return upfirdn2d(x, f, up, 1, _center_padding(f, up, 1, padding), flip_filter, gain * up**2, impl)


def downsample2d(
    x: Tensor,
    f: Tensor | None,
    down: int = 2,
    padding: Amounts = 0,
    flip_filter: bool = False,
    gain: float = 1,
    impl: str = "cuda",
) -> Tensor:
    return upfirdn2d(x, f, 1, down, _center_padding(f, 1, down, padding), flip_filter, gain, impl)


def _center_padding(f: Tensor | None, up: int, down: int, padding: Amounts) -> list[int]:
    """`padding`, plus that which gives an output of `up / down` times the size, with the same center."""
    amounts = []
    for taps in get_filter_size(f)[::-1]:
        before = (taps + up - down) // 2
        amounts += [before, taps - down - before]
    return [amount + extra for amount, extra in zip(amounts, Padding.parse(padding), strict=True)]
