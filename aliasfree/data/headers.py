"""The first pass over a source: image headers, contact sheets and the intensity ranges."""

import logging
import re
from contextlib import suppress
from typing import Any, Literal

import numpy as np
from PIL import Image

from aliasfree.data import decoding
from aliasfree.data.base import Source
from aliasfree.data.decoding import Header
from aliasfree.data.errors import UnreadableImage
from aliasfree.data.intensity import FULL_16_BIT_RANGE, Range, SampleKind, choose_range
from aliasfree.data.names import format_names
from aliasfree.data.sample_image import SampleImage
from aliasfree.data.scan_cache import get_cached_scan
from aliasfree.networks.sizes import Size, format_size
from dnnlib.console import track_progress
from dnnlib.errors import UserError

Channels = Literal[1, 3, 4]
CONTENT_KEY, CONTACT_SHEET = "aliasfree:content", "contact-sheet"  # The PNG text chunk of a composite image.
_UNMARKED_SHEET_NAME = re.compile(r"(.*/)?(grid|mix|nearest|sticking|reals|fakes[^/]*)\.png")

log = logging.getLogger(__name__)


def read_headers(source: Source) -> dict[int, Header]:
    """The usable images' headers by index in `source.names`. Sets `contact_sheets` and `intensity_ranges` there."""
    if source.common_header:
        return dict.fromkeys(range(len(source.names)), source.common_header)
    source.intensity_ranges = {}
    scan = get_cached_scan(source, source.names, "headers", lambda: _scan_headers(source))
    if any(_is_readable(source, source.names[index]) for index, _ in scan["errors"]):  # As with an upgraded library.
        scan = _scan_headers(source)
    for _, message in scan["errors"]:
        log.warning("Skipping %s.", message)
    source.contact_sheets.update(source.names[index] for index in scan["contact_sheets"])
    kinds = [Header((height, width), gray, alpha) for (height, width), gray, alpha in scan["kinds"]]
    headers = {index: kinds[kind] for index, kind in enumerate(scan["kind_indices"]) if kind is not None}
    high_depth_images: dict[SampleKind, dict[str, np.dtype]] = {}
    for index, kind, dtype in scan["high_depths"]:
        high_depth_images.setdefault(kind, {})[source.names[index]] = np.dtype(dtype)
    for index in _find_unmarked_contact_sheets(source, headers):
        source.contact_sheets.add(source.names[index])
        del headers[index]
    if source.contact_sheets:
        log.info("Skipping contact sheets: %s.", format_names(sorted(source.contact_sheets)))
    if not headers:
        if len(source.contact_sheets) == len(source.names):
            raise UserError(f"{source.path} holds only contact sheets. Give a directory of single images.")
        raise UserError(f"None of the images in {source.path} can be read. Check that the files are complete.")
    source.intensity_ranges = {kind: _find_range(source, kind, dtypes) for kind, dtypes in high_depth_images.items()}
    return headers


def _scan_headers(source: Source) -> dict[str, Any]:
    """A JSON value. Images are indices in `source.names`, and each usable one has the index of its kind of header."""
    kinds: dict[Header, int] = {}
    kind_indices: list[int | None] = [None] * len(source.names)
    scan: dict[str, Any] = {"errors": [], "contact_sheets": [], "high_depths": []}
    for index, name in enumerate(track_progress(source.names, "Checking the images", len(source.names))):
        try:
            header, image = _inspect_image(source, name)
        except UnreadableImage as error:
            scan["errors"].append((index, str(error)))
            continue
        if image.info.get(CONTENT_KEY) == CONTACT_SHEET:
            scan["contact_sheets"].append(index)
            continue
        kind_indices[index] = kinds.setdefault(header, len(kinds))
        if isinstance(image, SampleImage) and not image.declared_range:
            scan["high_depths"].append((index, image.kind, image.dtype.str))
    return scan | {"kinds": list(kinds), "kind_indices": kind_indices}


def _inspect_image(source: Source, name: str) -> tuple[Header, Image.Image]:
    return decoding.read_image(source, name, lambda image: (decoding.read_header(image), image), first_access=True)


def _is_readable(source: Source, name: str) -> bool:
    with suppress(UnreadableImage):
        return bool(_inspect_image(source, name))
    return False


def get_common_size(source: Source, headers: dict[int, Header]) -> Size:
    first, (size, *_) = next(iter(headers.items()))
    for index, header in headers.items():
        if header.size != size:
            raise UserError(
                f"The images differ in size: {source.names[first]} is {format_size(size)} and {source.names[index]} is "
                f"{format_size(header.size)}. Choose one size, such as `resolution=256x256`."
            )
    return size


def choose_channel_count(headers: dict[int, Header], keep_alpha: bool) -> Channels:
    if keep_alpha:
        return 4
    return 1 if all(header.gray for header in headers.values()) else 3


def _find_unmarked_contact_sheets(source: Source, headers: dict[int, Header]) -> list[int]:
    """Images with a contact sheet's file name and another size than the one that all other images share."""
    candidates = {index for index in headers if _UNMARKED_SHEET_NAME.fullmatch(source.names[index])}
    if not candidates:
        return []
    sizes = {header.size for index, header in headers.items() if index not in candidates}
    return [index for index in candidates if headers[index].size not in sizes] if len(sizes) == 1 else []


def _find_range(source: Source, kind: SampleKind, dtypes: dict[str, np.dtype]) -> Range:
    only_uint16 = all(dtype == np.uint16 for dtype in dtypes.values())

    def read_extremes(image: Image.Image) -> Range:
        assert isinstance(image, SampleImage)
        return image.read_extremes()

    def scan_images() -> Range:
        minimum, maximum = np.inf, -np.inf
        for name in track_progress(dtypes, "Finding the intensity range", len(dtypes)):
            with suppress(UnreadableImage):  # It is reported when it is decoded.
                low, high = decoding.read_image(source, name, read_extremes)
                minimum, maximum = min(minimum, low), max(maximum, high)
            if only_uint16 and choose_range(kind, minimum, maximum) == FULL_16_BIT_RANGE:
                break
        return choose_range(kind, minimum, maximum)

    black, white = get_cached_scan(source, list(dtypes), "intensity range", scan_images)
    if (black, white) not in (FULL_16_BIT_RANGE, (0, 1)):
        log.info("Scaling the %s samples from %g (black) to %g (white).", kind, black, white)
    return black, white
