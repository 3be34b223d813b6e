"""Renders the frames of a track, in full batches and in constant memory."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import batched, islice
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from aliasfree import defaults
from aliasfree.generation import build_inverse_transforms, choose_batch_size, render_images
from aliasfree.images import tile_images
from aliasfree.modules import get_device
from aliasfree.networks import Generator
from aliasfree.networks.canvas import Panorama, get_panorama_axis
from aliasfree.networks.sizes import Size
from aliasfree.networks.synthesis import NoiseMode
from torch_utils.devices import copy_to_device

LATENTS_PER_CHUNK = 256  # Latents that are interpolated at once.


class Shots(NamedTuple):
    """What some frames show."""

    ws: Tensor  # [frames, latent_count, num_ws, w_dim]
    cameras: np.ndarray  # [frames, 3]: the shift right and down in image widths, and the rotation in degrees.
    scrolls: np.ndarray | None = None  # [frames]: for a panorama, the frame's center in cells from the first one's.


class Track(Protocol):
    @property
    def latent_count(self) -> int:
        """In each frame: the cells of a grid, or those of a panorama."""

    def compute_shots(self, frames: np.ndarray) -> Shots: ...


@dataclass(frozen=True)
class Animation:
    G: Generator
    track: Track
    frame_count: int
    grid: tuple[int, int] = defaults.VIDEO_GRID  # Columns and rows.
    canvas: Size | None = None
    noise_mode: NoiseMode = defaults.NOISE_MODE
    pose: Tensor | None = None  # Replaces the first w, which sets only the learned transform.
    get_offsets: Callable[[np.ndarray], Tensor] | None = None  # `[frames, num_ws, w_dim]`, added to the latents.

    @property
    def size(self) -> Size:
        height, width = self.canvas or self.G.img_size
        return self.grid[1] * height, self.grid[0] * width

    def render_frames(self, batch: int | None = None) -> Iterator[np.ndarray]:
        """Uint8 `[height, width, channels]`, generated lazily."""
        batches = self.iterate_batches(batch or choose_batch_size(self.G, self.canvas))
        images = render_images(self.G, batches, self.noise_mode, self.canvas)
        for _ in range(self.frame_count):
            yield tile_images(np.stack(list(islice(images, self.grid[0] * self.grid[1]))), self.grid[0])

    def iterate_batches(self, size: int) -> Iterator[tuple[Tensor | Panorama, Tensor | None]]:
        """Full batches, whatever the numbers of cells and frames."""
        device, canvas = get_device(self.G), self.canvas or self.G.img_size
        spacing = self.G.img_size[axis := get_panorama_axis(canvas)]
        for images in batched(self._iterate_images(), size):
            latents, cameras, scrolls = zip(*images, strict=True)
            ws, transforms = torch.stack(latents), None
            if self.G.config.has_input_transform:
                shifts, angles = torch.from_numpy(np.stack(cameras)).split([2, 1], dim=1)
                transforms = copy_to_device(build_inverse_transforms(shifts, angles[:, 0].deg2rad()), device)
            if scrolls[0] is None:
                yield ws, transforms
            else:
                offsets = copy_to_device(-spacing * torch.tensor(scrolls).float(), device)
                yield Panorama(ws, offsets, spacing, axis), transforms

    def _iterate_images(self) -> Iterator[tuple[Tensor, np.ndarray, float | None]]:
        chunk_size = max(LATENTS_PER_CHUNK // self.track.latent_count, 1)
        for start in range(0, self.frame_count, chunk_size):
            ws, cameras, scrolls = self.track.compute_shots(
                frames := np.arange(start, min(start + chunk_size, self.frame_count))
            )
            if self.get_offsets:
                ws = ws + self.get_offsets(frames)[:, None]
            if self.pose is not None:
                ws[:, :, 0] = self.pose
            for index, camera in enumerate(cameras):
                if scrolls is None:
                    yield from ((cell, camera, None) for cell in ws[index])
                else:
                    yield ws[index], camera, scrolls[index]
