"""Runs StyleGAN3's layers on a window of the image, in tiles whose feature maps have a bounded size.

Each tile reads all the input that its filters reach, so tiles agree with a whole pass to rounding, and have no seams.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from torch import Tensor

from aliasfree.networks.schedule import Crop, LayerSpec, Window

# Of one image's feature map in a tile. A GPU needs larger ones for occupancy.
MAX_TILE_VALUES = {"cpu": 30_000_000, "gpu": 1 << 28}
MIN_TILE_SIDE = 8

Tile = tuple[Window, Tensor]


class CroppedStep(Protocol):
    def run(self, x: Tensor, crop: Crop) -> Tensor: ...


def iterate_tiles(
    get_input: Callable[[Window], Tensor],
    steps: Sequence[CroppedStep],
    specs: Sequence[LayerSpec],
    window: Window,
    max_values: int,
) -> Iterator[Tile]:
    """Yield tiles that cover `window` of the last step's output, which starts at an even row and column.

    Steps run on the whole window while their outputs fit in `max_values`, and the remaining ones on each half of it.
    So the low resolutions, where the filters reach furthest, are shared among many tiles.
    """
    crops = _trace_crops(specs, window)
    first = len(steps)  # The first step that does not fit.
    if max(map(len, window)) >= 2 * MIN_TILE_SIDE:
        counts = (
            spec.output.channels * math.prod(map(len, crop.output)) for spec, crop in zip(specs, crops, strict=True)
        )
        first = next((index for index, count in enumerate(counts) if count > max_values), first)
    if first:
        x = get_input(crops[0].input)
        for step, crop in zip(steps[:first], crops, strict=False):
            x = step.run(x, crop)
        if first == len(steps):
            yield window, x
            return
        get_input = create_cropper(x, crops[first].input)
    for half in _split_window(window):
        yield from iterate_tiles(get_input, steps[first:], specs[first:], half, max_values)


def create_cropper(x: Tensor, window: Window) -> Callable[[Window], Tensor]:
    """A function that returns views of `x`, which holds `window` of a feature map."""

    def crop_features(part: Window) -> Tensor:
        rows, columns = (slice(a.start - b.start, a.stop - b.start) for a, b in zip(part, window, strict=True))
        return x[:, :, rows, columns]

    return crop_features


def _trace_crops(specs: Sequence[LayerSpec], window: Window) -> list[Crop]:
    crops = []
    for spec in reversed(specs):
        crops.append(spec.compute_crop(window))
        window = crops[-1].input
    return crops[::-1]


def _split_window(window: Window) -> list[Window]:
    rows, columns = window
    middle = max(len(rows), len(columns)) // 4 * 2
    if len(rows) >= len(columns):
        return [(rows[:middle], columns), (rows[middle:], columns)]
    return [(rows, columns[:middle]), (rows, columns[middle:])]
