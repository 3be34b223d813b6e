"""Relative file names in a source: normalization, and which of them are data."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

from dnnlib.errors import UserError

MANIFEST = "dataset.json"
RUN_MARKER = "training_options.json"  # A subdirectory with this file is a run directory.
MAX_FILES = 20_000_000
_IMAGE_NAME = re.compile(r".+\.(avif|bmp|gif|hei[cf]|hif|jfif|jp2|jpe|jpe?g|p[gp]m|png|tga|tiff?|webp)", re.I | re.S)
_UNSUPPORTED_NAME = re.compile(r".+\.(arw|cr[23]|dcm|dng|exr|jxl|nef|orf|psd|raf|rw2|svg)", re.I | re.S)
_SYSTEM_DIRECTORIES = frozenset({"__MACOSX", "$RECYCLE.BIN", "System Volume Information", "@eaDir", "__pycache__"})


def canonicalize_name(name: str) -> str:
    """The same spelling of a relative path for every operating system."""
    name = unicodedata.normalize("NFC", name).replace("\\", "/").removeprefix("./")
    return name.encode(errors="backslashreplace").decode()  # Bytes that were not UTF-8 cannot be stored as they are.


def is_hidden(component: str) -> bool:
    return component.startswith(".") or component in _SYSTEM_DIRECTORIES


def is_image(name: str) -> bool:
    return _IMAGE_NAME.fullmatch(name) is not None


def partition_images(names: Iterable[str]) -> tuple[list[str], list[str]]:
    """The names of images, and the other names."""
    images: list[str] = []
    others: list[str] = []
    for name in names:
        (images if is_image(name) else others).append(name)
    return images, others


def is_unsupported_image(name: str) -> bool:
    return _UNSUPPORTED_NAME.fullmatch(name) is not None


def is_manifest(name: str) -> bool:
    return name.rpartition("/")[2] == MANIFEST


def get_directory(name: str) -> str:
    """The directory part of `name` with its trailing slash, or an empty string."""
    return name[: name.rfind("/") + 1]


def find_common_directory(names: Sequence[str]) -> str:
    """The deepest directory above all `names`, in the form of `get_directory`."""
    directory, last = get_directory(min(names, default="")), max(names, default="")
    while not last.startswith(directory):
        directory = get_directory(directory[:-1])
    return directory


def format_names(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def check_file_count(path: Path, file_count: int) -> None:
    if file_count > MAX_FILES:
        raise UserError(f"{path} holds more than the limit of {MAX_FILES:,} files. Use a part of it.")
