"""Writes a source's images as a data set in StyleGAN3's layout."""

import io
import json
import logging
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from aliasfree.data import decoding, resizing
from aliasfree.data.base import Source
from aliasfree.data.decoding import Header
from aliasfree.data.destination import open_writer
from aliasfree.data.errors import UnreadableImage
from aliasfree.data.labels import Labels
from aliasfree.data.names import MANIFEST
from aliasfree.defaults import Transform
from aliasfree.networks.sizes import Size, format_size
from dnnlib.console import show_progress
from dnnlib.errors import UserError
from dnnlib.parallel import map_in_threads

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Target:
    size: Size
    transform: Transform | None
    channels: int


def convert_images(
    source: Source,
    headers: dict[int, Header],
    labels: Labels | None,
    target: Target,
    dest: Path,
    *,
    cached: bool = False,
    overwrite: bool = False,
) -> list[int]:
    """Write the images of `headers` to a zip or a directory, and return the rows of those that were written.

    `labels` follows `headers`. The manifest of a `cached` copy lists the rows.
    """
    _warn_about_distortion(headers, target)
    rows_by_name: dict[str, int] = {}
    files = map_in_threads(lambda index: encode_image(source, source.names[index], target), headers, prefetch_count=4)
    with (
        open_writer(dest, overwrite) as write_file,
        closing(files),
        show_progress("Converting", len(headers)) as advance,
    ):
        for row, file in enumerate(files):
            advance(1)
            if file is not None:
                name = f"{len(rows_by_name) // 1000:05d}/img{len(rows_by_name):08d}.png"
                write_file(name, file)
                rows_by_name[name] = row
        if not rows_by_name:
            raise UserError(f"None of the images in {source.path} could be used. The warnings above say why.")
        rows = list(rows_by_name.values())
        write_file(
            MANIFEST, json.dumps(_build_manifest(rows_by_name, labels) | ({"rows": rows} if cached else {})).encode()
        )
    return rows


def encode_image(source: Source, name: str, target: Target) -> bytes | None:
    """The converted PNG, or None and a warning if the image is unusable."""

    def encode_png(original: Image.Image) -> bytes:
        image, file = resizing.resize_image(original, target.size, target.transform, target.channels), io.BytesIO()
        image.info = {}  # Drops the original's metadata, such as GPS tags.
        image.save(file, "PNG", compress_level=0)  # Training decodes these in every epoch.
        return file.getvalue()

    try:
        return decoding.read_image(source, name, encode_png)
    except UnreadableImage as error:
        log.warning("Skipping %s.", error)
        return None


def _build_manifest(rows_by_name: dict[str, int], labels: Labels | None) -> dict[str, Any]:
    if labels is None:
        return {"labels": None}
    labels = labels.select_subset(list(rows_by_name.values())).drop_empty_classes()
    pairs = list(zip(rows_by_name, labels.values.tolist(), strict=True))
    return {"labels": pairs} | ({"class_names": labels.class_names} if labels.class_names else {})


def _warn_about_distortion(headers: dict[int, Header], target: Target) -> None:
    (height, width), sizes = target.size, [header.size for header in headers.values()]
    small_count = sum(size[0] < height or size[1] < width for size in sizes)
    if small_count and target.transform != "center-crop-wide":
        log.warning("%d images are smaller than %s, and will be blurry.", small_count, format_size(target.size))
    stretched_count = sum(abs(size[1] * height / (size[0] * width) - 1) > 0.02 for size in sizes)
    if stretched_count and not target.transform:
        log.warning(
            "%d images have another shape, and are stretched. `transform=center-crop` crops them.", stretched_count
        )
