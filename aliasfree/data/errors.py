"""Errors raised while reading images."""

import errno
import importlib
import lzma
import struct
import sys
import tarfile
import zipfile
import zlib
from typing import Any

from dnnlib.errors import UserError


class DataUnavailableError(UserError):
    """Data that existed when the data set was opened has been deleted or replaced, or gives I/O errors."""


class UnreadableImage(Exception):
    """One file is not a valid image. The other files can still be used."""


# What decoders and decompressors raise for invalid bytes. Their own error classes derive from these.
DECODE_ERRORS = (
    OSError,
    ValueError,
    SyntaxError,
    EOFError,
    RuntimeError,
    LookupError,
    TypeError,
    AttributeError,
    ArithmeticError,
    AssertionError,
    struct.error,
    zlib.error,
    lzma.LZMAError,
    tarfile.TarError,
    zipfile.BadZipFile,
)
if sys.version_info >= (3, 14):
    from compression.zstd import ZstdError

    DECODE_ERRORS += (ZstdError,)  # type: ignore[assignment]


def is_io_error(error: BaseException | None) -> bool:
    """Whether the operating system failed to read. EINVAL comes from seeking to an offset in a damaged file."""
    return isinstance(error, OSError) and error.errno not in (None, errno.EINVAL)


def import_decoder(module: str) -> Any:
    """Import a library that only some files need."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = module.replace("_", "-")
        raise UserError(f"This data needs the package {package}. Run: pip install {package}") from error
