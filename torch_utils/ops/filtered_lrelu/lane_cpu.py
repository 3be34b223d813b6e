"""The lane kernel on a CPU."""

import math
from collections.abc import Sequence

import torch

from torch_utils.ops.filtered_lrelu.lane import Grid, LaneKernel, split_output
from torch_utils.ops.filtered_lrelu.variant import Mode, Variant, get_entry_name
from torch_utils.ops.runtime.cxx import MIN_CHANNELS, load_library

# On a Zen 3, strips of 32 to 96 and tiles of 300 rows were no faster, beyond noise, on T-256 and R-256.
STRIP, TILE_ROWS = 56, 96


class CpuKernel(LaneKernel):
    gpu = False

    def __init__(self, variant: Variant) -> None:
        self.variant = variant
        builds = [variant.get_defines(mode, STRIP, gpu=False) for mode in Mode]
        library = load_library(["lane_cpu.cpp", "lane.h"], builds)
        self._entries = [getattr(library, get_entry_name(mode)) for mode in Mode]

    def choose_grid(self, mode: Mode, shape: Sequence[int]) -> Grid:
        # Independent of the thread count, so that the order of the gradients' sums is too.
        return split_output(shape, STRIP, math.ceil(shape[2] / TILE_ROWS))

    def launch(self, mode: Mode, args: bytes, grid: Grid) -> None:
        assert grid.channels >= MIN_CHANNELS
        self._entries[mode](args, torch.get_num_threads())
