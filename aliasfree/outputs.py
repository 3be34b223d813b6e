"""Checks output paths before the work starts, and writes files that are complete or absent."""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from aliasfree.parameters import Location, parse_path
from dnnlib.errors import UserError
from dnnlib.files import atomic_path


class OutputWriter:
    """Replaces existing files. A subclass may refuse them; `key` identifies the seed or latent of a file."""

    def check_output(self, path: Path, key: str = "") -> None:
        if path.is_dir():
            raise UserError(f"{path} is a directory. Choose another output path.")

    def write_output(self, path: Path, content: bytes, key: str = "") -> None:
        with atomic_path(path, durable=False) as temporary:
            temporary.write_bytes(content)


def parse_output_file(location: Location, suffixes: Collection[str]) -> Path:
    path = parse_path(location)
    if path.suffix.lower() not in suffixes or path.is_dir():
        raise UserError(f"'{location}' must be the name of a file that ends in {' or '.join(suffixes)}.")
    return path


def check_writable(path: Path) -> None:
    """Raise `UserError` if `path` cannot be created."""
    try:
        parse_path(path)
    except ValueError as error:
        raise UserError(f"Cannot write the output: {error}") from error
    directory = next(parent for parent in path.absolute().parents if os.path.lexists(parent))
    if not (directory.is_dir() and os.access(directory, os.W_OK | os.X_OK)):
        raise UserError(f"Cannot write {path}: {directory} is not a writable directory. Choose another output path.")


@contextmanager
def create_directory(path: Path) -> Iterator[None]:
    """Create `path` and its parents, and remove the new directories that are empty if the block fails."""
    new_directories = [directory for directory in (path, *path.parents) if not directory.exists()]
    path.mkdir(parents=True, exist_ok=True)
    try:
        yield
    except BaseException:
        with suppress(OSError):
            for directory in new_directories:
                directory.rmdir()
        raise


@contextmanager
def prepare_output(location: Location, suffixes: Collection[str]) -> Iterator[Path]:
    """Yield the validated path of an output file, whose directory exists."""
    check_writable(path := parse_output_file(location, suffixes))
    with create_directory(path.parent):
        yield path
