"""A data set that is ready for training: images of one size, read on demand."""

import logging
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import ImageOps

from aliasfree.data import decoding
from aliasfree.data.base import Source
from aliasfree.data.decoding import Header
from aliasfree.data.errors import DataUnavailableError, UnreadableImage
from aliasfree.data.headers import Channels, choose_channel_count, get_common_size, read_headers
from aliasfree.data.label_discovery import LABELS_VERSION, require_labels
from aliasfree.data.labels import Labels
from aliasfree.data.scan_cache import get_cached_scan
from aliasfree.data.selection import drop_unreadable_classes
from aliasfree.data.sources import open_source
from aliasfree.networks.sizes import Size, format_size
from dnnlib.urls import PathSource, parse_local_path
from dnnlib.validation import validate_arguments

MAX_SUBSTITUTES = 100  # Candidates for one damaged image, after which the data set counts as unavailable.

log = logging.getLogger(__name__)


@dataclass
class Dataset:
    source: Source
    origin: Source  # The user's source, of which `source` may be a converted copy.
    names: list[str]
    size: Size
    channels: Channels
    labels: Labels | None
    unconverted: "Dataset | None" = None  # For a converted copy, the dry data set of `origin`.
    origin_names: list[str] | None = None  # For a converted copy, the name in `origin` of each image.
    _reported_indices: set[int] = field(default_factory=set)

    def __len__(self) -> int:
        return len(self.names)

    @property
    def c_dim(self) -> int:
        return self.labels.width if self.labels else 0

    def read(self, index: int, mirrored: bool = False) -> tuple[int, np.ndarray]:
        """The index that was read, and uint8 `[height, width, channels]`.

        A damaged image has a random substitute that depends only on `index`. Data that has been deleted or replaced
        raises `DataUnavailableError`.
        """
        if (pixels := self.try_read(index, mirrored)) is not None:
            return index, pixels
        candidates = np.random.default_rng(index).choice(len(self), min(len(self), MAX_SUBSTITUTES), replace=False)
        for candidate in candidates.tolist():
            if (pixels := self.try_read(candidate, mirrored)) is not None:
                return candidate, pixels
        raise DataUnavailableError(f"Nearly all images of {self.source.path} are damaged. Restore the data.")

    def try_read(self, index: int, mirrored: bool = False) -> np.ndarray | None:
        """None for a damaged image. Data that has been deleted or replaced raises `DataUnavailableError`."""
        name = self.names[index]
        try:
            return self.source.read_verified(name, lambda: self._read_pixels(name, mirrored))
        except UnreadableImage as error:
            if index not in self._reported_indices:
                self._reported_indices.add(index)
                log.warning("Skipping %s.", error)
            return None

    def list_original_names(self) -> list[str]:
        """The images' names in `origin`."""
        return self.origin_names or self.names

    def _read_pixels(self, name: str, mirrored: bool) -> np.ndarray:
        with decoding.open_image(self.source, name) as image:
            decoded = decoding.decode_image(image, self.channels)
            pixels = decoding.to_array(ImageOps.mirror(decoded) if mirrored else decoded)  # NumPy takes 8x as long.
            if pixels.shape[:2] != self.size:
                raise ValueError(f"it is not {format_size(self.size)}")
            return pixels


@validate_arguments
def open_dataset(path: PathSource, *, labeled: bool = False) -> Dataset:
    """Open a directory or an archive whose images have one size."""
    source = open_source(parse_local_path(path))
    return build_dataset(source, *scan_source(source, labeled), keep_alpha=None)


def scan_source(source: Source, labeled: bool, literal: bool = False) -> tuple[dict[int, Header], Labels | None]:
    """The headers of the usable images and, if `labeled`, a label for each header."""
    headers = read_headers(source)
    if not labeled:
        return headers, None
    labels = _read_cached_labels(source, headers, literal)
    return (headers, labels) if literal else drop_unreadable_classes(source, headers, labels)


def _read_cached_labels(source: Source, headers: dict[int, Header], literal: bool) -> Labels:
    def read_values() -> list[Any]:
        labels = require_labels(source, headers, literal=literal)
        return [labels.values.tolist(), labels.values.dtype.str, labels.width, labels.class_names]

    scan_name = f"labels {LABELS_VERSION} {literal} {len(headers)}"
    values, dtype, width, class_names = get_cached_scan(
        source, [*source.names, *source.manifests], scan_name, read_values
    )
    return Labels(np.array(values, dtype), width, tuple(class_names))


def build_dataset(
    source: Source, headers: dict[int, Header], labels: Labels | None, keep_alpha: bool | None
) -> Dataset:
    """`labels` follows `headers`. If `keep_alpha` is None, there is an alpha channel if every image has one."""
    if keep_alpha is None:
        keep_alpha = all(header.alpha for header in headers.values())
    names = [source.names[index] for index in headers]
    return Dataset(
        source, source, names, get_common_size(source, headers), choose_channel_count(headers, keep_alpha), labels
    )
