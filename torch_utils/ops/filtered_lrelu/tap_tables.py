"""Factorizes filters into separable terms, and packs their taps as tensor_core.cu reads them."""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_utils.ops.filtered_lrelu.variant import Taps

RANK_TOLERANCE = 3e-4  # Singular values below this fraction of the largest are smaller than float16 tap rounding.
SCALE_CANDIDATES = np.geomspace(0.71, 1.41, 4000)


class Factors(NamedTuple):
    """`[rank, taps]` each. The filter is the sum of the outer products of their rows."""

    vertical: np.ndarray
    horizontal: np.ndarray


class TapTables(NamedTuple):
    """The taps of one pass. After rounding they compute `up_gain` and `down_gain` times the exact result."""

    fragments: Tensor  # The horizontal taps, as B operands.
    vertical_taps: bytes
    up_gain: float
    down_gain: float


@cache
def factorize_filter(taps: Taps) -> Factors:
    """The truncated singular value decomposition. Config R's radial filters have rank 2 to 4."""
    f = taps.to_array().astype(np.float64)
    if f.ndim == 1:
        return Factors(f[None], f[None])
    if not np.isfinite(f).all():
        return Factors(f, np.eye(len(f)))
    left, values, right = np.linalg.svd(f)
    rank = max(np.count_nonzero(values > RANK_TOLERANCE * values[0]), 1)
    roots = np.sqrt(values[:rank, None])
    return Factors(left.T[:rank] * roots, right[:rank] * roots)


@cache  # Unbounded, because a CUDA graph keeps the address of `fragments`.
def build_tap_tables(
    up_filter: Taps,
    down_filter: Taps,
    backward: bool,
    flip: bool,
    up_offset: int,
    down_offset: int,
    device: torch.device,
) -> TapTables:
    """The filters are those of the pass, `flip` is the op's `flip_filter`, and the offsets are horizontal phases."""
    factors = (*factorize_filter(up_filter), *factorize_filter(down_filter))
    up_y, up_x, down_y, down_x = (taps[:, ::-1] if flip == backward else taps for taps in factors)
    up, down = up_x.shape[1] // 6, down_x.shape[1] // 6
    # Unit gain at each step keeps the intermediate values in float16's range, whatever the filter's normalization.
    y_scale, x_scale, down_y_scale, down_scale = map(_find_rounding_scale, (up_y, up_x, down_y, down_x), (up, up, 1, 1))
    k, n = np.ogrid[:16, :8]
    column = k // 8 * 8 + k % 8 // 2 + 4 * (k % 2)
    fragments = [
        *(_pack_fragment(taps * x_scale, column * up + up_offset - 8 * i - n) for taps in up_x for i in range(up)),
        *(
            _pack_fragment(taps * down_scale, 16 * i + k - n * down - down_offset)
            for taps in down_x
            for i in range(down)
        ),
    ]
    vertical_taps = _pack_half2(up_y * y_scale)
    vertical_taps += (
        _pack_half2(down_y * down_y_scale) if backward else (down_y * down_y_scale).astype(np.float32).tobytes()
    )
    table = torch.from_numpy(np.concatenate(fragments)).to(device)
    return TapTables(table, vertical_taps, y_scale * x_scale, down_y_scale * down_scale)


def _pack_half2(taps: np.ndarray) -> bytes:
    return np.repeat(taps, 2).astype(np.float16).tobytes()


def _find_rounding_scale(taps: np.ndarray, factor: int) -> float:
    """The scale at which rounding `taps` to float16 has the least relative error, near an L1 norm of `factor`."""
    scales = SCALE_CANDIDATES * factor / (np.abs(taps[0]).sum() or 1)
    scaled = scales[:, None] * taps.ravel()
    return float(scales[np.argmin(np.linalg.norm(scaled.astype(np.float16) - scaled, axis=1) / scales)])


def _pack_fragment(taps: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """The B operand, `[2 registers, 32 lanes]`, of the 16x8 matrix `taps[indices]`, which is zero outside `taps`."""
    matrix = np.where((indices >= 0) & (indices < len(taps)), taps[indices.clip(0, len(taps) - 1)], 0)
    by_lane = matrix.astype(np.float16).reshape(2, 4, 2, 8).transpose(0, 3, 1, 2)
    return np.ascontiguousarray(by_lane).view(np.int32).ravel()
