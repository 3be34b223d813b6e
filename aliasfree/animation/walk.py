"""A looping track through a list of latents: a spline in time, or a panorama that scrolls past them."""

import math
from collections.abc import Callable, Sequence
from functools import cache, lru_cache

import numpy as np
import torch
from torch import Tensor

from aliasfree import defaults
from aliasfree.animation.rendering import Shots
from aliasfree.latents import LatentSequence
from aliasfree.networks.canvas import PANORAMA_MARGIN
from dnnlib.errors import UserError
from torch_utils.devices import copy_to_device

MAX_KEYFRAMES = 10_000_000  # Over all cells.
MAX_WINDOW_BYTES = 2 << 30  # Of the keyframes that one spline segment reads, over all cells.
SPLINE_RADIUS = 12  # A keyframe's weight in a cubic spline falls 3.7-fold with each further one, to 1e-7 here.
SPLINE_OFFSETS = range(-SPLINE_RADIUS, SPLINE_RADIUS + 2)


def arrange_keyframes(count: int, cells: int, keyframes: int | None, shuffle_seed: int | None) -> np.ndarray:
    """`[cells, keyframes]` indices in a list of `count` latents, which repeats if it is too short."""
    if keyframes is None and count % cells:
        raise UserError(
            f"{count} seeds and latents do not divide among the {cells} cells of the grid. "
            f"Give a multiple of {cells}, or `num_keyframes`."
        )
    total = cells * keyframes if keyframes else count
    if total > MAX_KEYFRAMES:
        raise UserError(f"{total:,} keyframes are more than the limit of {MAX_KEYFRAMES:,}. Use fewer.")
    indices = np.arange(total) % count
    if shuffle_seed is not None:
        np.random.RandomState(shuffle_seed).shuffle(indices)
    return indices.reshape(cells, -1)


class KeyframeLoop:
    """The latents of each cell's keyframes, which take the labels of `sequences` in turn. Recent ones are cached."""

    def __init__(self, sequences: Sequence[LatentSequence], indices: np.ndarray) -> None:
        """`indices` is from `arrange_keyframes`."""
        G, self.cell_count = sequences[0].G, len(indices)
        if self.cell_count > (max_cells := MAX_WINDOW_BYTES // (len(SPLINE_OFFSETS) * G.num_ws * G.w_dim * 4)):
            raise UserError(
                f"{self.cell_count:,} cells exceed this network's limit of {max_cells:,}. Use a smaller `grid`."
            )
        self._sequences, self._indices = sequences, indices
        self._get_cached = lru_cache(len(SPLINE_OFFSETS))(self._compute_keyframe)

    def __len__(self) -> int:
        return max(self._indices.shape[1], len(self._sequences))

    def get_window(self, index: int, offsets: range) -> Tensor:
        """`[len(offsets), cells, num_ws, w_dim]`"""
        return torch.stack([self._get_cached((index + offset) % len(self)) for offset in offsets])

    def _compute_keyframe(self, index: int) -> Tensor:
        indices = self._indices[:, index % self._indices.shape[1]]
        return self._sequences[index % len(self._sequences)].compute_ws(indices.tolist())


class Walk:
    """Each cell follows a periodic cubic spline through its keyframes, while the camera moves away and back."""

    def __init__(
        self,
        keyframes: KeyframeLoop,
        get_positions: Callable[[np.ndarray], np.ndarray],
        frame_count: int,
        translate: tuple[float, float] = defaults.TRANSLATE,
        rotate: float = defaults.ROTATE,
        visible_cells: float | None = None,
    ) -> None:
        """`get_positions` maps frames to keyframes. With `visible_cells`, the walk scrolls a panorama of them."""
        self._keyframes, self._get_positions, self._frame_count = keyframes, get_positions, frame_count
        self._translate, self._rotate, self._is_panorama = translate, rotate, visible_cells is not None
        radius = SPLINE_RADIUS if visible_cells is None else math.ceil(visible_cells / 2) + PANORAMA_MARGIN
        self._offsets = range(-radius, radius + 2)
        self.latent_count = len(self._offsets) if self._is_panorama else keyframes.cell_count

    def compute_shots(self, frames: np.ndarray) -> Shots:
        indices, fractions = np.divmod(self._get_positions(frames), 1)
        parts = []
        for index in np.unique(indices):  # The positions never decrease.
            window, selected = self._keyframes.get_window(int(index), self._offsets), fractions[indices == index]
            if self._is_panorama:
                parts.append(window[:, 0].expand(len(selected), -1, -1, -1))
            else:
                weights = torch.from_numpy(_get_cardinal_spline()(selected)).float()
                parts.append(torch.tensordot(copy_to_device(weights, window.device), window, dims=1))
        scrolls = fractions - self._offsets.start if self._is_panorama else None
        return Shots(torch.cat(parts), self._compute_cameras(frames / self._frame_count), scrolls)

    def _compute_cameras(self, times: np.ndarray) -> np.ndarray:
        """A raised cosine to the full transform and back. A multiple of 360 degrees has constant angular speed."""
        amplitudes = (1 - np.cos(2 * math.pi * times)) / 2
        angles = self._rotate * (amplitudes if self._rotate % 360 else times)
        return np.column_stack([np.outer(amplitudes, self._translate), angles])


@cache
def _get_cardinal_spline() -> Callable[[np.ndarray], np.ndarray]:
    """The weights of the keyframes at `SPLINE_OFFSETS`, at times between keyframes 0 and 1."""
    from scipy.interpolate import CubicSpline

    return CubicSpline(SPLINE_OFFSETS, np.eye(len(SPLINE_OFFSETS)), bc_type="natural")
