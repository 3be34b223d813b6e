"""Decodes an image file of any mode to upright 8-bit sRGB pixels."""

import struct
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import IO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

from aliasfree.data.base import Source
from aliasfree.data.color import convert_to_srgb
from aliasfree.data.errors import DECODE_ERRORS, UnreadableImage, import_decoder
from aliasfree.data.intensity import IntensityRanges
from aliasfree.data.pixel_limit import check_pixel_count, open_avif, open_jpeg, open_webp
from aliasfree.data.sample_image import SampleImage, wrap_high_depth_image
from aliasfree.data.tiff import TIFF_SIGNATURES, open_tiff
from aliasfree.networks.sizes import Size
from dnnlib.errors import UserError

# Only these plugins are tried, regardless of the file name. Pillow would pass PostScript to an interpreter.
_PILLOW_FORMATS = ("PNG", "WEBP", "BMP", "GIF", "AVIF", "JPEG2000", "PPM", "TGA")
_OPENERS = {"WEBP": open_webp, "AVIF": open_avif}  # Plugins that would apply Pillow's pixel limit.
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_GRAY_MODES = ("1", "L", "LA", "La")


class Header(NamedTuple):
    size: Size
    gray: bool
    alpha: bool


def read_image[Result](
    source: Source, name: str, process: Callable[[Image.Image], Result], *, first_access: bool = False
) -> Result:
    """`process(image)`. Raises `UnreadableImage` for a damaged file, and `DataUnavailableError` for a changed one."""

    def read() -> Result:
        with open_image(source, name) as image:
            return process(image)

    return source.read_verified(name, read, first_access=first_access)


def open_image(source: Source, name: str) -> AbstractContextManager[Image.Image]:
    return open_image_file(lambda: source.open(name), name, source.intensity_ranges)


@contextmanager
def open_image_file(
    open_file: Callable[[], IO[bytes]], name: str, intensity_ranges: IntensityRanges | None = None
) -> Iterator[Image.Image]:
    """The image with its header read. A decoding error inside the block becomes `UnreadableImage`."""
    try:
        with open_file() as file:
            image = _open_image(file, intensity_ranges or {})
            check_pixel_count(*image.size)
            if not min(image.size) > 0:
                raise ValueError("it has no pixels")
            if isinstance(image, SampleImage):
                image.intensity_ranges = intensity_ranges or {}
            yield image
    except UserError:
        raise
    except (*DECODE_ERRORS, Image.DecompressionBombError) as error:
        raise UnreadableImage(f"{name}: {error}") from error


def read_header(image: Image.Image) -> Header:
    # Pillow rotates a TIFF by itself, and would decode a whole PNG in search of a tag.
    has_exif = image.format != "TIFF" and "exif" in image.info
    is_transposed = has_exif and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    size = (image.width, image.height) if is_transposed else (image.height, image.width)
    return Header(size, image.mode in _GRAY_MODES, image.has_transparency_data)


def decode_image(image: Image.Image, channels: int) -> Image.Image:
    """Upright sRGB, in mode L, RGB or RGBA. With fewer than four channels, alpha is flattened on white."""
    ImageOps.exif_transpose(image, in_place=True)
    image = convert_to_srgb(image)
    if channels < 4 and image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    mode = {1: "L", 3: "RGB", 4: "RGBA"}[channels]
    return image if image.mode == mode else image.convert(mode)


def to_array(image: Image.Image) -> np.ndarray:
    """Uint8 `[height, width, channels]`."""
    return np.atleast_3d(np.asarray(image))


def _open_image(file: IO[bytes], intensity_ranges: IntensityRanges) -> Image.Image:
    """Calls the plugins directly, because `Image.open` applies Pillow's process-wide pixel limit."""
    signature = file.read(16)
    file.seek(0)
    if signature.startswith(b"\xff\xd8\xff"):
        return open_jpeg(file)
    if signature.startswith(TIFF_SIGNATURES):
        return open_tiff(file)
    Image.preinit()
    for format_name in _PILLOW_FORMATS:
        if format_name not in Image.OPEN:
            Image.init()
        factory, accepts = Image.OPEN[format_name]
        if accepts is None or accepts(signature) is True:
            with suppress(SyntaxError, IndexError, TypeError, struct.error):  # How a plugin rejects a file.
                return wrap_high_depth_image(_OPENERS.get(format_name, factory)(file, ""), file, intensity_ranges)
            file.seek(0)
    if signature[4:8] == b"ftyp" and signature[8:12] in _HEIF_BRANDS:
        return import_decoder("pi_heif").HeifImageFile(file)
    raise ValueError("it is not an image in a format that can be read")
