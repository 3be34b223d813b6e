"""The limit on an image's pixel count, which is above Pillow's process-wide `MAX_IMAGE_PIXELS` and leaves it alone."""

import io
import struct
from types import SimpleNamespace
from typing import IO

from PIL import Image, ImageFile

from aliasfree.data.patched_file import patch_file

MAX_PIXELS = 250_000_000
_WEBP_SIGNATURE_BYTES = 16
_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}


def check_pixel_count(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ValueError(f"it has more than the limit of {MAX_PIXELS:,} pixels")


def exceeds_pillow_limit(width: int, height: int) -> bool:
    return Image.MAX_IMAGE_PIXELS is not None and width * height > Image.MAX_IMAGE_PIXELS


def open_jpeg(file: IO[bytes]) -> ImageFile.ImageFile:
    """Pillow's JPEG header parser applies its limit, so it parses a large image's header with a size of 1x1."""
    from PIL.JpegImagePlugin import JpegImageFile

    size_offset, width, height = _find_jpeg_size(file)
    file.seek(0)
    if not exceeds_pillow_limit(width, height):
        return JpegImageFile(file)
    image = JpegImageFile(patch_file(file, size_offset, struct.pack(">HH", 1, 1)))
    image._size, image.fp = (width, height), file
    return image


def open_webp(file: IO[bytes], filename: str = "") -> ImageFile.ImageFile:
    """Pillow's WebP plugin applies its limit to the size in its first read, so that read ends before the size."""
    from PIL.WebPImagePlugin import WebPImageFile, _get_size

    data = file.read()
    check_pixel_count(*_get_size(data) or (0, 0))
    return WebPImageFile(_ShortReadFile(data), filename)


def open_avif(file: IO[bytes], filename: str = "") -> ImageFile.ImageFile:
    """Pillow's AVIF plugin passes half of its limit to the decoder, so the decoder gets `MAX_PIXELS` instead."""
    from PIL.AvifImagePlugin import AvifImageFile

    image = AvifImageFile(file, filename)
    decoder = image._decoder
    image._decoder = SimpleNamespace(get_frame=lambda frame, _: decoder.get_frame(frame, MAX_PIXELS))
    return image


class _ShortReadFile(io.BytesIO):
    def read(self, size: int | None = -1, /) -> bytes:
        return super().read(size if size is None else min(size, _WEBP_SIGNATURE_BYTES))


def _find_jpeg_size(file: IO[bytes]) -> tuple[int, int, int]:
    """The offset of the size in the frame header, the width and the height. Zeros if the segments are irregular."""
    file.seek(2)
    while len(segment := file.read(9)) == 9:
        prefix, marker, length, _, height, width = struct.unpack(">BBHBHH", segment)
        if prefix != 0xFF or length < 2:
            break
        if marker in _FRAME_MARKERS:
            return file.tell() - 4, width, height
        file.seek(-8 if marker == 0xFF else length - 7, io.SEEK_CUR)  # 0xFF is a fill byte.
    return 0, 0, 0
