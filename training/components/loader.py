"""Batches of real images, decoded ahead of time."""

import itertools
from collections.abc import Generator, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from aliasfree.data import Dataset
from aliasfree.data.torch_dataset import TorchBackedDataset
from dnnlib.parallel import map_in_threads
from torch_utils import distributed
from torch_utils.workers import map_in_processes
from training.components.randomness import Stream, create_rng, derive_seed


class Batch(NamedTuple):
    pixels: Tensor  # Uint8 [batch, height, width, channels].
    labels: Tensor  # Float32 [batch, c_dim].


def load_batches(
    dataset: Dataset, batch: int, *, start: int, seed: int, mirror: bool, workers: int
) -> Generator[Batch, None, None]:
    """This rank's slice of each batch, from `start` images into the run, without end.

    Files are read by threads, as decoding releases the GIL. A Python data set needs processes.
    """
    item_count, offsets = len(dataset) * (2 if mirror else 1), distributed.get_rank_slice(batch)
    positions = ([first + offset for offset in offsets] for first in itertools.count(start, batch))
    items = ({position: get_item_index(position, item_count, seed) for position in chunk} for chunk in positions)
    if isinstance(dataset, TorchBackedDataset):
        return map_in_processes(partial(_read_seeded_batch, dataset, seed), items, workers)
    return map_in_threads(lambda chunk: read_batch(dataset, list(chunk.values())), items, workers)


def read_batch(dataset: Dataset, items: Sequence[int]) -> Batch:
    """Item `len(dataset) + i` is image i, mirrored."""
    indices, images = zip(*(dataset.read(item % len(dataset), item >= len(dataset)) for item in items), strict=True)
    return Batch(torch.from_numpy(np.stack(images)), get_label_vectors(dataset, np.array(indices)))


def _read_seeded_batch(dataset: TorchBackedDataset, seed: int, items: dict[int, int]) -> Batch:
    """Random transforms depend on each item's position in the run."""
    images = [
        dataset.read_with_seed(item % len(dataset), item >= len(dataset), derive_seed(seed, Stream.DATA, position))
        for position, item in items.items()
    ]
    return Batch(
        torch.from_numpy(np.stack(images)), get_label_vectors(dataset, np.array([*items.values()]) % len(dataset))
    )


def get_label_vectors(dataset: Dataset, indices: np.ndarray) -> Tensor:
    return torch.from_numpy(dataset.labels.get_vectors(indices)) if dataset.labels else torch.zeros(len(indices), 0)


def get_item_index(position: int, item_count: int, seed: int) -> int:
    """The run's `position`-th item: each epoch is a new permutation."""
    epoch, offset = divmod(position, item_count)
    return int(_get_permutation(item_count, seed, epoch)[offset])


@lru_cache(2)
def _get_permutation(item_count: int, seed: int, epoch: int) -> np.ndarray:
    return create_rng(seed, Stream.ORDER, epoch).permutation(item_count)
