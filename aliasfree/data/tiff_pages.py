"""The pages of a TIFF file, each served as a file of its own."""

import logging
import struct
from typing import IO

from aliasfree.data.errors import DECODE_ERRORS, import_decoder, is_io_error
from aliasfree.data.patched_file import patch_file
from dnnlib.errors import UserError

MAX_PAGES = 65_536

log = logging.getLogger(__name__)


def list_page_offsets(file: IO[bytes], name: str) -> list[int]:
    """The IFD offsets of the pages, without thumbnails, pyramid levels and masks."""
    with import_decoder("tifffile").TiffFile(file, name="") as tiff:
        if len(tiff.pages) > MAX_PAGES:
            raise UserError(f"{name} has more than the limit of {MAX_PAGES:,} pages. Split it into several files.")
        declared_count = (tiff.imagej_metadata or {}).get("images", 1)
        if len(tiff.pages) == 1 < declared_count:
            raise UserError(
                f"{name} is an ImageJ stack of {declared_count} images, but only the first has a TIFF page. "
                "Save it as an image sequence, or as OME-TIFF."
            )
        offsets = []
        for index in range(len(tiff.pages)):
            try:
                page = tiff.pages[index].aspage()
            except DECODE_ERRORS as error:
                if is_io_error(error):
                    raise
                log.warning("Skipping page %d of %s: %s.", index + 1, name, error)
                continue
            if not (page.is_reduced or page.is_mask):
                offsets.append(page.offset)
        return offsets


def open_page(file: IO[bytes], page_offset: int) -> IO[bytes]:
    """A view of `file` whose header points to the IFD at `page_offset`."""
    signature = file.read(4)
    byte_order = "<" if signature.startswith(b"II") else ">"
    pointer = struct.pack(byte_order + ("Q" if b"+" in signature else "I"), page_offset)  # "+" marks BigTIFF.
    return patch_file(file, len(pointer), pointer)
