"""Builds a data set from a source, to write to a destination or to read in training and metrics."""

import logging
import statistics
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from aliasfree.data import resizing
from aliasfree.data.base import Source
from aliasfree.data.conversion import Target, convert_images
from aliasfree.data.conversion_cache import open_converted
from aliasfree.data.dataset import Dataset, build_dataset, scan_source
from aliasfree.data.decoding import Header
from aliasfree.data.destination import check_source_links
from aliasfree.data.headers import Channels, choose_channel_count, get_common_size, read_headers
from aliasfree.data.label_alignment import read_aligned_labels
from aliasfree.data.label_discovery import read_labels
from aliasfree.data.labels import Labels, format_class_counts
from aliasfree.data.selection import sample_images
from aliasfree.data.sources import is_video_name, open_source
from aliasfree.data.standard_datasets import open_standard_dataset
from aliasfree.defaults import Transform
from aliasfree.networks.sizes import MAX_SIDE, MIN_SIDE, Size, check_size, format_size, is_valid_size
from dnnlib.errors import UserError
from dnnlib.urls import PathSource, parse_local_path

PHOTO_SIDE = 1024  # A larger common size is treated as a camera's, and not as the training size.
DEFAULT_SIDE = 256

log = logging.getLogger(__name__)


def find_source(path: PathSource, zip_encoding: str | None = None) -> Source:
    path = parse_local_path(path)
    return (zip_encoding is None and open_standard_dataset(path)) or open_source(path, zip_encoding)


def write_dataset(
    path: Path,
    dest: Path,
    *,
    size: Size | None = None,
    transform: Transform | None = None,
    keep_alpha: bool = False,
    max_images: int | None = None,
    zip_encoding: str | None = None,
    fps: float | None = None,
    overwrite: bool = False,
) -> None:
    """The conversion of `convert_dataset`, which has validated the arguments and `dest`."""
    if is_video_name(path) and path.is_file() and zip_encoding is None:
        from aliasfree.data.video_source import VideoSource  # PyAV is slow to import.

        source: Source = VideoSource(path, fps)
    elif fps is None or not path.exists():
        source = find_source(path, zip_encoding)
    else:
        raise UserError(f"`fps` applies only to a video, and {path} is not one. Omit it.")
    check_source_links(dest, source)
    headers = read_headers(source)
    if keep_alpha and not any(header.alpha for header in headers.values()):
        raise UserError(f"`alpha=keep` does not apply: no image in {source.path} has transparency. Omit it.")
    labels = read_labels(source, headers)
    if max_images:
        headers, labels = sample_images(headers, labels, max_images)
    target = Target(size or _get_original_size(source, headers), transform, choose_channel_count(headers, keep_alpha))
    rows = convert_images(source, headers, labels, target, dest, overwrite=overwrite)
    output_size = format_size(resizing.get_output_size(target.size, transform))
    log.info("Wrote %d images of %s, with %s, to %s", len(rows), output_size, "labels" if labels else "no labels", dest)
    if labels:
        log.info("%s", format_class_counts(labels.select_subset(rows)))


def prepare_dataset(
    source: Source,
    *,
    size: Size | None,
    fallback_size: Size | None,
    labeled: bool,
    keep_alpha: bool | None,
    dry: bool,
    literal_labels: bool = False,
) -> Dataset:
    """The images at a size that the networks support.

    With `dry` nothing is converted, and the result describes the data set but cannot be read. `literal_labels` gives
    the labels of runs that released versions stored; see `read_labels`.
    """
    size = size and check_size(size)
    headers, labels = scan_source(source, labeled, literal_labels)
    size = size or _check_original_size(choose_size(headers, fallback_size))
    return _open_at_size(source, headers, labels, size, keep_alpha, dry)


def open_for_network(
    path: PathSource,
    size: Size | None = None,
    channels: Channels | None = None,
    c_dim: int = 0,
    dry: bool = False,
    class_names: Sequence[str] = (),
) -> Dataset:
    """The images as a network of this shape, with these `class_names`, is trained on them. `size` may be any."""
    source = find_source(path)
    headers = read_headers(source)
    labels = read_aligned_labels(source, list(headers), c_dim, class_names) if c_dim else None
    dataset = _open_at_size(source, headers, labels, size or choose_size(headers, None), channels == 4, dry)
    return replace(dataset, channels=channels or dataset.channels)


def report_unused_labels(source: Source) -> None:
    with suppress(UserError):
        if read_labels(source) is not None:
            location = "dataset.json" if source.manifests else "its subdirectories"
            log.info("The data set has labels, in %s, which are not used. `cond` trains on them.", location)


def _open_at_size(
    source: Source, headers: dict[int, Header], labels: Labels | None, size: Size, keep_alpha: bool | None, dry: bool
) -> Dataset:
    """The source itself if all its images have `size`, and otherwise a converted copy."""
    if all(header.size == size for header in headers.values()):
        return build_dataset(source, headers, labels, keep_alpha)
    resized = {index: header._replace(size=size) for index, header in headers.items()}
    dataset = build_dataset(source, resized, labels, bool(keep_alpha))
    return dataset if dry else open_converted(dataset, headers)


def _get_original_size(source: Source, headers: dict[int, Header]) -> Size:
    try:
        size = get_common_size(source, headers)
    except UserError as error:
        raise UserError(f"{error} Add `transform=center-crop` to crop instead of stretching.") from None
    return _check_original_size(size)


def _check_original_size(size: Size) -> Size:
    try:
        return check_size(size)
    except UserError as error:
        raise UserError(f"{error} Choose one with `resolution`.") from None


def choose_size(headers: dict[int, Header], fallback: Size | None) -> Size:
    """The size that nearly all the images have, or else a square that most are large enough for."""
    ((size, count),) = Counter(header.size for header in headers.values()).most_common(1)
    is_camera_size = max(size) > PHOTO_SIDE and not (
        size[0] == size[1] and size[0].bit_count() == 1 and size[0] <= MAX_SIDE
    )
    if count >= 0.9 * len(headers) and not is_camera_size and (is_valid_size(size) or not fallback):
        return size
    median_side = min(statistics.median_low(min(header.size) for header in headers.values()), DEFAULT_SIDE)
    return fallback or (max(1 << (median_side.bit_length() - 1), MIN_SIDE),) * 2
