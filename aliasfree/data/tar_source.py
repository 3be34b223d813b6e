"""A tar archive as a source. A compressed one is unpacked into an anonymous file, for random access."""

import posixpath
import shutil
import tarfile
import tempfile
import threading
import weakref
from functools import partial
from pathlib import Path
from typing import IO, cast

from aliasfree.data.archive import ArchiveSource, check_expansion, select_members
from aliasfree.data.directory import FileStatus
from aliasfree.data.errors import DECODE_ERRORS, is_io_error
from aliasfree.data.names import check_file_count
from aliasfree.data.scan_cache import get_cached_index
from dnnlib.errors import UserError
from dnnlib.files import get_cache_directory

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz")
MAX_HEADER_BYTES = 1 << 20  # Of a PAX or long-name record, which `tarfile` reads into memory.


class _BoundedTarInfo(tarfile.TarInfo):
    def _proc_member(self, archive: tarfile.TarFile) -> tarfile.TarInfo:
        """The hook that `tarfile` provides for subclasses."""
        if self.size < 0 or (not self.isreg() and self.size > MAX_HEADER_BYTES):
            raise ValueError(f"a header record has {self.size:,} bytes")
        return super()._proc_member(archive)  # type: ignore[misc]


class TarSource(ArchiveSource[tuple[int, int]]):
    """A member is its offset and size in `_file`."""

    def __init__(self, path: Path) -> None:
        status = FileStatus.from_stat(path.stat())
        self._lock = threading.Lock()
        try:
            with path.open("rb") as file, tarfile.open(fileobj=file, tarinfo=_BoundedTarInfo) as archive:
                is_compressed = archive.fileobj is not file
                self._file: IO[bytes] = (
                    tempfile.TemporaryFile(dir=get_cache_directory("datasets")) if is_compressed else path.open("rb")  # noqa: SIM115
                )
                weakref.finalize(self, self._file.close)
                list_members = partial(self._index_members, archive, path, status.size, is_compressed)
                members = list_members() if is_compressed else get_cached_index(path, status, "tar", list_members)
        except UserError:
            raise
        except DECODE_ERRORS as error:
            if is_io_error(error):
                raise
            reason = "it is not a tar" if "could not be opened" in str(error) else str(error).rstrip(".")
            raise UserError(
                f"Cannot read {path}: {reason}. Give a directory or a complete archive of images."
            ) from error
        super().__init__(path, status, members)

    def get_file_size(self, filename: str) -> int:
        return self._members[filename][1]

    def _read_member(self, filename: str) -> bytes:
        offset, size = self._members[filename]
        with self._lock:
            self._file.seek(offset)
            return self._file.read(size)

    def _index_members(
        self, archive: tarfile.TarFile, path: Path, archive_bytes: int, is_compressed: bool
    ) -> dict[str, tuple[int, int]]:
        extents: dict[str, tuple[int, int]] = {}
        links: dict[str, str] = {}
        for member_count, member in enumerate(archive, 1):
            check_file_count(path, member_count)
            check_expansion(path, archive_bytes, member.offset_data + member.size)
            name = posixpath.normpath(member.name)
            if member.islnk() or member.issym():
                directory = posixpath.dirname(name) if member.issym() else ""
                links[name] = posixpath.normpath(posixpath.join(directory, member.linkname))
            elif member.issparse():
                raise UserError(f"{name} in {path} is a sparse file. Unpack the archive, and give the directory.")
            elif member.isreg() and is_compressed:
                extents[name] = self._file.tell(), member.size
                shutil.copyfileobj(cast("IO[bytes]", archive.extractfile(member)), self._file)
            elif member.isreg():
                extents[name] = member.offset_data, member.size
        _check_end_marker(archive)
        # A link without a target in the archive is an empty file, which `read_headers` reports.
        return select_members(extents | {name: extents.get(target, (0, 0)) for name, target in links.items()})


def _check_end_marker(archive: tarfile.TarFile) -> None:
    """`tarfile` stops silently at a missing or damaged header, which would drop the remaining members."""
    stream = cast("IO[bytes]", archive.fileobj)
    if stream.tell() != archive.offset + tarfile.BLOCKSIZE or any(stream.read(tarfile.BLOCKSIZE)):
        raise ValueError(f"it is truncated or damaged at byte {archive.offset:,}")
    stream.read(tarfile.RECORDSIZE + 1)  # Reaching the end of a compressed stream verifies its checksum.
