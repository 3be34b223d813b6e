"""Opens a `source` that is either a network or a set of images, as one sequence of images."""

import logging
import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from aliasfree.checkpoints.loading import contains_model
from aliasfree.data import Dataset
from aliasfree.data.sources import is_archive_name
from aliasfree.generation import resolve_sampler
from aliasfree.model import BaseModel, Device, Network, resolve_device, resolve_model
from aliasfree.modules import get_device
from aliasfree.networks.sizes import Size
from aliasfree.parameters import Location, parse_path
from dnnlib.console import show_progress
from dnnlib.errors import UserError
from dnnlib.urls import is_http_url
from dnnlib.validation import validate_value
from metrics.image_files import open_resized_images, open_whole_images
from metrics.image_sets import ImageSet
from metrics.npz_reading import get_npz_path
from metrics.parameters import Images
from metrics.sampling import Samples, create_samples
from metrics.training_set import open_training_data

log = logging.getLogger(__name__)


class ImageSequence(NamedTuple):
    sequence: Samples | ImageSet
    image_count: int
    size: Size
    device: torch.device

    @torch.no_grad()
    def iterate_images(self, limit: int | None = None) -> Iterator[Tensor]:
        """Yield uint8 `[channels, height, width]`."""
        with show_progress("Images", count := min(limit or self.image_count, self.image_count)) as advance:
            for batch in self.sequence.iterate_batches(count, self.device):
                for group in batch.get_pixel_groups():
                    yield from group
                advance(len(batch.indices))


def open_source(
    source: Any,
    num: int | None,
    default_samples: int,
    seed: int,
    device: Device,
    sampling: Mapping[str, Any],
    *,
    crop: bool = False,
) -> ImageSequence:
    """Open `num` images: by default all of a set, or `default_samples` of a network. `crop` gives them one size."""
    if _is_network(source):
        samples = _open_samples(source, seed, device, sampling)
        return ImageSequence(samples, num or default_samples, samples.G.img_size, get_device(samples.G))
    resolve_sampler(None, sampling)
    dataset: Dataset = open_resized_images(source, "source") if crop else open_whole_images(source, "source")
    if num and num > len(dataset):  # NVlabs/stylegan3's avg_spectra.py accepts this.
        log.warning("`num=%d` exceeds the number of images, so all %d are used.", num, len(dataset))
    return ImageSequence(
        ImageSet(dataset, seed=seed), min(num or len(dataset), len(dataset)), dataset.size, resolve_device(device)
    )


def _is_network(source: Network | Images) -> bool:
    if not isinstance(source, str | os.PathLike):
        return isinstance(source, nn.Module | BaseModel)
    if is_http_url(location := validate_value("source", source, Location)):
        return True
    path = parse_path(location)
    return contains_model(path) if path.is_dir() else not (is_archive_name(path) or get_npz_path(path))


def _open_samples(network: Network, seed: int, device: Device, sampling: Mapping[str, Any]) -> Samples:
    model, labels = resolve_model(network, device), None
    if model.provenance.vector_labels:  # Random one-hot labels would be outside the training distribution.
        try:
            dataset = open_training_data(model, None, needs_images=False, needs_labels=True)
        except UserError as error:
            raise UserError(
                "This network takes label vectors, and its training data is unavailable. "
                "Generate images with a label, and give their directory as `source`."
            ) from error
        labels = dataset.labels if dataset else None
    return create_samples(model.G, labels, seed, resolve_sampler(model.G, sampling))
