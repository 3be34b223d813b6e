"""A directory tree as a source."""

# ruff: noqa: PTH116, PTH123

import os
import stat
from collections.abc import Iterator, Sequence
from operator import attrgetter
from pathlib import Path
from typing import IO, NamedTuple, NoReturn

from aliasfree.data.base import Source
from aliasfree.data.names import RUN_MARKER, check_file_count, is_hidden

_get_status = attrgetter("st_size", "st_mtime_ns", "st_ctime_ns")


class FileStatus(NamedTuple):
    size: int
    mtime_ns: int
    ctime_ns: int

    @classmethod
    def from_stat(cls, result: os.stat_result) -> "FileStatus":
        return cls(*_get_status(result))


_UNREADABLE = FileStatus(0, 0, 0)


class DirectorySource(Source):
    """Paths are strings and statuses are plain tuples: a `Path` and a `FileStatus` for each file slow the listing."""

    def __init__(self, path: Path) -> None:
        self._prefix = f"{path.absolute()}/"
        self._statuses: dict[str, tuple[int, int, int]] = {}
        for filename in _walk_files(path):
            try:
                result = os.stat(self._prefix + filename)
            except OSError:  # `read_headers` reports a dangling link.
                self._statuses[filename] = _UNREADABLE
            else:
                if stat.S_ISREG(result.st_mode):
                    self._statuses[filename] = _get_status(result)
        super().__init__(path, self._statuses)

    def open_file(self, filename: str) -> IO[bytes]:
        return open(self._prefix + filename, "rb")

    def get_file_size(self, filename: str) -> int:
        return self._statuses[filename][0]

    def list_versions(self, names: Sequence[str]) -> Sequence[tuple[int, ...]]:
        return [self._statuses[filename] for filename in self.list_filenames(names)]

    def is_unchanged(self, filename: str) -> bool:
        expected = self._statuses[filename]
        if expected is _UNREADABLE or (actual := _get_status(os.stat(self._prefix + filename))) == expected:
            return True
        if filename not in self.file_checksums:
            return actual[:2] == expected[:2]  # The size and the mtime.
        if self.compute_file_checksum(filename) != self.file_checksums[filename]:
            return False
        self._statuses[filename] = actual
        return True


def _walk_files(root: Path) -> Iterator[str]:
    """Follows links, visits each directory once, and skips run directories."""

    def raise_error(error: OSError) -> NoReturn:
        raise error

    visited: set[Path] = set()
    file_count = 0
    for directory, children, files in os.walk(root, onerror=raise_error, followlinks=True):
        resolved = Path(directory).resolve()
        prefix = "".join(f"{part}/" for part in Path(directory).relative_to(root).parts)
        if resolved in visited or (prefix and RUN_MARKER in files):
            children.clear()
            continue
        visited.add(resolved)
        children[:] = sorted(child for child in children if not is_hidden(child))
        check_file_count(root, file_count := file_count + len(files))
        yield from (prefix + file for file in files if not is_hidden(file))
