"""One pass over a sequence of images, which accumulates the feature statistics of all metrics."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from aliasfree.extractors import Extractors
from aliasfree.images import to_rgb
from dnnlib.console import show_progress
from dnnlib.errors import UserError
from torch_utils import devices, distributed
from torch_utils.frozen import FrozenWeights

EXTRACTOR_BATCH = {"cpu": 8, "gpu": 64}

FeatureStats = dict[str, Tensor]  # `mean`, `covariance` and `count`; or `rows`, and the `indices` of their images.


class Batch(ABC):
    def __init__(self, indices: list[int]) -> None:
        self.indices = indices  # Ascending indices in the sequence.
        self._features: dict[str, Tensor] = {}

    @abstractmethod
    def get_pixels(self) -> Tensor:
        """Uint8 `[batch, channels, height, width]`, as a file would hold them."""

    def get_pixel_groups(self) -> list[Tensor]:
        """The same images in order, as tensors that may differ in height and width."""
        return [self.get_pixels()]

    def compute_features(self, extractors: Extractors, name: str) -> Tensor:
        if name not in self._features:  # No batch is larger than `get_extractor_batch_size` unless it has one group.
            groups = self.get_pixel_groups()
            calls = (
                [groups]
                if len(groups) > 1
                else [[part] for part in groups[0].split(get_extractor_batch_size(extractors.device))]
            )
            self._features[name] = torch.cat(
                [extractors[name](*(to_rgb(pixels.float()) for pixels in call)) for call in calls]
            )
        return self._features[name]


class ImageBatch(Batch):
    def __init__(self, indices: list[int], groups: list[Tensor]) -> None:
        super().__init__(indices)
        self._groups = groups

    def get_pixels(self) -> Tensor:
        (pixels,) = self._groups
        return pixels

    def get_pixel_groups(self) -> list[Tensor]:
        return self._groups


class FeatureSpec(NamedTuple):
    """What is measured of each image: a row of numbers. Without a function, the row is the extractor's features."""

    extractor: str | None
    function: Callable[..., Tensor] | None = None

    def __call__(self, batch: Batch, extractors: Extractors) -> Tensor:
        return (
            self.function(batch, extractors)
            if self.function
            else batch.compute_features(extractors, str(self.extractor))
        )


class StatsRequest(NamedTuple):
    """The features of the first `images` of a sequence, as their rows or only as the rows' mean and covariance."""

    feature_spec: FeatureSpec
    images: int
    rows: bool


def get_extractor_batch_size(device: torch.device) -> int:
    return EXTRACTOR_BATCH["cpu" if device.type == "cpu" else "gpu"]


def partition_batches(count: int, batch_size: int) -> Iterator[list[int]]:
    """This process's part of `range(count)`, in batches. Ranks interleave, so any prefix is split evenly."""
    own_indices = range(distributed.get_rank(), count, distributed.get_world_size())
    return (list(own_indices[start : start + batch_size]) for start in range(0, len(own_indices), batch_size))


@contextmanager
def use_measurement_mode() -> Iterator[None]:
    """No gradients, deterministic kernels and no TF32, whatever training or a script has set."""
    with (
        torch.no_grad(),
        FrozenWeights().enable_cache(),
        devices.allow_tf32(False),
        torch.backends.cudnn.flags(enabled=torch.backends.cudnn.enabled, deterministic=True, allow_tf32=False),
    ):
        yield


def collect_stats(
    batches: Callable[[int], Iterable[Batch]],
    needs: Collection[StatsRequest],
    extractors: Extractors,
    label: str | None,
) -> dict[StatsRequest, FeatureStats]:
    """Every process must call this, and each gets all the statistics. Progress is shown if it has a `label`."""
    count = max((need.images for need in needs), default=0)
    parts = {need: (_Rows if need.rows else _Moments)(need.images) for need in needs}
    with (
        distributed.synchronize_errors(),
        show_progress(label or "", count, enabled=bool(label and count) and distributed.get_rank() == 0) as advance,
    ):
        for batch in batches(count):
            for need, part in parts.items():
                if indices := [index for index in batch.indices if index < need.images]:
                    part.add(indices, need.feature_spec(batch, extractors)[: len(indices)])
            advance(len(batch.indices) * distributed.get_world_size())
    all_stats = {need: part.reduce_stats(_synchronize_width(part.width)) for need, part in parts.items()}
    if not all(tensor.sum(dtype=torch.float64).isfinite() for stats in all_stats.values() for tensor in stats.values()):
        raise UserError(
            "The generator or the extractor produced NaN or infinite values. Check the snapshot and the weights."
        )
    return all_stats


def _synchronize_width(width: int) -> int:
    """A process that had no image does not know it."""
    if not (width := int(distributed.all_reduce_max(torch.tensor(width)))):
        raise UserError("None of the images could be read. Check that the files are complete.")
    return width


class _Moments:
    """Sums of the products of (1, row) with itself, in float64. Their size does not depend on the number of rows."""

    def __init__(self, _: int) -> None:
        self.width = 0

    def add(self, indices: list[int], rows: Tensor) -> None:
        extended = torch.cat([rows.new_ones(len(rows), 1), rows], dim=1).double()
        if not self.width:
            self.width, self._sums = rows.shape[1], extended.new_zeros(extended.shape[1], extended.shape[1])
        self._sums.addmm_(extended.T, extended)

    def reduce_stats(self, width: int) -> FeatureStats:
        sums = distributed.all_reduce_sum(
            self._sums.cpu() if self.width else torch.zeros(width + 1, width + 1).double()
        )
        count = sums[0, 0].clone()
        mean = sums[0, 1:] / count
        return {"mean": mean, "covariance": sums[1:, 1:] / count - mean.outer(mean), "count": count.long()}


class _Rows:
    def __init__(self, count: int) -> None:
        self.width, self._present = 0, torch.zeros(count, dtype=torch.int32)

    def add(self, indices: list[int], rows: Tensor) -> None:
        if not self.width:
            self.width, self._rows = rows.shape[1], torch.zeros(len(self._present), rows.shape[1])
        self._rows[indices], self._present[indices] = rows.float().cpu(), 1

    def reduce_stats(self, width: int) -> FeatureStats:
        rows = distributed.all_reduce_sum(self._rows if self.width else torch.zeros(len(self._present), width))
        (indices,) = distributed.all_reduce_sum(self._present).nonzero(as_tuple=True)
        return {"rows": rows if len(indices) == len(rows) else rows[indices], "indices": indices}


def count_images(stats: FeatureStats) -> int | None:
    """None for another program's statistics, which record no count."""
    return len(stats["rows"]) if "rows" in stats else int(stats["count"]) if stats["count"].isfinite() else None
