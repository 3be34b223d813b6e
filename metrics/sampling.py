"""The random samples that the metrics measure."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from aliasfree import defaults
from aliasfree.data import Labels
from aliasfree.extractors import Extractors
from aliasfree.generation import check_finite, choose_batch_size
from aliasfree.images import quantize_images
from aliasfree.modules import get_device, use_eval_mode
from aliasfree.networks import BaseGenerator, Generator, has_mapping
from aliasfree.networks.synthesis import NoiseMode
from aliasfree.synthesizer import Synthesizer
from dnnlib.settings import Settings
from metrics.feature_stats import Batch, FeatureStats, ImageBatch, StatsRequest, collect_stats, partition_batches
from torch_utils.devices import copy_to_device, draw_noise


class GeneratedBatch(Batch):
    """A batch of samples. Whatever several metrics need of it is computed once."""

    def __init__(
        self,
        indices: list[int],
        seed: int,
        synthesize: Synthesizer,
        z: Tensor,
        c: Tensor,
        uniform: Tensor,
        other_z: Tensor,
    ) -> None:
        super().__init__(indices)
        self.G, self.synthesize = synthesize.G, synthesize
        self.c, self.ws = c, self.G.mapping(z, c)
        self.uniform = uniform  # [batch, 2] in -1..1, for a metric's own choices.
        self.other_z, self._seed = other_z, seed

    @cached_property
    def images(self) -> Tensor:
        return self.synthesize(self.ws, self.draw_noise())

    def draw_noise(self) -> NoiseMode:
        """Random for each sample, and the same at each call."""
        if not (count := self.G.synthesis.noise_count):
            return "none"
        seeds = (np.random.default_rng([self._seed, index, 1]).integers(1 << 63) for index in self.indices)
        return torch.stack([draw_noise([count], self.ws.device, int(seed)) for seed in seeds])

    def get_pixels(self) -> Tensor:
        return _quantize_finite(self.images)


@dataclass(frozen=True)
class Samples(ABC):
    """Sample i depends on the seed and i alone, so a score does not depend on the batch or on the number of GPUs."""

    G: BaseGenerator
    labels: Labels | None = None  # Those of the data set; without them, classes are equally likely.
    seed: int = defaults.SEED
    sampler: Settings | None = None

    @abstractmethod
    def iterate_batches(self, count: int, device: torch.device | None = None) -> Iterator[Batch]:
        """This process's part of the first `count`. They are on the generator's device, whatever `device` is."""

    def compute_stats(
        self, needs: Collection[StatsRequest], extractors: Extractors, label: str | None
    ) -> dict[StatsRequest, FeatureStats]:
        """Every process must call this."""
        return collect_stats(self.iterate_batches, needs, extractors, label)

    def _create_rng(self, index: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, index])

    def _draw_label(self, rng: np.random.Generator) -> np.ndarray:
        if not self.G.c_dim:
            return np.zeros(0, np.float32)
        labels = self.labels or Labels(np.arange(self.G.c_dim), self.G.c_dim)
        return labels.get_vectors(rng.integers(len(labels.values), size=1))[0]


class GanSamples(Samples):
    G: Generator

    def iterate_batches(self, count: int, device: torch.device | None = None) -> Iterator[GeneratedBatch]:
        synthesize, device = Synthesizer(self.G), get_device(self.G)
        for indices in partition_batches(count, choose_batch_size(self.G)):
            columns = (np.stack(column) for column in zip(*map(self._draw_inputs, indices), strict=True))
            yield GeneratedBatch(
                indices, self.seed, synthesize, *(copy_to_device(torch.from_numpy(c), device) for c in columns)
            )

    def _draw_inputs(self, index: int) -> tuple[np.ndarray, ...]:
        rng = self._create_rng(index)
        z, uniform = rng.standard_normal(self.G.z_dim, np.float32), rng.uniform(-1, 1, 2).astype(np.float32)
        return z, self._draw_label(rng), uniform, rng.standard_normal(self.G.z_dim, np.float32)


class SeededSamples(Samples):
    """Those of a generator without a mapping network, from its family's `sample`."""

    def iterate_batches(self, count: int, device: torch.device | None = None) -> Iterator[Batch]:
        for indices in partition_batches(count, choose_batch_size(self.G)):
            rngs = list(map(self._create_rng, indices))
            seeds, c = [int(rng.integers(1 << 63)) for rng in rngs], np.stack(list(map(self._draw_label, rngs)))
            with use_eval_mode(self.G):
                images = self.G.config.sample(self.G, seeds, torch.from_numpy(c), self.sampler)
            yield ImageBatch(indices, [_quantize_finite(images)])


def _quantize_finite(images: Tensor) -> Tensor:
    check_finite(images)
    return quantize_images(images)


def create_samples(
    G: BaseGenerator, labels: Labels | None = None, seed: int = defaults.SEED, sampler: Settings | None = None
) -> Samples:
    if has_mapping(G):
        return GanSamples(G, labels, seed)
    return SeededSamples(G, labels, seed, sampler or G.config.parse_sampler({}))
