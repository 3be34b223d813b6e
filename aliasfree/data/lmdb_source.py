"""An LMDB database of encoded images, as LSUN is published."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any
from weakref import WeakValueDictionary

from aliasfree.data.base import Source
from aliasfree.data.directory import FileStatus
from aliasfree.data.errors import import_decoder
from aliasfree.data.names import check_file_count
from dnnlib.errors import UserError

DATA_FILE = "data.mdb"

_databases = WeakValueDictionary[Path, Any]()  # A process may have each open only once.


def is_lmdb(path: Path) -> bool:
    return (path / DATA_FILE).is_file()


class LmdbSource(Source):
    """Its images are named by their index in the order of the keys. The decoder finds their format by itself."""

    def __init__(self, path: Path) -> None:
        self._lmdb, self._file = import_decoder("lmdb"), (path / DATA_FILE).absolute()
        self._status = FileStatus.from_stat(self._file.stat())
        try:
            key = self._file.resolve()
            self._database = _databases[key] = _databases.get(key) or self._lmdb.open(
                str(path), readonly=True, lock=False, readahead=False
            )
            statistics = self._database.stat()
            # The file is mapped, so reading past its end would be a bus error.
            if (self._database.info()["last_pgno"] + 1) * statistics["psize"] > self._status.size:
                raise UserError(f"{self._file} is truncated. Download or unpack it again.")
            check_file_count(path, statistics["entries"])
            with self._database.begin(buffers=True) as transaction:
                entries = [(bytes(key), len(value)) for key, value in transaction.cursor()]
        except self._lmdb.Error as error:
            raise UserError(
                f"{self._file} is not an LMDB database, or is damaged ({error}). Download it again."
            ) from error
        self._entries = {f"{index:08d}.jpg": entry for index, entry in enumerate(entries)}
        super().__init__(path, self._entries)

    def open_file(self, filename: str) -> IO[bytes]:
        try:
            with self._database.begin() as transaction:
                return io.BytesIO(transaction.get(self._entries[filename][0], b""))
        except self._lmdb.Error as error:
            raise ValueError(str(error)) from error

    def get_file_size(self, filename: str) -> int:
        return self._entries[filename][1]

    def list_versions(self, names: Sequence[str]) -> Sequence[tuple[int, ...]]:
        return [self._status]

    def is_unchanged(self, filename: str) -> bool:
        return self._file.stat().st_size == self._status.size
