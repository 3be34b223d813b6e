"""The interface that directories and archives share: a list of named images."""

import hashlib
import logging
import time
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING

from aliasfree.data import tiff_pages
from aliasfree.data.errors import DECODE_ERRORS, DataUnavailableError, is_io_error
from aliasfree.data.intensity import IntensityRanges
from aliasfree.data.names import check_file_count, format_names, is_manifest, is_unsupported_image, partition_images
from dnnlib.errors import UserError

if TYPE_CHECKING:
    from aliasfree.data.decoding import Header

DECODER_VERSION = 2  # Increment when a file decodes or converts to other pixels. It is part of the cache keys.
RETRY_DELAYS = (0.1, 0.5, 1.5)  # Seconds before each new attempt after an I/O error.

type Checksum = tuple[int, int]  # Size and CRC-32.

log = logging.getLogger(__name__)


class Source(ABC):
    """`names` are the images, sorted, as relative paths with forward slashes. A TIFF page is `stack.tif#00001`."""

    common_header: "Header | None" = None  # If the source knows it for all images, without reading them.
    lists_checksums = False  # Whether `get_file_checksum` reads no file.

    def __init__(self, path: Path, filenames: Iterable[str]) -> None:
        images, others = partition_images(sorted(filenames))
        if unsupported := list(filter(is_unsupported_image, others)):
            log.warning("Skipping files in unsupported formats: %s. Export PNG or TIFF.", format_names(unsupported))
        self.path = path
        self.manifests = list(filter(is_manifest, others))
        self.file_checksums: dict[str, Checksum] = {}
        self.contact_sheets: set[str] = set()  # Set by `read_headers`.
        self.intensity_ranges: IntensityRanges = {}  # Set by `read_headers`.
        self._pages: dict[str, tuple[str, int]] = {}
        self.names = self._expand_stacks(images)
        if not self.names:
            raise UserError(f"{path} holds no images. Give a directory, zip or tar of PNG, JPEG or other image files.")

    @abstractmethod
    def open_file(self, filename: str) -> IO[bytes]: ...

    @abstractmethod
    def get_file_size(self, filename: str) -> int:
        """The uncompressed size when the source was opened."""

    @abstractmethod
    def list_versions(self, names: Sequence[str]) -> Sequence[tuple[int, ...]]:
        """Metadata that changes with the contents of the files that hold `names`. Each ends with a ctime in ns."""

    @abstractmethod
    def is_unchanged(self, filename: str) -> bool:
        """Whether the file has the contents that it had when the source was opened. May raise `OSError`."""

    def has_unknown_encoding(self, name: str) -> bool:
        """Whether `name` was decoded with a code page that may be the wrong one."""
        return False

    def get_filename(self, name: str) -> str:
        return self._pages[name][0] if name in self._pages else name

    def list_filenames(self, names: Sequence[str]) -> Sequence[str]:
        """The files that hold `names`, each once."""
        return list(dict.fromkeys(map(self.get_filename, names))) if self._pages else names

    def open(self, name: str) -> IO[bytes]:
        file = self.open_file(self.get_filename(name))
        return tiff_pages.open_page(file, self._pages[name][1]) if name in self._pages else file

    def read_verified[Result](self, name: str, read: Callable[[], Result], *, first_access: bool = False) -> Result:
        """Call `read`, and raise `DataUnavailableError` if the file has changed or gives repeated I/O errors.

        On `first_access`, a dangling link or a denied permission is a property of the file and not an outage.
        """
        filename = self.get_filename(name)
        for delay in (*RETRY_DELAYS, None):
            try:
                try:
                    return read()
                finally:
                    if not self.is_unchanged(filename):
                        raise self._make_unavailable_error(name, "it has changed since the data set was opened")
            except Exception as error:
                cause = error if isinstance(error, OSError) else error.__cause__
                if isinstance(error, UserError) or not (isinstance(cause, OSError) and is_io_error(cause)):
                    raise
                if first_access and (isinstance(cause, PermissionError) or not self.get_file_size(filename)):
                    raise
                if delay is None:
                    raise self._make_unavailable_error(name, str(cause.strerror)) from error
                time.sleep(delay)
        raise AssertionError

    def get_file_checksum(self, filename: str) -> Checksum:
        """The same in any copy of the file."""
        if filename not in self.file_checksums:
            self.file_checksums[filename] = self.read_verified(filename, lambda: self.compute_file_checksum(filename))
        return self.file_checksums[filename]

    def compute_file_checksum(self, filename: str) -> Checksum:
        crc = 0
        with self.open_file(filename) as file:
            while chunk := file.read(1 << 22):
                crc = zlib.crc32(chunk, crc)
            return file.tell(), crc

    def get_content_id(self, name: str) -> tuple[int, ...]:
        """The file's checksum, and the offset of the page if it has several."""
        if page := self._pages.get(name):
            return (*self.get_file_checksum(page[0]), page[1])
        return self.get_file_checksum(name)

    def get_pixel_checksum(self, name: str) -> Checksum:
        """Identifies the decoded pixels: it also depends on the decoder version and the intensity ranges."""
        content_id = self.get_content_id(name)
        description = repr((content_id, DECODER_VERSION, sorted(self.intensity_ranges.items())))
        return content_id[0], int.from_bytes(hashlib.sha256(description.encode()).digest()[:7])

    def _make_unavailable_error(self, name: str, reason: str) -> DataUnavailableError:
        return DataUnavailableError(f"Cannot read {name} in {self.path} any more: {reason}. Restore the data.")

    def _expand_stacks(self, filenames: list[str]) -> list[str]:
        names: list[str] = []
        for filename in filenames:
            if filename.lower().endswith((".tif", ".tiff")):
                names += self._list_pages(filename)
            else:
                names.append(filename)
        return names

    def _list_pages(self, filename: str) -> Iterator[str]:
        offsets = self._list_page_offsets(filename)
        if len(offsets) < 2:
            yield filename
            return
        check_file_count(self.path, len(self._pages) + len(offsets))
        for number, offset in enumerate(offsets, 1):
            self._pages[name := f"{filename}#{number:05d}"] = filename, offset
            yield name

    def _list_page_offsets(self, filename: str) -> list[int]:
        def read() -> list[int]:
            with self.open_file(filename) as file:
                return tiff_pages.list_page_offsets(file, filename)

        try:
            return self.read_verified(filename, read, first_access=True)
        except UserError:
            raise
        except DECODE_ERRORS:
            return []  # `read_headers` reports the cause.
