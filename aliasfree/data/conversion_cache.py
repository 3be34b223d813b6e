"""Resized copies of sources, cached by content."""

import hashlib
import json
import logging
from dataclasses import replace
from pathlib import Path

from aliasfree.data.base import DECODER_VERSION
from aliasfree.data.conversion import Target, convert_images, encode_image
from aliasfree.data.dataset import Dataset
from aliasfree.data.decoding import Header
from aliasfree.data.errors import DECODE_ERRORS
from aliasfree.data.names import MANIFEST
from aliasfree.data.scan_cache import list_content_ids
from aliasfree.data.zip_source import CachedZipSource
from aliasfree.networks.sizes import format_size
from dnnlib.cache import load_entry, retain_entry
from dnnlib.errors import FormatError
from dnnlib.files import get_cache_directory

log = logging.getLogger(__name__)


def open_converted(unconverted: Dataset, headers: dict[int, Header]) -> Dataset:
    """Return a cached, center-cropped copy of the dry data set `unconverted`, whose images have `headers`."""
    origin, target = unconverted.source, Target(unconverted.size, "center-crop", unconverted.channels)
    key = repr((DECODER_VERSION, list_content_ids(origin, unconverted.names), target))
    path = get_cache_directory("datasets") / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.zip"
    is_new = False

    def create_copy(temporary: Path) -> None:
        nonlocal is_new
        log.info("Cropping and resizing the images to %s, once, into %s", format_size(unconverted.size), path)
        convert_images(origin, headers, None, target, temporary, cached=True)
        is_new = True

    def load_copy(entry: Path) -> tuple[CachedZipSource, list[int]]:
        try:
            copy = CachedZipSource(entry)
            with copy.open(MANIFEST) as file:
                rows = json.load(file)["rows"]
        except DECODE_ERRORS as error:
            raise FormatError(f"The converted copy {entry} cannot be read: {error}") from error
        skipped_rows = set() if is_new else set(range(len(unconverted))) - set(rows)
        if any(encode_image(origin, unconverted.names[row], target) for row in skipped_rows):
            raise FormatError("a skipped image decodes now")  # For example, with an upgraded library.
        return copy, rows

    retain_entry(path)
    copy, rows = load_entry(path, load_copy, create_copy)
    return replace(
        unconverted,
        source=copy,
        names=copy.names,
        labels=unconverted.labels and unconverted.labels.select_subset(rows),
        unconverted=unconverted,
        origin_names=[unconverted.names[row] for row in rows],
    )
