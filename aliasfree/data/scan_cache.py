"""Caches results that need a pass over all the files of a large source."""

import hashlib
import json
import marshal
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from operator import itemgetter
from pathlib import Path
from typing import Any

from aliasfree.data.base import DECODER_VERSION, Source
from dnnlib.cache import write_entry
from dnnlib.console import track_progress
from dnnlib.files import get_cache_directory, get_cache_root

MIN_CACHED_BYTES, MIN_CACHED_FILES = 32 << 20, 10_000  # Either suffices.
# A file that changed more recently could change again within one tick of its file system's clock.
MIN_AGE_NS = 3_000_000_000
INDEX_VERSION = 1  # Increment when the same archive gives other members. It is part of a cache key.


def get_cached_scan(source: Source, names: Sequence[str], scan_name: str, scan: Callable[[], Any]) -> Any:
    """The JSON value `scan()`, which is computed again when the path, size, mtime or ctime of a file changes."""
    if (
        len(names) < MIN_CACHED_FILES
        and sum(map(source.get_file_size, source.list_filenames(names))) < MIN_CACHED_BYTES
    ):
        return scan()
    key = "\0".join([scan_name, *names])
    return _get_cached_value(source.path, source.list_versions(names), key, scan, is_large=lambda _: True)


def get_cached_index(
    path: Path, version: tuple[int, ...], settings: object, list_members: Callable[[], Mapping[str, tuple[Any, ...]]]
) -> dict[str, tuple[Any, ...]]:
    """The members of the archive `path`, each a tuple of JSON values. `settings` are what else they depend on."""

    def list_columns() -> list[Any]:  # Unlike rows, columns need no list for each member.
        members = list_members()
        return [list(members), *zip(*members.values(), strict=True)]

    key = ascii(("index", INDEX_VERSION, settings))
    names, *columns = _get_cached_value(
        path, [version], key, list_columns, is_large=lambda columns: len(columns[0]) >= MIN_CACHED_FILES
    )
    return dict(zip(names, zip(*columns, strict=True), strict=True))


def list_content_ids(source: Source, names: Sequence[str]) -> list[tuple[int, ...]]:
    """`source.get_content_id` for each name, without reading files whose checksums are cached."""
    filenames = source.list_filenames(names)

    def compute_columns() -> list[tuple[int, ...]]:
        checksums = map(source.get_file_checksum, track_progress(filenames, "Identifying the images", len(filenames)))
        return list(zip(*checksums, strict=True))

    if not (source.lists_checksums or all(name in source.file_checksums for name in filenames)):
        sizes, crcs = get_cached_scan(source, filenames, "sizes and CRCs", compute_columns)
        source.file_checksums.update(zip(filenames, zip(sizes, crcs, strict=True), strict=True))
    return list(map(source.get_content_id, names))


def _get_cached_value(
    path: Path,
    versions: Sequence[tuple[int, ...]],
    key: str,
    compute: Callable[[], Any],
    is_large: Callable[[Any], bool],
) -> Any:
    """Stores the JSON value `compute()` if it `is_large` and none of `versions` is recent."""
    if time.time_ns() - max(map(itemgetter(-1), versions)) < MIN_AGE_NS:
        return compute()
    digest = hashlib.sha256(ascii((DECODER_VERSION, str(path.resolve()))).encode())
    digest.update(key.encode(errors="surrogatepass"))
    digest.update(marshal.dumps(list(chain.from_iterable(versions)), 2))  # Later formats depend on object identity.
    entry = get_cache_root() / "datasets" / f"{digest.hexdigest()[:32]}.json"
    with suppress(OSError, ValueError):
        return json.loads(entry.read_bytes())
    value = compute()
    if is_large(value):
        with suppress(OSError), write_entry(get_cache_directory("datasets") / entry.name) as temporary:
            temporary.write_text(json.dumps(value))
    return value
