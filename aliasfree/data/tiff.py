"""TIFF decoding: Pillow for ordinary 8-bit pages, and tifffile for other sample types and very large pages."""

import math
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image

from aliasfree.data.errors import import_decoder
from aliasfree.data.pixel_limit import check_pixel_count, exceeds_pillow_limit
from aliasfree.data.sample_image import SampleImage

TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _CMYK, _YCBCR = 0, 1, 2, 5, 6
_PREMULTIPLIED_ALPHA, _STRAIGHT_ALPHA = 1, 2
_UNCOMPRESSED, _JPEG_COMPRESSION = 1, 7
_MAX_SAMPLES_PER_PIXEL = 5


def open_tiff(file: IO[bytes]) -> Image.Image:
    """The first page."""
    from PIL.TiffImagePlugin import TiffImageFile

    page = import_decoder("tifffile").TiffFile(file, name="").pages.first
    width, height = int(page.imagewidth), int(page.imagelength)
    check_pixel_count(width, height)
    check_pixel_count(page.tilewidth * page.tiledepth, page.tilelength)
    if max(page.databytecounts, default=0) > page.parent.filehandle.size:
        raise ValueError("it is truncated, or a strip's byte count is invalid")
    if page.dtype is None or page.dtype.kind not in "buif" or page.imagedepth != 1:
        raise ValueError("its samples are not real numbers in two dimensions; export 8-bit or 16-bit images")
    if page.compression == _UNCOMPRESSED and width * height * page.bitspersample > 8 * page.parent.filehandle.size:
        raise ValueError(f"it is truncated: the file is too small for {width}x{height} pixels")
    if len(page.dataoffsets) < math.prod(page.chunked):  # tifffile would fill the rest with zeros.
        raise ValueError("it is truncated: strips or tiles are missing")
    if page.dtype in (np.uint8, np.bool_) and not exceeds_pillow_limit(width, height):
        file.seek(0)
        return TiffImageFile(file)

    mode = _get_mode(page)

    def read_samples() -> np.ndarray:
        planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # [planes, height, width, samples]
        return np.moveaxis(planes, 0, 2).reshape(height, width, -1)[..., : len(mode)]

    bit_count = page.bitspersample
    is_declared = page.dtype.kind in "bu" and (bit_count not in (16, 32, 64) or mode == "CMYK")
    image = SampleImage(
        mode,
        (width, height),
        page.dtype,
        read_samples,
        declared_range=(0, 2**bit_count - 1) if is_declared else None,
        inverted=page.photometric == _WHITE_IS_ZERO and "PhotometricInterpretation" in page.tags,
        premultiplied=_PREMULTIPLIED_ALPHA in page.extrasamples[:1],
    )
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = int(page.tags.valueof("Orientation", 1))
    image.info = {"exif": exif.tobytes(), "icc_profile": page.iccprofile}
    return image


def _get_mode(page: Any) -> str:
    alpha = "A" if {_PREMULTIPLIED_ALPHA, _STRAIGHT_ALPHA} & set(page.extrasamples[:1]) else ""
    sample_count = page.samplesperpixel
    is_gray = page.photometric in (_WHITE_IS_ZERO, _BLACK_IS_ZERO)
    is_rgb = page.photometric == _RGB or (page.photometric, page.compression) == (_YCBCR, _JPEG_COMPRESSION)
    if is_gray and sample_count == 1 + len(alpha):
        return "L" + alpha
    if is_rgb and 3 + len(alpha) <= sample_count <= _MAX_SAMPLES_PER_PIXEL:
        return "RGB" + alpha
    if page.photometric == _CMYK and sample_count == 4:
        return "CMYK"
    raise ValueError(
        f"it has {sample_count} channels with photometric interpretation {int(page.photometric)}; "
        "export it as gray or RGB"
    )
