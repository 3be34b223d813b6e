"""Opens a directory, an archive, an `.npz` file or a `torch.utils.data.Dataset` as a data set."""

import math
import os
from collections.abc import Sequence, Sized
from dataclasses import replace
from pathlib import Path
from typing import override

import numpy as np

from aliasfree.data import Dataset, decoding
from aliasfree.data.headers import Channels, choose_channel_count, read_headers
from aliasfree.data.label_alignment import align_labels
from aliasfree.data.names import canonicalize_name
from aliasfree.data.preparation import find_source, open_for_network
from aliasfree.data.torch_dataset import TorchBackedDataset, open_torch_dataset
from aliasfree.data.torch_items import TorchDataset, read_item
from aliasfree.networks.sizes import MIN_SIDE, Size
from aliasfree.parameters import Location
from dnnlib.errors import UserError
from dnnlib.validation import validate_value
from metrics.npz_reading import get_npz_path, open_array_images
from metrics.parameters import Images


class WholeImageFiles(Dataset):
    """Each image keeps its size. `size` is that of the image with the most pixels."""

    @override
    def _read_pixels(self, name: str, mirrored: bool) -> np.ndarray:
        with decoding.open_image(self.source, name) as image:
            pixels = decoding.to_array(decoding.decode_image(image, self.channels))
        return pixels[:, ::-1] if mirrored else pixels


class WholeTorchImages(TorchBackedDataset):
    """Each image keeps its size. `size` is that of the first."""

    cache_tag = "whole"  # The same items, cropped to `size`, have the same checksums.

    @override
    def read_with_seed(self, index: int, mirrored: bool, seed: int) -> np.ndarray:
        pixels = decoding.to_array(decoding.decode_image(self.source.read_image(index, seed), self.channels))
        return pixels[:, ::-1] if mirrored else pixels


def open_whole_images(images: Images, parameter: str) -> Dataset:
    """Open `images` without resizing. `parameter` is their name in error messages."""
    if isinstance(items := _resolve_items(images, parameter), str):
        source = find_source(items)
        headers = read_headers(source)
        size = max((header.size for header in headers.values()), key=math.prod)
        names = [source.names[index] for index in headers]
        return WholeImageFiles(source, source, names, size, choose_channel_count(headers, False), None)
    dataset = _scan_items(items, images, is_labeled=False, keep_alpha=False)
    return WholeTorchImages(dataset.source, dataset.origin, dataset.names, dataset.size, dataset.channels, None)


def open_resized_images(
    images: Images,
    parameter: str,
    size: Size | None = None,
    channels: Channels | None = None,
    c_dim: int = 0,
    class_names: Sequence[str] = (),
    is_dry: bool = False,
) -> Dataset:
    """Open `images` as a network of this shape is trained on them. Items without labels give a data set with none."""
    if isinstance(items := _resolve_items(images, parameter, bool(c_dim)), str):
        return open_for_network(items, size, channels, c_dim, dry=is_dry, class_names=class_names)
    dataset = _scan_items(items, images, bool(c_dim) and read_item(items, 0, 0)[1] is not None, channels == 4)
    labels = dataset.labels and align_labels(dataset.labels, c_dim, tuple(map(canonicalize_name, class_names)))
    if dataset.labels and not labels:
        raise UserError(
            f"The labels of `{parameter}` have the width {dataset.labels.width}, and do not match the network's "
            f"{c_dim}. Give the network's own data set."
        )
    return replace(dataset, size=size or dataset.size, channels=channels or dataset.channels, labels=labels)


def _resolve_items(images: Images, parameter: str, needs_labels: bool = False) -> str | TorchDataset:
    """Return the location of image files, or else indexable items."""
    if isinstance(images, str | os.PathLike):
        location = validate_value(parameter, images, Location)
        return open_array_images(path, needs_labels) if (path := get_npz_path(location)) else location
    if isinstance(images, bytes | dict) or not (
        isinstance(images, Sized) and hasattr(images, "__getitem__") and len(images)
    ):
        raise UserError(
            f"`{parameter}` is a {type(images).__name__}. Give a path, or an indexable data set that is not empty."
        )
    return images


def _scan_items(items: TorchDataset, images: Images, is_labeled: bool, keep_alpha: bool) -> TorchBackedDataset:
    """The result has the first image's size, which need not be one that the networks support."""
    dataset = open_torch_dataset(items, size=(MIN_SIDE, MIN_SIDE), labeled=is_labeled, keep_alpha=keep_alpha)
    if isinstance(images, str | os.PathLike):
        dataset.source.path = Path(images).expanduser()
    width, height = dataset.source.read_image(0, 0).size
    return replace(dataset, size=(height, width))
