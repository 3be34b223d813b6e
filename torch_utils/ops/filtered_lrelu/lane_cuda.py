"""The lane kernel on a GPU, for the calls that the tensor-core kernel does not compute."""

import math
from collections.abc import Sequence
from functools import lru_cache

import torch

from torch_utils.ops.filtered_lrelu.lane import Grid, LaneKernel, split_output
from torch_utils.ops.filtered_lrelu.variant import Form, Mode, Variant, get_entry_name
from torch_utils.ops.runtime.gpu import load_functions

SOURCES = ("lane_cuda.cu", "lane.h")
BLOCK = 64  # Threads.


def get_strip_width(variant: Variant, mode: Mode) -> int:
    """The widest strip whose rows fit a thread's 255 registers. The tests check T's and R's variants for spills."""
    up, down = variant.get_stages(mode)
    if mode is not Mode.BACKWARD:
        return 16 // down.factor  # One word of signs.
    if down.factor == 2:
        return 8 if up.form is Form.SEPARABLE else 6
    return 3 if _has_high_register_pressure(variant, mode) else 4


def _has_high_register_pressure(variant: Variant, mode: Mode) -> bool:
    """Whether a pass needs the most registers: 4x down, with a radial filter or bfloat16's conversions."""
    up, down = variant.get_stages(mode)
    return down.factor == 4 and (up.form is not Form.SEPARABLE or variant.dtype == torch.bfloat16)


def get_compile_options(variant: Variant, mode: Mode) -> list[str]:
    options = [f"-DBLOCK={BLOCK}", *variant.get_defines(mode, get_strip_width(variant, mode), gpu=True)]
    up, down = variant.get_stages(mode)
    # By default the assembler hoists so much out of the loops with a factor of 4 that it spills up to 500 bytes.
    if 4 in (up.factor, down.factor) and (up.factor, down.form) != (4, Form.SEPARABLE):
        options.append(
            f"--ptxas-options={'-O1' if _has_high_register_pressure(variant, mode) else '--register-usage-level=0'}"
        )
    return options


class CudaKernel(LaneKernel):
    gpu = True

    def __init__(self, variant: Variant, device: torch.device) -> None:
        self.variant = variant
        builds = [(get_compile_options(variant, mode), get_entry_name(mode)) for mode in Mode]
        self._functions = load_functions(SOURCES, builds, BLOCK, device)

    def choose_grid(self, mode: Mode, shape: Sequence[int]) -> Grid:
        return choose_grid(self.variant, mode, tuple(shape), self._functions[mode].resident_blocks)

    def launch(self, mode: Mode, args: bytes, grid: Grid) -> None:
        self._functions[mode].launch(args, count_blocks(grid))


def count_blocks(grid: Grid) -> int:
    return grid.batch * grid.tiles * math.ceil(grid.strips * grid.channels / BLOCK)


@lru_cache(1024)
def choose_grid(variant: Variant, mode: Mode, shape: tuple[int, ...], resident_blocks: int) -> Grid:
    """More tiles fill a large GPU, but each repeats some rows. Minimizes waves of blocks times rows per wave."""
    strip, (_, down) = get_strip_width(variant, mode), variant.get_stages(mode)

    def estimate_cost(grid: Grid) -> int:
        return math.ceil(count_blocks(grid) / resident_blocks) * (grid.tile_rows + down.taps // down.factor)

    return min((split_output(shape, strip, tiles) for tiles in range(1, shape[2] // 2 + 2)), key=estimate_cost)
