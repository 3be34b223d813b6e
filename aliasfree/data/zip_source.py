"""A zip archive as a source."""

import bz2
import copy
import lzma
import os
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO

from aliasfree.data.archive import ArchiveSource
from aliasfree.data.base import Checksum
from aliasfree.data.directory import FileStatus
from aliasfree.data.errors import import_decoder
from aliasfree.data.scan_cache import get_cached_index
from aliasfree.data.zip_index import Member, MemberValues, UnlistedZipFile, list_members
from dnnlib.errors import UserError

_DEFLATE64 = 9
_MAX_BUFFERED_STORED_BYTES = 1 << 16  # One read of a small member is faster than the decoder's many.
_CHUNK_BYTES = 4096  # Of compressed data, which bounds the output of one step.


class ZipSource(ArchiveSource[MemberValues]):
    lists_checksums = True

    def __init__(self, path: Path, name_encoding: str | None = None) -> None:
        """`name_encoding` is the code page of the names that are not marked as UTF-8."""
        status, self._name_encoding = FileStatus.from_stat(path.stat()), name_encoding
        self._archive = UnlistedZipFile(path, metadata_encoding=name_encoding)
        members = get_cached_index(path, status, ("zip", name_encoding), partial(list_members, path, name_encoding))
        super().__init__(path, status, members)

    def open_file(self, filename: str) -> IO[bytes]:
        member = Member(*self._members[filename])
        if member.method == zipfile.ZIP_STORED and member.size > _MAX_BUFFERED_STORED_BYTES:
            return self._archive.open(member.to_info())
        return super().open_file(filename)  # Seeking backwards in a compressed member would decompress it again.

    def get_file_size(self, filename: str) -> int:
        return self._members[filename][0]

    def get_file_checksum(self, filename: str) -> Checksum:
        return self._members[filename][:2]

    def has_unknown_encoding(self, name: str) -> bool:
        return not Member(*self._members[self.get_filename(name)]).has_known_encoding

    def _has_same_members(self) -> bool:
        with suppress(UserError, OSError):
            return list_members(self._absolute_path, self._name_encoding) == self._members
        return False

    def _read_member(self, filename: str) -> bytes:
        info, data = Member(*self._members[filename]).to_info(), bytearray()
        if info.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            with self._archive.open(info) as file:
                return file.read(info.file_size)
        for chunk in self._decompress_member(info):
            data += chunk
            if len(data) > info.file_size:
                break
        if (len(data), zlib.crc32(data)) != (info.file_size, info.CRC):
            raise zipfile.BadZipFile("its size or CRC-32 differs from the archive's directory")
        return bytes(data)

    def _decompress_member(self, info: zipfile.ZipInfo) -> Iterator[bytes]:
        """`zipfile` lacks Deflate64, and does not bound the memory of bzip2 and LZMA."""
        if info.compress_type not in (_DEFLATE64, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA):
            with self._archive.open(info) as file:
                yield from iter(lambda: file.read(_CHUNK_BYTES), b"")
            return
        raw_info = copy.copy(info)
        raw_info.compress_type, raw_info.file_size = zipfile.ZIP_STORED, info.compress_size
        del raw_info.CRC  # It is the checksum of the decompressed data.
        with self._archive.open(raw_info) as file:
            if info.compress_type == zipfile.ZIP_BZIP2:
                yield bz2.BZ2Decompressor().decompress(file.read(), info.file_size + 1)
            elif info.compress_type == zipfile.ZIP_LZMA:
                properties, dictionary_bytes = struct.unpack("<4xBI", file.read(9))
                header = struct.pack("<BIq", properties, min(dictionary_bytes, info.file_size), -1)
                yield lzma.LZMADecompressor(lzma.FORMAT_ALONE).decompress(header + file.read(), info.file_size)
            else:
                inflater = import_decoder("inflate64").Inflater()
                yield from map(inflater.inflate, iter(lambda: file.read(_CHUNK_BYTES), b""))


class CachedZipSource(ZipSource):
    """A converted copy. Pruning the cache may unlink it, which does not affect the open file."""

    def is_unchanged(self, filename: str) -> bool:
        assert self._archive.fp is not None
        return os.fstat(self._archive.fp.fileno()).st_size == self._status.size
