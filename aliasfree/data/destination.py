"""Validates the destination of a conversion, and writes it atomically."""

import re
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from aliasfree.data.base import Source
from aliasfree.data.names import MANIFEST
from aliasfree.data.sources import is_archive_name
from dnnlib.errors import UserError
from dnnlib.files import atomic_directory, atomic_path, check_replaceable

_CONVERTED_NAME = re.compile(rf"\d{{5}}(/img\d{{8}}\.png)?|{re.escape(MANIFEST)}")


def check_destination(dest: Path, source: Path) -> None:
    """Refuse a destination that even `overwrite` must not replace."""
    is_source = dest.exists() and source.exists() and any(map(dest.samefile, [source, *source.resolve().parents]))
    if is_source or (dest.resolve().is_relative_to(source.resolve()) and not _is_zip_name(dest)):
        raise UserError(f"{dest} is the source, contains it, or is inside it. Choose another `dest`.")
    if is_archive_name(dest) and not _is_zip_name(dest):
        raise UserError(f"{dest} is the name of a tar, which cannot be written. Give `dest` a .zip or a directory.")
    if dest.exists() and not (dest.is_file() if _is_zip_name(dest) else _is_converted_directory(dest)):
        raise UserError(
            f"{dest} exists, and is not a converted data set. Give `dest` a .zip, or a directory that is new or empty."
        )


def check_source_links(dest: Path, source: Source) -> None:
    """Refuse to replace a directory into which the source has symbolic links."""
    if dest.is_dir() and source.path.is_dir():
        resolved = dest.resolve()
        if any((source.path / name).resolve().is_relative_to(resolved) for name in source.names):
            raise UserError(f"The source has links into {dest}. Choose another `dest`.")


@contextmanager
def open_writer(dest: Path, overwrite: bool) -> Iterator[Callable[[str, bytes], object]]:
    """Yield a function that writes one file. `dest` is replaced only if the block succeeds."""
    dest.parent.mkdir(parents=True, exist_ok=True)
    if _is_zip_name(dest):
        with atomic_path(dest) as temporary, zipfile.ZipFile(temporary, "w") as archive:
            yield archive.writestr
            check_replaceable(dest, overwrite)  # Another process may have created it.
        return
    dest = dest.resolve()
    with (
        tempfile.TemporaryDirectory(prefix=".", dir=dest.parent) as backup_directory,
        atomic_directory(dest) as directory,
    ):

        def write_file(name: str, data: bytes) -> None:
            (directory / name).parent.mkdir(exist_ok=True)
            (directory / name).write_bytes(data)

        yield write_file
        check_replaceable(dest, overwrite)
        if dest.exists() and _is_converted_directory(dest):
            dest.rename(Path(backup_directory, "replaced"))


def _is_zip_name(path: Path) -> bool:
    return path.suffix.lower() == ".zip"


def _is_converted_directory(path: Path) -> bool:
    """Whether `path` is a directory that holds only what a conversion writes, or nothing."""
    names = (child.relative_to(path).as_posix() for child in path.rglob("*"))
    return path.is_dir() and all(map(_CONVERTED_NAME.fullmatch, names))
