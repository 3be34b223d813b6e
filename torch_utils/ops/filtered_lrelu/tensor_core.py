"""The float16 kernel for GPUs with tensor cores: its variants, its grid and its arguments."""

import math
import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_utils.ops.filtered_lrelu.kernel import Kernel, Operands
from torch_utils.ops.filtered_lrelu.tap_tables import build_tap_tables, factorize_filter
from torch_utils.ops.filtered_lrelu.variant import Mode, Spec, Variant, get_entry_name, get_host_taps
from torch_utils.ops.runtime.arguments import get_address, get_aligned_image, get_row_major
from torch_utils.ops.runtime.gpu import Launcher, load_functions

SOURCES = ("tensor_core.cu", "warp.h")
SPAN, MAX_RANK = 6, 4
FLOAT16_MAX = 65504


class Tuning(NamedTuple):
    output_blocks: int  # Strip width, in units of 8 columns.
    min_blocks: int  # Resident warps per multiprocessor, which limits the registers of a thread.


class Geometry(NamedTuple):
    """Origins and phases of a pass, which computes along either axis:

    fine[u] = sum(up_taps[i * up + pad - u] * input[i]) and output[o] = sum(down_taps[k] * fine[o * down + shift + k])
    """

    input_x: int
    fine_x: int
    output_x: int
    input_y: int
    fine_y: int
    output_y: int
    up_offset: int
    down_offset: int


def get_rank(x: Tensor, fu: Tensor, fd: Tensor, spec: Spec) -> int | None:
    """The number of separable terms of `fd`, or None if this kernel does not compute the call."""
    supported = (
        x.dtype == torch.float16
        and x.shape[1] % 8 == 0
        and (fu.shape, spec.down, len(fd)) == ((SPAN * spec.up,), 2, SPAN * 2)
        and spec.slope <= 1
    )
    if not supported:
        return None
    rank = len(factorize_filter(get_host_taps(fd)).vertical)
    return rank if rank <= MAX_RANK else None


def get_tuning(up: int, rank: int, mode: Mode) -> Tuning:
    """The widest strip whose rows fit a thread's 255 registers."""
    if mode is Mode.BACKWARD:
        return Tuning(3 if up == 2 else (2, 2, 1, 1)[rank - 1], 8)
    return Tuning((3, 3, 2, 2)[rank - 1] if mode is Mode.INFER else (3, 2, 2, 1)[rank - 1], 8)


def get_defines(variant: Variant, rank: int, mode: Mode, tuning: Tuning) -> list[str]:
    up, phase = variant.up.factor, variant.phase[0]
    if mode is Mode.BACKWARD:
        constants: dict[str, object] = {"UP": 2, "DOWN": up, "UP_RANK": rank, "DOWN_RANK": 1, "ROW_PHASE": phase % 2}
    else:
        constants = {"UP": up, "DOWN": 2, "UP_RANK": 1, "DOWN_RANK": rank, "ROW_PHASE": phase % up}
    constants |= {"SIGN_PHASE": -phase % up if mode is Mode.BACKWARD else 0}
    constants |= {"MODE": mode.name, "ENTRY": get_entry_name(mode)}
    constants |= {"OUTPUT_BLOCKS": tuning.output_blocks, "MIN_BLOCKS": tuning.min_blocks}
    return [f"-D{name}={value}" for name, value in constants.items()]


def unpack_signs(signs: Tensor) -> tuple[Tensor, Tensor]:
    """Boolean `[batch, channels, fine rows, fine columns]` tensors, with padding: negative, and clamped."""
    shifts = torch.arange(0, 32, 2, device=signs.device, dtype=signs.dtype).view(2, 2, 4)
    # The axes are batch, group, word row, block, pair, quad, column of the quad, channel of the pair, and row.
    codes = signs.unflatten(4, (8, 4))[..., None, None, None] >> shifts
    codes = codes.permute(0, 1, 4, 7, 2, 8, 3, 5, 6).flatten(6).flatten(4, 5).flatten(1, 3)
    return (codes & 1) != 0, (codes & 2) != 0


