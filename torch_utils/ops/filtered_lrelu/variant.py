"""The arguments of a call, and the kernel variant that they select."""

from collections.abc import Sequence
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from torch_utils.ops.runtime.arguments import DTYPES
from torch_utils.ops.upfirdn2d.geometry import Padding, Pair, get_filter_size, get_output_size

SIGNS_PER_WORD = 16


class Spec(NamedTuple):
    """The arguments of `filtered_lrelu` that are not tensors."""

    up: int
    down: int
    padding: Sequence[int]
    gain: float
    slope: float
    clamp: float | None
    flip_filter: bool

    def get_sizes(self, size: Sequence[int], fu: Tensor | None, fd: Tensor | None) -> tuple[Pair, Pair]:
        """The (height, width) of the upsampled samples that the output reads, and of the output."""
        fine = get_output_size(size, get_filter_size(fu), self.up, 1, Padding(*self.padding))
        (height, width), taps = (
            get_output_size(fine, get_filter_size(fd), 1, self.down, Padding.parse(0)),
            get_filter_size(fd),
        )
        return ((height - 1) * self.down + taps[0], (width - 1) * self.down + taps[1]), (height, width)

    def get_origin(self, fu: Tensor) -> Pair:
        """Where the first output's window starts on the fine grid, counted from the first input pixel."""
        return len(fu) - 1 - self.padding[2], len(fu) - 1 - self.padding[0]


class Mode(IntEnum):
    INFER = 0
    RECORD = 1  # Forward, keeping two bits of each upsampled value for the backward pass.
    BACKWARD = 2


class Form(IntEnum):
    SEPARABLE = 0
    FULL = 1
    MIRRORED = 2  # Two-dimensional and symmetric along both axes, which halves the multiplications.


class Stage(NamedTuple):
    """One of the op's two resampling steps."""

    factor: int
    taps: int
    form: Form


class Variant(NamedTuple):
    """The compile-time constants of a kernel. Image sizes and tap values are launch arguments."""

    dtype: torch.dtype
    up: Stage
    down: Stage
    phase: Pair

    @classmethod
    def from_call(cls, dtype: torch.dtype, fu: Tensor, fd: Tensor, spec: Spec) -> "Variant":
        period = max(spec.up, spec.down)
        y, x = spec.get_origin(fu)
        return cls(
            dtype,
            _get_stage(get_host_taps(fu), spec.up),
            _get_stage(get_host_taps(fd), spec.down),
            (y % period, x % period),
        )

    def get_stages(self, mode: Mode) -> tuple[Stage, Stage]:
        """The upsampling and the downsampling step of a pass; the backward pass swaps them."""
        up, down = (self.down, self.up) if mode is Mode.BACKWARD else (self.up, self.down)
        folds = up.form is not Form.MIRRORED or up.factor == 2  # Only two phases are each other's mirror image.
        return up if folds else up._replace(form=Form.FULL), down

    def uses_row_pairs(self, mode: Mode, gpu: bool) -> bool:
        """Whether a pass downsamples two fine rows at once. A GPU thread has no registers for a second row."""
        up, down = self.get_stages(mode)
        return not gpu and (up.form, down.form, down.factor) == (Form.SEPARABLE, Form.MIRRORED, 2)

    def get_defines(self, mode: Mode, strip: int, gpu: bool) -> list[str]:
        """Compiler flags that set the constants of lane.h."""
        up, down = self.get_stages(mode)
        y, x = (-phase if mode is Mode.BACKWARD else phase for phase in self.phase)
        constants = {
            DTYPES[self.dtype]: 1,
            "ENTRY": get_entry_name(mode),
            "MODE": mode.name,
            "STRIP": strip,
            "PAIRS_ROWS": int(self.uses_row_pairs(mode, gpu)),
            "PHASE_Y": y % up.factor,
            "PHASE_X": x % up.factor,
        }
        for name, stage in (("UP", up), ("DOWN", down)):
            constants |= {name: stage.factor, f"{name}_TAPS": stage.taps, f"{name}_FORM": stage.form.name}
        return [f"-D{name}={value}" for name, value in constants.items()]


def get_entry_name(mode: Mode) -> str:
    return f"filtered_lrelu_{mode.name.lower()}"


def is_supported(x: Tensor, fu: Tensor, fd: Tensor, spec: Spec) -> bool:
    """Whether some variant computes this call. Reads no tensor's values."""
    channels, height, width = x.shape[1:]
    oversampled = x.is_cpu and spec.up >= spec.down == 4  # The paper's m = 4, whose rows exceed a GPU's registers.
    return (
        x.dtype in DTYPES
        and x.numel() > 0
        and (spec.up, spec.down) in ((2, 2), (4, 2), (2, 4), *(((4, 4), (8, 4)) if oversampled else ()))
        and _is_supported_filter(fu, spec.up, square=spec.up == 2)
        and _is_supported_filter(fd, spec.down, square=spec.down == 2 or oversampled)
        # The kernel's arithmetic within a row, and on row and column numbers, has 32 bits.
        and max(height, width, *map(abs, spec.padding), channels) <= 1 << 14
    )


def _is_supported_filter(f: Tensor, factor: int, square: bool) -> bool:
    valid_shape = f.ndim == 1 or (square and f.ndim == 2 and f.shape[0] == f.shape[1])
    return valid_shape and len(f) / factor in (2, 4, 6, 8)


class Taps(NamedTuple):
    """A filter's values on the host, in a form that can key a cache."""

    data: bytes
    shape: tuple[int, ...]

    def to_array(self) -> np.ndarray:
        return np.frombuffer(self.data, np.float32).reshape(self.shape)


_host_copies = WeakTensorKeyDictionary()


def get_host_taps(f: Tensor) -> Taps:
    """The kernel takes taps as launch arguments. A GPU's filter is copied once, and again only if it changes."""
    version = None if f.is_inference() else f._version
    entry = _host_copies.get(f)
    if entry is None or entry[0] != version or f.is_cpu:
        entry = _host_copies[f] = version, Taps(f.float().numpy(force=True).tobytes(), tuple(f.shape))
    return entry[1]


@lru_cache(256)
def _get_stage(taps: Taps, factor: int) -> Stage:
    f = taps.to_array()
    if f.ndim == 1:
        return Stage(factor, len(f), Form.SEPARABLE)
    mirrored = np.array_equal(f, f[::-1]) and np.array_equal(f, f[:, ::-1])
    return Stage(factor, len(f), Form.MIRRORED if mirrored else Form.FULL)
