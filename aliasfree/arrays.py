"""Guards for reading untrusted `.npy` and `.npz` files. Messages give the reason; the caller adds the path."""

import math
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import numpy as np
from numpy.lib import format as npy
from numpy.lib.npyio import NpzFile

from dnnlib.errors import UserError

MAX_HEADER_BYTES = 1 << 16


@contextmanager
def convert_array_errors(remedy: str) -> Iterator[None]:
    """Raise `UserError` for a malformed file, for which NumPy, zipfile and tokenize raise unrelated exceptions."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (UserError, PermissionError):
        raise
    except Exception as error:
        raise UserError(f"it is damaged, or not an array of numbers. {remedy}.") from error


def check_archive(archive: NpzFile, max_bytes: int, max_version: int) -> None:
    """Bound the memory that reading `archive` takes."""
    assert archive.zip is not None
    members = archive.zip.infolist()
    check_compression(archive.zip)
    if sum(member.file_size for member in members) > max_bytes:
        raise UserError(f"it is larger than the limit of {max_bytes / (1 << 30):g} GiB. Save fewer values in it.")
    for member in members:
        with archive.zip.open(member) as file:
            if file.read(len(npy.MAGIC_PREFIX)) == npy.MAGIC_PREFIX:
                file.seek(0)
                read_array_header(file, member.file_size)
    if archive.get("version", max_version) > max_version:
        raise UserError("it has a newer format. Upgrade aliasfree.")


def check_compression(archive: zipfile.ZipFile) -> None:
    """zipfile does not bound the output of bzip2 and LZMA."""
    if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in archive.infolist()):
        raise UserError("its compression method is not Deflate. Save it with numpy.savez.")


def read_array_header(file: IO[bytes], file_size: int) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Return the shape, the Fortran flag and the dtype. NumPy would allocate a declared shape without this check."""
    if (major_version := npy.read_magic(file)[0]) > 1:  # NumPy reads up to 4 GiB before it checks the length.
        if int.from_bytes(file.read(4), "little") > MAX_HEADER_BYTES:
            raise ValueError(f"the header is longer than {MAX_HEADER_BYTES} bytes")
        file.seek(npy.MAGIC_LEN)
    shape, is_fortran, dtype = (npy.read_array_header_1_0 if major_version == 1 else npy.read_array_header_2_0)(file)
    if math.prod(map(abs, shape)) * dtype.itemsize > file_size - file.tell():
        raise ValueError(f"the shape {shape} needs more than the member's {file_size} bytes")
    return shape, is_fortran, dtype
