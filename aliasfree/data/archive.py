"""The base class of zip and tar sources: member selection, expansion limits and change detection."""

import io
from abc import abstractmethod
from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import IO

from aliasfree.data.base import Source
from aliasfree.data.directory import FileStatus
from aliasfree.data.names import RUN_MARKER, find_common_directory, get_directory, is_hidden, is_image, is_manifest
from dnnlib.errors import UserError

MAX_EXPANSION_RATIO = 500  # Of an archive that expands to more than `UNLIMITED_RATIO_BYTES`.
UNLIMITED_RATIO_BYTES = 256 << 20
MAX_MEMBER_BYTES = 2 << 30  # Of a member that is read into memory.


class ArchiveSource[Member](Source):
    def __init__(self, path: Path, status: FileStatus, members: dict[str, Member]) -> None:
        """`members` are those of `select_members`."""
        self._absolute_path, self._status, self._members = path.absolute(), status, members
        self._read_cached = lru_cache(1)(self._read_member)  # The pages of a TIFF stack share one member.
        super().__init__(path, self._members)

    @abstractmethod
    def _read_member(self, filename: str) -> bytes: ...

    def _has_same_members(self) -> bool:
        """Whether the archive, which now has other timestamps, is known to have the same contents."""
        return False

    def open_file(self, filename: str) -> IO[bytes]:
        if self.get_file_size(filename) > MAX_MEMBER_BYTES:
            raise UserError(
                f"{filename} in {self.path} is larger than the limit of {MAX_MEMBER_BYTES >> 30} GiB. "
                "Unpack the archive, and give the directory."
            )
        return io.BytesIO(self._read_cached(filename))

    def list_versions(self, names: Sequence[str]) -> Sequence[tuple[int, ...]]:
        return [self._status]

    def is_unchanged(self, filename: str) -> bool:
        actual = self._absolute_path.stat()
        if actual.st_size != self._status.size:
            return False
        if actual.st_mtime_ns != self._status.mtime_ns:
            if not self._has_same_members():
                return False
            self._status = FileStatus.from_stat(actual)
        return True


def select_members[Member](members: dict[str, Member]) -> dict[str, Member]:
    """The members outside hidden and run directories, relative to the common directory of images and manifests."""
    root = find_common_directory(list(members))
    run_prefixes = tuple({get_directory(name) for name in members if name.endswith(f"/{RUN_MARKER}")} - {root})
    has_hidden_part = cache(lambda directory: any(map(is_hidden, directory.split("/"))))
    parts = ((name, *name.rpartition("/")) for name in members if not name.startswith(run_prefixes))
    names = [name for name, directory, _, filename in parts if not (has_hidden_part(directory) or is_hidden(filename))]
    root = find_common_directory([name for name in names if is_image(name) or is_manifest(name)])
    return {name.removeprefix(root): members[name] for name in names if name.startswith(root)}


def check_expansion(path: Path, archive_bytes: int, expanded_bytes: int) -> None:
    if expanded_bytes > max(UNLIMITED_RATIO_BYTES, MAX_EXPANSION_RATIO * archive_bytes):
        raise UserError(
            f"{path} expands to more than the limit of {MAX_EXPANSION_RATIO} times its size. "
            "If you trust it, unpack it, and give the directory."
        )
