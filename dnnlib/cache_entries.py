"""The files of a cache entry, and the leases that protect it from deletion.

The entry NAME has a marker file, `.NAME.aliasfree`. The marker proves that we wrote NAME, its modification time is the
last use, and each process that uses NAME holds a shared lock on it. A file without a marker is never deleted.
"""

import os
import shutil
import weakref
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

from dnnlib.files import get_temporary_prefix, parse_temporary_prefix
from dnnlib.locks import try_lock

MARKER, LOCK, CHECKSUM = ".aliasfree", ".lock", ".sha256"  # Sidecar suffixes.


class Entry(NamedTuple):
    path: Path
    byte_count: int  # Including `temporaries`.
    last_used: float  # A POSIX timestamp.
    temporaries: list[Path]

    @property
    def kind(self) -> str:
        """The subdirectory of the cache, such as `downloads`."""
        return self.path.parent.name


class Lease:
    """Records a use of the entry `path`, and prevents its deletion until `release` or garbage collection."""

    def __init__(self, path: Path) -> None:
        self.release = weakref.finalize(self, _close_marker, _open_marker(get_sidecar_path(path, MARKER)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


def get_sidecar_path(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name}{suffix}")


def list_entries(directory: Path) -> list[Entry]:
    """Return the entries that have a marker, including those whose creation failed or is in progress."""
    names = os.listdir(directory) if directory.is_dir() else []  # noqa: PTH208
    temporaries = defaultdict(list)
    for name in names:
        if prefix := parse_temporary_prefix(name):
            temporaries[prefix].append(directory / name)
    entries = []
    for name in names:
        if name.startswith(".") and name.endswith(MARKER) and name[1 : -len(MARKER)].strip("."):
            path = directory / name[1 : -len(MARKER)]
            entry_temporaries = temporaries[get_temporary_prefix(path)]
            with suppress(FileNotFoundError):  # Deleted by another process.
                last_used = (directory / name).stat().st_mtime
                entries.append(
                    Entry(path, sum(map(count_bytes, [path, *entry_temporaries])), last_used, entry_temporaries)
                )
    return entries


def delete_entry(entry: Entry, *, temporaries_only: bool = False) -> bool:
    """Return False if `entry` is leased, if that cannot be determined, or if its files cannot be deleted."""
    marker = get_sidecar_path(entry.path, MARKER)
    with suppress(OSError), marker.open("r+b") as file:
        if not (try_lock(file.fileno()) and _is_linked(file.fileno(), marker)):
            return False
        for temporary in entry.temporaries:
            if temporary.is_dir():
                shutil.rmtree(temporary)
            else:
                temporary.unlink(missing_ok=True)
        if not (temporaries_only and entry.path.exists()):
            for path in (entry.path, *(get_sidecar_path(entry.path, suffix) for suffix in (CHECKSUM, LOCK, MARKER))):
                path.unlink(missing_ok=True)
        return True
    return False


def count_bytes(path: Path) -> int:
    """Return the size of a file or a directory tree, or 0 if it is missing. Symbolic links are not followed."""
    with suppress(OSError):
        is_directory = path.is_dir() and not path.is_symlink()
        return sum(map(count_bytes, path.iterdir())) if is_directory else path.lstat().st_size
    return 0


def _open_marker(marker: Path) -> int | None:
    """Return a descriptor with a shared lock, or None if the cache is read-only and `marker` does not exist."""
    while True:
        try:
            descriptor = os.open(marker, os.O_RDONLY | os.O_CREAT, 0o666)
        except OSError:
            return None
        try_lock(descriptor, shared=True, wait=True)
        if _is_linked(descriptor, marker):
            _record_use(descriptor)
            return descriptor
        os.close(descriptor)  # The entry was deleted while this process waited for the lock.


def _close_marker(descriptor: int | None) -> None:
    if descriptor is not None:
        _record_use(descriptor)
        os.close(descriptor)


def _record_use(descriptor: int) -> None:
    with suppress(OSError, TypeError):  # The marker may be read-only, and Windows does not accept a descriptor.
        os.utime(descriptor)


def _is_linked(descriptor: int, path: Path) -> bool:
    with suppress(FileNotFoundError):
        return os.path.samestat(os.fstat(descriptor), path.stat())
    return False
