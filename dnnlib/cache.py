"""Create and load cache entries, and bound the cache's size by evicting the least recently used."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Literal, get_args

from dnnlib.cache_entries import LOCK, Entry, Lease, delete_entry, get_sidecar_path, list_entries
from dnnlib.errors import FormatError, UserError
from dnnlib.files import get_cache_root, lock_file, staged_path
from dnnlib.validation import validate_arguments

Kind = Literal["datasets", "downloads", "features", "kernels", "outputs"]
KINDS: tuple[Kind, ...] = get_args(Kind)
LIMIT_VARIABLE, DEFAULT_LIMIT = "ALIASFREE_CACHE_LIMIT", "50GB"

_process_leases: dict[Path, Lease] = {}


@validate_arguments
def list_cache(kind: Kind | None = None) -> list[Entry]:
    """Return the entries of `kind`, or of all kinds, most recently used first."""
    entries = [entry for name in ([kind] if kind else KINDS) for entry in list_entries(get_cache_root() / name)]
    return sorted(entries, key=lambda entry: entry.last_used, reverse=True)


@validate_arguments
def prune_cache(max_size: int | str | None = None, kind: Kind | None = None) -> int:
    """Delete the least recently used entries that no process is using, and return the bytes freed.

    Args:
        max_size: The size to prune to, in bytes or with a unit, such as `"10GB"`. If None, the cache's limit.
        kind: Count and prune only the entries of this kind.
    """
    return evict_entries(resolve_max_size(max_size), [kind] if kind else KINDS)


def resolve_max_size(max_size: int | str | None) -> int:
    """Return the `max_size` of `prune_cache` in bytes."""
    if max_size is None:
        return get_size_limit()
    return max_size if isinstance(max_size, int) and max_size >= 0 else parse_size(str(max_size), "`max_size`")


def retain_entry(path: Path) -> None:
    """Lease the entry `path`, which need not exist yet, until this process ends."""
    _process_leases[path] = Lease(path)


def lock_entry(path: Path) -> AbstractContextManager[bool]:
    """Exclude other processes that would create `path`. The caller must hold a lease on it."""
    return lock_file(get_sidecar_path(path, LOCK), wait=True)


@contextmanager
def write_entry(path: Path) -> Iterator[Path]:
    """Yield a path in a temporary directory. If the block succeeds, move it to `path` and apply the size limit."""
    limit = get_size_limit()
    with Lease(path):
        with staged_path(path) as temporary:
            yield temporary
        evict_entries(limit)


def load_entry[Result](path: Path, load: Callable[[Path], Result], create: Callable[[Path], object]) -> Result:
    """Return `load(path)`. If `path` is missing or `load` raises `FormatError`, one process calls `create` first.

    `create` writes the path that it is given. A new entry for which `load` raises `FormatError` is deleted.
    """
    try:
        with Lease(path):
            with suppress(FormatError, FileNotFoundError):
                if path.exists():
                    return load(path)
            with lock_entry(path):
                with suppress(FormatError):
                    if path.exists():
                        return _load_or_delete(path, load)
                with write_entry(path) as temporary:
                    create(temporary)
                return _load_or_delete(path, load)
    finally:
        if not path.exists():
            delete_entry(Entry(path, 0, 0, []), temporaries_only=True)


def evict_entries(max_bytes: int, kinds: Iterable[str] = KINDS) -> int:
    """Delete stale temporaries, then unleased entries until `kinds` fit in `max_bytes`. Return the bytes freed."""
    directories = {(get_cache_root() / kind).resolve() for kind in kinds}

    def list_all_entries() -> list[Entry]:
        return [entry for directory in directories for entry in list_entries(directory)]

    entries = list_all_entries()
    initial_bytes = sum(entry.byte_count for entry in entries)
    stale = [entry for entry in entries if entry.temporaries or not (entry.byte_count or entry.path.exists())]
    if any([delete_entry(entry, temporaries_only=True) for entry in stale]):  # noqa: C419
        entries = list_all_entries()
    total_bytes = sum(entry.byte_count for entry in entries)
    for entry in sorted(entries, key=lambda entry: entry.last_used):
        if (total_bytes > max_bytes or max_bytes == 0) and delete_entry(entry):
            total_bytes -= entry.byte_count
    return max(initial_bytes - total_bytes, 0)


def get_size_limit() -> int:
    return parse_size(os.environ.get(LIMIT_VARIABLE) or DEFAULT_LIMIT, LIMIT_VARIABLE)


def parse_size(text: str, parameter_name: str) -> int:
    """Return the bytes in a size such as `20GB` or `1.5TiB`. Only 0 needs no unit."""
    from pydantic import ByteSize, TypeAdapter, ValidationError

    if re.fullmatch(r"0|[0-9]{1,15}(\.[0-9]{1,15})? ?([kmgt]i?)?b", text, re.IGNORECASE):
        with suppress(ValidationError):
            return int(TypeAdapter(ByteSize).validate_python(text))
    raise UserError(f"{parameter_name} is {text!r}, which is not a size with a unit. Use a value such as 20GB.")


def _load_or_delete[Result](path: Path, load: Callable[[Path], Result]) -> Result:
    try:
        return load(path)
    except FormatError:
        path.unlink(missing_ok=True)
        raise
