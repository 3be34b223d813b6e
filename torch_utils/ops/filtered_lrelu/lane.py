"""The lane kernel's grid, sign format and arguments, for both backends."""

import math
import struct
from abc import abstractmethod
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_utils.ops.filtered_lrelu.kernel import Kernel, Operands
from torch_utils.ops.filtered_lrelu.variant import SIGNS_PER_WORD, Form, Mode, Spec, Taps, Variant, get_host_taps
from torch_utils.ops.runtime.arguments import get_address, get_row_major


class Grid(NamedTuple):
    """The partition of an output into the lanes' tiles."""

    batch: int
    channels: int
    tile_rows: int
    tiles: int
    strips: int


def split_output(shape: Sequence[int], strip: int, tiles: int) -> Grid:
    """Splits an output into about `tiles` bands of an even height, which keeps them all on the same filter phase."""
    batch, channels, height, width = shape
    tile_rows = 2 * math.ceil(height / tiles / 2)
    return Grid(batch, channels, tile_rows, math.ceil(height / tile_rows), math.ceil(width / strip))


def unpack_signs(signs: Tensor) -> tuple[Tensor, Tensor]:
    """Boolean `[batch, channels, fine rows, fine columns]` tensors, with padding: negative, and clamped."""
    shifts = 2 * torch.arange(SIGNS_PER_WORD - 1, -1, -1, device=signs.device, dtype=signs.dtype)
    codes = (signs.permute(0, 3, 1, 2)[..., None] >> shifts).flatten(3)
    return (codes & 2) != 0, (codes & 1) != 0


class LaneKernel(Kernel):
    """The kernel of lane.h. A backend chooses the grid and launches it."""

    gpu: bool

    @abstractmethod
    def choose_grid(self, mode: Mode, shape: Sequence[int]) -> Grid: ...

    @abstractmethod
    def launch(self, mode: Mode, args: bytes, grid: Grid) -> None: ...

    @staticmethod
    def allocate_signs(x: Tensor, fine_size: Sequence[int], record: bool) -> Tensor:
        rows, columns = fine_size if record else (0, 0)
        return x.new_empty(
            len(x), rows, (columns + SIGNS_PER_WORD - 1) // SIGNS_PER_WORD, x.shape[1], dtype=torch.int32
        )

    def run_pass(
        self,
        mode: Mode,
        source: Tensor,
        y: Tensor | None,
        target: Tensor,
        signs: Tensor,
        operands: Operands,
        spec: Spec,
    ) -> Tensor:
        backward, grid = mode is Mode.BACKWARD, self.choose_grid(mode, target.shape)
        sums = source.new_empty(grid.tiles * grid.strips * backward, 3, *target.shape[:2], dtype=torch.float32)
        source = source.contiguous(memory_format=torch.channels_last)
        y = None if y is None else y.contiguous(memory_format=torch.channels_last)
        scale, bias, post = map(get_row_major, operands[2:])
        tensors = (source, target, signs.contiguous(), scale, bias, post, y, sums)
        args = struct.pack(  # struct Args of lane.h
            "8P15i3f",
            *map(get_address, tensors),
            *(grid.batch, grid.channels, *source.shape[2:], *target.shape[2:], scale.stride(0), post.stride(0)),
            *(-start if backward else start for start in spec.get_origin(operands.fu)),
            *(*signs.shape[1:3], grid.tile_rows, grid.tiles, grid.strips),
            *(spec.gain, spec.slope, min(math.inf if spec.clamp is None else spec.clamp, 1e30)),
        )
        args += _pack_taps(
            get_host_taps(operands.fu), get_host_taps(operands.fd), self.variant, mode, spec.flip_filter, self.gpu
        )
        self.launch(mode, args + bytes(-len(args) % 8), grid)
        return sums


@lru_cache(256)
def _pack_taps(fu: Taps, fd: Taps, variant: Variant, mode: Mode, flip_filter: bool, gpu: bool) -> bytes:
    """The kernel convolves to upsample and correlates to downsample, so the backward pass swaps the two."""
    up, down = fu.to_array() * variant.up.factor ** len(fu.shape), fd.to_array()
    up, down = (np.flip(up), down) if flip_filter else (up, np.flip(down))
    if mode is Mode.BACKWARD:
        up, down = down, up
    if variant.get_stages(mode)[0].form is Form.MIRRORED:
        up = _fold_rows(up)
    return up.tobytes() + (_fold_rows(down) if variant.uses_row_pairs(mode, gpu) else down).tobytes()


def _fold_rows(f: np.ndarray) -> np.ndarray:
    """The even and the odd part of each pair of rows."""
    return np.stack([f[0::2] + f[1::2], f[0::2] - f[1::2]], axis=1) / 2
