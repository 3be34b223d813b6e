"""A read-only view of a file with a few bytes replaced."""

import io
from typing import IO, Any, cast


class _PatchedFile(io.RawIOBase):
    def __init__(self, file: IO[bytes], offset: int, patch: bytes) -> None:
        self._file, self._offset, self._patch = file, offset, patch

    def readinto(self, buffer: Any) -> int:
        view, start = memoryview(buffer).cast("B"), self._file.tell()
        data = self._file.read(len(view))
        view[: len(data)] = data
        for position, byte in enumerate(self._patch, self._offset - start):
            if 0 <= position < len(data):
                view[position] = byte
        return len(data)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def fileno(self) -> int:
        return self._file.fileno()  # Without it, Pillow reads a whole TIFF stack to decompress one page.

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def close(self) -> None:
        self._file.close()
        super().close()

    def __del__(self) -> None:
        """Unlike the base class, leaves the file open when the view is discarded."""


def patch_file(file: IO[bytes], offset: int, patch: bytes) -> IO[bytes]:
    """A view of `file`, positioned at its start, that has `patch` at `offset`. Closing the view closes `file`."""
    file.seek(0)
    return cast("IO[bytes]", _PatchedFile(file, offset, patch))
