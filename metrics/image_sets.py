"""The images of a data set as a sequence, whose feature statistics are cached by content."""

import hashlib
import logging
import math
from collections.abc import Collection, Iterator
from contextlib import closing, suppress
from itertools import groupby
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from aliasfree.checkpoints import container
from aliasfree.data import Dataset
from aliasfree.extractors import Extractors
from aliasfree.extractors.networks import PREPROCESSING_VERSION
from dnnlib.cache import Lease, write_entry
from dnnlib.console import show_progress
from dnnlib.errors import UserError
from dnnlib.files import get_cache_directory
from dnnlib.parallel import map_in_threads
from metrics.feature_stats import (
    Batch,
    FeatureStats,
    ImageBatch,
    StatsRequest,
    collect_stats,
    get_extractor_batch_size,
    partition_batches,
)
from torch_utils import distributed
from torch_utils.devices import copy_to_device

FORMAT, VERSION = "feature cache", PREPROCESSING_VERSION
MAX_MEAN_PIXELS = 1 << 20  # Batches of larger images have fewer images, which bounds their memory.

log = logging.getLogger(__name__)


class ImageSet:
    """Each image once, in a fixed shuffle so that any prefix is a uniform sample. Then each again, mirrored."""

    def __init__(self, dataset: Dataset, mirror: bool = False, seed: int = 0) -> None:
        self.dataset, self.mirror = dataset, mirror
        self._order = np.random.RandomState(seed).permutation(len(dataset))
        self._checksums = torch.zeros(0, 2, dtype=torch.long)

    def count_images(self, with_mirrored: bool) -> int:
        return len(self.dataset) * (2 if with_mirrored and self.mirror else 1)

    def get_origin(self, index: int) -> tuple[int, bool]:
        """The index in the data set, and whether the image is mirrored."""
        return int(self._order[index % len(self._order)]), index >= len(self._order)

    def read_image(self, index: int) -> np.ndarray | None:
        dataset_index, mirrored = self.get_origin(index)
        pixels = self.dataset.try_read(dataset_index)
        return pixels[:, ::-1] if mirrored and pixels is not None else pixels

    def compute_key(self, count: int, verbose: bool = False) -> str:
        """A digest of the first `count` images, independent of their path. Every process must call this."""
        file_count, known_count = min(count, len(self.dataset)), len(self._checksums)
        if file_count > known_count:
            self._checksums = torch.cat(
                [self._checksums, self._read_checksums(self._order[known_count:file_count], verbose)]
            )
        shape = (
            repr((count, self.dataset.size, self.dataset.channels)).encode()
            + getattr(self.dataset, "cache_tag", "").encode()
        )
        return hashlib.sha256(shape + self._checksums[:file_count].numpy().tobytes()).hexdigest()[:24]

    def compute_stats(
        self, needs: Collection[StatsRequest], extractors: Extractors, label: str | None
    ) -> dict[StatsRequest, FeatureStats]:
        """Every process must call this."""
        cache_keys = {need: self._compute_cache_key(need, extractors) for need in needs}
        with distributed.synchronize_errors():
            cached = {need: _load_stats(key) for need, key in cache_keys.items()}
        # Machines may have different caches.
        missing = [need for need in needs if distributed.all_reduce_max(torch.tensor(int(not cached[need])))]
        computed = collect_stats(
            lambda count: self.iterate_batches(count, extractors.device), missing, extractors, label
        )
        for need, stats in computed.items():
            if not cached[need] and distributed.is_local_main_process():
                _store_stats(cache_keys[need], stats)
        return cached | computed

    def _read_checksums(self, indices: np.ndarray, verbose: bool) -> Tensor:
        checksums, own_range = torch.zeros(len(indices), 2, dtype=torch.long), distributed.get_rank_slice(len(indices))
        names = [self.dataset.names[index] for index in indices[own_range.start : own_range.stop]]
        is_shown = verbose and distributed.get_rank() == 0
        with (
            distributed.synchronize_errors(),
            show_progress("Identifying the images", len(names), enabled=is_shown) as advance,
        ):
            for row, name in zip(checksums.numpy()[own_range.start : own_range.stop], names, strict=True):
                row[:] = self.dataset.source.get_pixel_checksum(name)
                advance(1)
        return distributed.all_reduce_sum(checksums)

    def _compute_cache_key(self, need: StatsRequest, extractors: Extractors) -> str:
        identity = (
            extractors.get_identity(str(need.feature_spec.extractor))[0],
            need.feature_spec.function and need.feature_spec.function.__name__,
        )
        return hashlib.sha256(repr((VERSION, self.compute_key(need.images), identity, need.rows)).encode()).hexdigest()[
            :32
        ]

    def iterate_batches(self, count: int, device: torch.device) -> Iterator[Batch]:
        def decode_batch(indices: list[int]) -> dict[int, np.ndarray]:
            return {index: pixels for index in indices if (pixels := self.read_image(index)) is not None}

        limit = get_extractor_batch_size(device)
        batch_size = min(max(limit * MAX_MEAN_PIXELS // math.prod(self.dataset.size), 1), limit)
        with closing(map_in_threads(decode_batch, partition_batches(count, batch_size))) as decoded:
            for images in filter(None, decoded):
                groups = (torch.from_numpy(np.stack(list(group))) for _, group in groupby(images.values(), np.shape))
                yield ImageBatch(list(images), [copy_to_device(group, device).permute(0, 3, 1, 2) for group in groups])


def _get_cache_path(name: str) -> Path:
    return get_cache_directory("features") / f"{name}.safetensors"


def _load_stats(name: str) -> FeatureStats:
    """Empty if it is absent or damaged."""
    with suppress(OSError, UserError), Lease(path := _get_cache_path(name)):
        return container.read_container(path, FORMAT, VERSION)[1]
    return {}


def _store_stats(name: str, stats: FeatureStats) -> None:
    try:
        with write_entry(_get_cache_path(name)) as temporary:
            container.write_container(temporary, FORMAT, VERSION, {}, stats)
    except OSError as error:
        log.warning("The images' features are not cached, and will be computed again: %s", error)
