"""The cache's location, checksums and atomic writes."""

import hashlib
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dnnlib.errors import FormatError, UserError
from dnnlib.locks import try_lock
from dnnlib.urls import parse_local_path


def get_cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "aliasfree")
    return parse_local_path(os.environ.get("ALIASFREE_CACHE") or default).absolute()


def get_cache_directory(name: str) -> Path:
    """Return the subdirectory `name` of the cache, created on demand."""
    directory = get_cache_root() / name
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def compute_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_sha256(path: Path, expected: str) -> str:
    """Return the digest, or raise `FormatError` if it differs from `expected`."""
    if (actual := compute_sha256(path)) != expected:
        raise FormatError(f"it has the wrong SHA-256 ({actual[:12]}, expected {expected[:12]})")
    return actual


def check_replaceable(path: Path, overwrite: bool) -> None:
    """Raise `UserError` if `path` exists and is not an empty directory, unless `overwrite` is set."""
    if not overwrite and os.path.lexists(path) and not (path.is_dir() and not any(path.iterdir())):
        raise UserError(f"{path} exists. Choose another path, or pass `overwrite=True`.")


@contextmanager
def atomic_path(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path to write, which replaces `path` only if the block succeeds.

    With `durable` the bytes reach the disk before the rename, so the file also survives a power failure.
    """
    temporary = _create_temporary_name(path)
    try:
        yield temporary
        if durable:
            _sync_file(temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def atomic_directory(path: Path) -> Iterator[Path]:
    """Yield a temporary directory to fill, which becomes `path` if the block succeeds and `path` is absent or empty."""
    path = path.resolve()
    temporary = _create_temporary_name(path)
    temporary.mkdir()
    try:
        yield temporary
        with suppress(FileNotFoundError):
            path.rmdir()
        temporary.rename(path)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


@contextmanager
def staged_path(path: Path) -> Iterator[Path]:
    """Like `atomic_path`, but inside a temporary directory, which also contains the writer's own temporary files."""
    directory = _create_temporary_name(path)
    directory.mkdir()
    try:
        yield directory / path.name
        _sync_file(directory / path.name)
        (directory / path.name).replace(path)
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def get_temporary_prefix(path: Path) -> str:
    return path.name[:40]


def parse_temporary_prefix(name: str) -> str | None:
    """If `name` is that of a temporary of this module, return `get_temporary_prefix` of its destination."""
    match = re.fullmatch(r"\.(.+)\.[0-9a-f]{8}\.tmp", name)
    return match[1] if match else None


def _create_temporary_name(path: Path) -> Path:
    return path.with_name(f".{get_temporary_prefix(path)}.{secrets.token_hex(4)}.tmp")


def _sync_file(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def append_bytes(path: Path, data: bytes) -> None:
    """Append `data`. If that fails, as on a full disk, truncate the file to its previous length."""
    length = path.stat().st_size if path.exists() else 0
    try:
        with path.open("ab") as file:
            file.write(data)
    except OSError:
        with suppress(OSError):
            os.truncate(path, length)
        raise


@contextmanager
def lock_file(path: Path, *, wait: bool) -> Iterator[bool]:
    """Hold a lock that ends with this process, and yield False if another has it. Without locks, this yields True."""
    with path.open("a") as file:
        yield try_lock(file.fileno(), wait=wait) is not False