class TensorCoreKernel(Kernel):
    """The three passes of one variant, whose downsampling filter has `rank` separable terms."""

    def __init__(self, variant: Variant, rank: int, device: torch.device, tuning: Tuning | None = None) -> None:
        self.variant = variant
        self._tunings = [tuning or get_tuning(variant.up.factor, rank, mode) for mode in Mode]
        builds = [(get_defines(variant, rank, mode, self._tunings[mode]), get_entry_name(mode)) for mode in Mode]
        self._functions: list[Launcher] = load_functions(SOURCES, builds, 32, device)

    @staticmethod
    def allocate_signs(x: Tensor, fine_size: Sequence[int], record: bool) -> Tensor:
        rows, columns = fine_size if record else (0, 0)
        shape = len(x), (x.shape[1] + 15) // 16, (rows + 3) // 4, (columns + 7) // 8, 32
        return x.new_empty(shape, dtype=torch.int32)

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
        backward, function = mode is Mode.BACKWARD, self._functions[mode]
        geometry = _compute_geometry(spec.up, spec.padding[0], spec.padding[2], backward)
        filters = (operands.fd, operands.fu) if backward else (operands.fu, operands.fd)
        tables = build_tap_tables(
            *map(get_host_taps, filters), backward, spec.flip_filter, *geometry[6:], source.device
        )

        batch, channels, height, width = target.shape
        strips = math.ceil((width - geometry.output_x) / (8 * self._tunings[mode].output_blocks))
        segment_warps = batch * math.ceil(channels / 16) * strips
        segment_rows = choose_segment_rows(height - geometry.output_y, segment_warps, function.resident_blocks)
        segments = math.ceil((height - geometry.output_y) / segment_rows)
        sums = source.new_empty(segments * strips * 4 * backward, 3, batch, channels, dtype=torch.float32)

        source = get_aligned_image(source)
        y = source if y is None else get_aligned_image(y)
        scale, bias, post = map(get_row_major, operands[2:])
        tensors = (source, y, target, signs.contiguous(), tables.fragments, scale, bias, post, sums)
        clamp = FLOAT16_MAX if spec.clamp is None else min(spec.clamp, FLOAT16_MAX)
        abs_weight = float(np.float16((1 - spec.slope) / (1 + spec.slope)))
        gain = spec.up**2 * spec.gain / tables.up_gain / (1 + abs_weight)
        args = struct.pack(  # struct Args of tensor_core.cu
            "9P19i4e3f",
            *map(get_address, tensors),
            *(batch, channels, *source.shape[2:], height, width, scale.stride(0), post.stride(0)),
            *(strips, segments, segment_rows, *signs.shape[2:4], *geometry[:6]),
            *(abs_weight, abs_weight, clamp, clamp),
            *(gain, (gain if backward else 1) / tables.down_gain, clamp / tables.up_gain),
        )
        args += tables.vertical_taps
        function.launch(args + bytes(-len(args) % 8), segment_warps * segments)
        return sums


def _compute_geometry(forward_up: int, left: int, top: int, backward: bool) -> Geometry:
    up, down = (2, forward_up) if backward else (forward_up, 2)
    pad_x, pad_y, shift_x, shift_y = left, top, 0, 0
    if backward:
        pad_x, pad_y, shift_x, shift_y = SPAN * up - 1, SPAN * up - 1, left - SPAN * down + 1, top - SPAN * down + 1
    # Starting at a negative output aligns this pass's blocks and steps with the words of the recorded signs.
    (skipped_columns, down_offset), skipped_rows = divmod(shift_x % 8, down), shift_y % 4 // down
    fine_x, fine_y = shift_x // 8 * 8, shift_y - skipped_rows * down
    input_x, input_y = -((pad_x - fine_x) // up), -((pad_y - fine_y) // up)
    up_offset = input_x * up + pad_x - fine_x
    return Geometry(input_x, fine_x, -skipped_columns, input_y, fine_y, -skipped_rows, up_offset, down_offset)


@lru_cache(1024)
def choose_segment_rows(height: int, segment_warps: int, resident_warps: int) -> int:
    """Minimizes waves times rows per wave. Each segment repeats about 7 rows of its neighbor's work."""

    def estimate_cost(rows: int) -> int:
        return math.ceil(segment_warps * math.ceil(height / rows) / resident_warps) * (rows + 7)

    return min(range(2, height + 2, 2), key=estimate_cost)
