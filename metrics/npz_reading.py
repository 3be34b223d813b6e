"""Reads the members of an untrusted `.npz` file with bounded memory, and never unpickles."""

import math
import os
import shutil
import struct
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from aliasfree.arrays import check_compression, convert_array_errors, read_array_header
from aliasfree.data.pixel_limit import MAX_PIXELS
from aliasfree.parameters import MAX_IMAGES, Location, parse_path
from dnnlib.errors import UserError
from dnnlib.files import get_cache_root
from dnnlib.validation import validate_value

IMAGES_KEY, LABELS_KEY = "arr_0", "arr_1"  # What `numpy.savez` calls its positional arguments.
MAX_MEMBER_BYTES = 256 << 20  # Of a member that is read into memory: a covariance or labels.
CHUNK_BYTES = 1 << 20
LOCAL_HEADER = struct.Struct("<26xHH")  # A zip member's header, up to the lengths of its name and extra field.


class ArrayImages:
    """A memory-mapped `arr_0` as an indexable data set of (image, label) pairs."""

    def __init__(self, pixels: np.ndarray, labels: np.ndarray | None) -> None:
        self.pixels, self.labels = pixels, labels

    def __len__(self) -> int:
        return len(self.pixels)

    def __getitem__(self, index: int) -> tuple[np.ndarray, object]:
        return np.array(self.pixels[index]), None if self.labels is None else self.labels[index]


def get_npz_path(source: object) -> Path | None:
    """None unless `source` is the path of an `.npz` file."""
    if not (isinstance(source, str | os.PathLike) and str(os.fspath(source)).lower().endswith(".npz")):
        return None
    path = parse_path(validate_value("path", source, Location))
    return None if path.is_dir() else path


@contextmanager
def open_npz(path: Path) -> Iterator[zipfile.ZipFile]:
    """A `UserError` in the block gives only the reason; this adds the path."""
    if not path.is_file():
        raise UserError(f"{path} does not exist. Give an .npz file of images or of statistics.")
    try:
        with convert_array_errors("Save it again with numpy.savez"), zipfile.ZipFile(path) as archive:
            check_compression(archive)
            yield archive
    except UserError as error:
        raise UserError(f"Cannot use {path}: {error}") from error


def has_member(archive: zipfile.ZipFile, key: str) -> bool:
    return f"{key}.npy" in archive.namelist()


def read_member(archive: zipfile.ZipFile, key: str) -> np.ndarray | None:
    if not has_member(archive, key):
        return None
    member = archive.getinfo(f"{key}.npy")
    if member.file_size > MAX_MEMBER_BYTES:
        raise UserError(f"its {key} is larger than the limit of {MAX_MEMBER_BYTES >> 20} MiB.")
    with archive.open(member) as file:
        read_array_header(file, member.file_size)
        file.seek(0)
        return npy.read_array(file, allow_pickle=False)


def open_array_images(path: Path, needs_labels: bool = False) -> ArrayImages:
    with open_npz(path) as archive:
        if not has_member(archive, IMAGES_KEY):
            keys = ", ".join(name.removesuffix(".npy") for name in archive.namelist()) or "nothing"
            raise UserError(f"it holds {keys:.200}, and no images. Save them under the key {IMAGES_KEY}.")
        member = archive.getinfo(f"{IMAGES_KEY}.npy")
        with archive.open(member) as file:
            shape, is_fortran, dtype = read_array_header(file, member.file_size)
            _check_image_array(shape, dtype)
            pixels = _map_pixels(path, member, file, shape, is_fortran)
        labels = read_member(archive, LABELS_KEY) if needs_labels else None
        if labels is not None and labels.shape[:1] != shape[:1]:
            raise UserError(f"its {LABELS_KEY} has the shape {list(labels.shape)}. Save one label for each image.")
        return ArrayImages(pixels, labels)


def _check_image_array(shape: tuple[int, ...], dtype: np.dtype) -> None:
    if dtype != np.uint8 or len(shape) != 4 or shape[3] not in (1, 3, 4) or min(shape) < 1:
        raise UserError(
            f"its {IMAGES_KEY} is {dtype!s:.60} {list(shape)}. "
            "Save uint8 [count, height, width, channels], with 1, 3 or 4 channels."
        )
    if shape[0] > MAX_IMAGES or shape[1] * shape[2] > MAX_PIXELS:
        raise UserError(f"it exceeds the limit of {MAX_IMAGES:,} images of {MAX_PIXELS:,} pixels.")


def _map_pixels(
    path: Path, member: zipfile.ZipInfo, file: IO[bytes], shape: tuple[int, ...], is_fortran: bool
) -> np.ndarray:
    """Map a stored member in place, and a deflated one from a temporary file. `file` is at the first value.

    Either is read to its end, where zipfile verifies the CRC-32.
    """

    def map_file(source: IO[bytes], offset: int) -> np.ndarray:
        return np.memmap(source, np.uint8, "r", offset, shape, "F" if is_fortran else "C")

    if member.compress_type == zipfile.ZIP_STORED:
        array_offset = file.tell()
        while file.read(CHUNK_BYTES):
            pass
        with path.open("rb") as source:
            source.seek(member.header_offset)
            header_length = LOCAL_HEADER.size + sum(LOCAL_HEADER.unpack(source.read(LOCAL_HEADER.size)))
            return map_file(source, member.header_offset + header_length + array_offset)
    (directory := get_cache_root()).mkdir(parents=True, exist_ok=True)  # The default directory may be in memory.
    if member.file_size > shutil.disk_usage(directory).free:
        raise UserError(f"its {math.prod(shape):,} values do not fit in {directory}. Save it without compression.")
    with tempfile.TemporaryFile(dir=directory) as temporary:
        shutil.copyfileobj(file, temporary, CHUNK_BYTES)
        if temporary.tell() < math.prod(shape):
            raise UserError(f"its {IMAGES_KEY} is truncated. Copy it again.")
        temporary.flush()
        return map_file(temporary, 0)
