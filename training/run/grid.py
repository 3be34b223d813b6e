"""Grids of real and generated images. A grid keeps its latents, so that successive ones can be compared."""

from pathlib import Path

import numpy as np
import torch

from aliasfree.data import Dataset
from aliasfree.families import FamilyConfig
from aliasfree.generation import choose_batch_size
from aliasfree.images import save_contact_sheet, tile_images, to_pixels
from aliasfree.networks import BaseGenerator
from torch_utils.frozen import FrozenWeights
from training.components.loader import get_label_vectors, read_batch
from training.components.randomness import Stream, create_rng


class SampleGrid:
    def __init__(self, dataset: Dataset, config: FamilyConfig, seed: int) -> None:
        row_count, self._column_count = config.get_preview_shape()
        rng = create_rng(seed, Stream.GRID)
        groups = _group_images(dataset, row_count, rng)
        self._dataset = dataset
        self._indices = np.concatenate([np.resize(rng.permutation(group), self._column_count) for group in groups])
        self._latents = config.draw_preview_latents(rng, len(self._indices))

    def save_reals(self, path: Path) -> None:
        pixels = read_batch(self._dataset, self._indices.tolist()).pixels.numpy()
        save_contact_sheet(tile_images(pixels, self._column_count), path)

    @torch.no_grad()
    def save_fakes(self, G: BaseGenerator, path: Path) -> None:
        inputs = self._latents, get_label_vectors(self._dataset, self._indices)
        chunks = zip(*(tensor.split(choose_batch_size(G)) for tensor in inputs), strict=True)
        with FrozenWeights().enable_cache():
            pixels = np.concatenate([to_pixels(G.config.generate_preview(G, latents, c)) for latents, c in chunks])
        save_contact_sheet(tile_images(pixels, self._column_count), path)


def _group_images(dataset: Dataset, row_count: int, rng: np.random.Generator) -> list[np.ndarray]:
    """The image indices that each row draws from: one class, where there are classes."""
    if dataset.labels and dataset.labels.values.ndim == 1:
        classes = np.resize(np.unique(dataset.labels.values), row_count)
        return [np.flatnonzero(dataset.labels.values == label) for label in classes]
    return np.array_split(np.resize(rng.permutation(len(dataset)), max(len(dataset), row_count)), row_count)
