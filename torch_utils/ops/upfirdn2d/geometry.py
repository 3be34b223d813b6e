"""Paddings, filter sizes and output sizes of resampling."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from dnnlib import UserError

Pair = tuple[int, int]


class Padding(NamedTuple):
    """Zeros around the upsampled image; negative amounts crop it."""

    left: int
    right: int
    top: int
    bottom: int

    @classmethod
    def parse(cls, padding: int | Sequence[int]) -> "Padding":
        """Reads one integer, `[x, y]`, or `[left, right, top, bottom]`."""
        try:
            amounts = [int(amount) for amount in padding] if isinstance(padding, Sequence) else [int(padding)] * 2
        except (TypeError, ValueError):
            amounts = []
        if len(amounts) not in (2, 4):
            raise UserError(f"`padding` must be an integer, [x, y] or [left, right, top, bottom], not {padding!r}.")
        return cls(*amounts) if len(amounts) == 4 else cls(amounts[0], amounts[0], amounts[1], amounts[1])


def get_filter_size(f: Tensor | None) -> Pair:
    """The (height, width) that a filter covers."""
    if f is None:
        return 1, 1
    if f.ndim not in (1, 2) or f.numel() == 0 or f.requires_grad:
        actual = f"shape {list(f.shape)} and requires_grad={f.requires_grad}"
        raise UserError(f"A filter (`f`, `fu` or `fd`) must be a nonempty 1-D or 2-D constant, but has {actual}.")
    return f.shape[0], f.shape[-1]


def get_output_size(size: Sequence[int], taps: Pair, up: int, down: int, padding: Padding) -> Pair:
    """The (height, width) of the output of `upfirdn2d` for an image of `size`."""
    if up < 1 or down < 1:
        raise UserError(f"`up` and `down` must be at least 1, not {up} and {down}.")
    height = (size[0] * up + padding.top + padding.bottom - taps[0]) // down + 1
    width = (size[1] * up + padding.left + padding.right - taps[1]) // down + 1
    if height < 1 or width < 1:
        raise UserError(f"Filtering a {size[1]}x{size[0]} image gives an empty output. Increase `padding`.")
    return height, width


def get_adjoint_padding(size: Sequence[int], taps: Pair, up: int, down: int, padding: Padding) -> Padding:
    """The padding of the transposed op, which swaps `up` with `down` and flips the filter."""
    height, width = get_output_size(size, taps, up, down, padding)
    return Padding(
        left=taps[1] - 1 - padding.left,
        right=(size[1] - 1) * up + 1 + padding.left - width * down,
        top=taps[0] - 1 - padding.top,
        bottom=(size[0] - 1) * up + 1 + padding.top - height * down,
    )
