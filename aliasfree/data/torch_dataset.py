"""A `torch.utils.data.Dataset` as a data set. Nothing is converted, so its random transforms apply at every read."""

import io
import logging
import threading
import zlib
from collections.abc import Sequence, Sized
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import Image

from aliasfree.data import decoding, resizing
from aliasfree.data.base import Checksum, Source
from aliasfree.data.dataset import Dataset
from aliasfree.data.decoding import Header
from aliasfree.data.errors import DataUnavailableError
from aliasfree.data.headers import choose_channel_count
from aliasfree.data.preparation import choose_size
from aliasfree.data.torch_items import Range, TorchDataset, build_labels, choose_value_range, read_item
from aliasfree.networks.sizes import Size, check_size
from dnnlib.console import track_progress
from dnnlib.errors import UserError
from dnnlib.parallel import get_core_count
from torch_utils.workers import map_in_processes

SCAN_CHUNK = 64

log = logging.getLogger(__name__)
_read_lock = threading.Lock()  # Reading swaps the state of the global random generators.


class _ItemInfo(NamedTuple):
    header: Header
    label: Any
    minimum: float
    maximum: float
    is_float: bool
    checksum: Checksum


class TorchSource(Source):
    """Item i is called `i.png`. As a file, it is what the seed i gives."""

    def __init__(self, items: TorchDataset, infos: list[_ItemInfo]) -> None:
        super().__init__(Path(type(items).__name__), (f"{index:09d}.png" for index in range(len(infos))))
        self._items = items
        self.file_checksums = {name: info.checksum for name, info in zip(self.names, infos, strict=True)}
        minimum, maximum = np.min([info.minimum for info in infos]), np.max([info.maximum for info in infos])
        self._range: Range = choose_value_range(minimum, maximum, any(info.is_float for info in infos))
        repeated = _scan_items(items, range(min(len(infos), SCAN_CHUNK)))
        self._is_reproducible = all(new.checksum == old.checksum for new, old in zip(repeated, infos, strict=False))
        if not self._is_reproducible:
            log.warning("`data` has a random generator of its own, so a resumed run differs from an unbroken one.")

    def read_image(self, index: int, seed: int) -> Image.Image:
        with _read_lock:
            array = read_item(self._items, index, seed)[0]
        if array.dtype != np.uint8:
            low, high = self._range
            array = ((array.astype(np.float32) - low) * (255 / (high - low))).round().clip(0, 255).astype(np.uint8)
        return Image.fromarray(array[..., 0] if array.shape[2] == 1 else array)

    def get_content_id(self, name: str) -> tuple[int, ...]:
        """Items that differ between equally seeded reads leave only their count and labels to identify a run's data."""
        return self.file_checksums[name] if self._is_reproducible else ()

    def get_pixel_checksum(self, name: str) -> Checksum:
        return self.file_checksums[name][0], zlib.crc32(repr((self.file_checksums[name], self._range)).encode())

    def open_file(self, filename: str) -> IO[bytes]:
        file, index = io.BytesIO(), int(Path(filename).stem)
        self.read_image(index, index).save(file, "PNG", compress_level=0)
        return io.BytesIO(file.getvalue())

    def get_file_size(self, filename: str) -> int:
        return self.file_checksums[filename][0]

    def list_versions(self, names: Sequence[str]) -> Sequence[tuple[int, ...]]:
        return [(*self.file_checksums[name], 0) for name in names]

    def is_unchanged(self, filename: str) -> bool:
        return True


@dataclass
class TorchBackedDataset(Dataset):
    source: TorchSource

    def try_read(self, index: int, mirrored: bool = False) -> np.ndarray:
        return self.read_with_seed(index, mirrored, index)

    def read_with_seed(self, index: int, mirrored: bool, seed: int) -> np.ndarray:
        try:
            image = self.source.read_image(index, seed)
        except OSError as error:
            raise DataUnavailableError(f"Cannot read item {index} of `data` any more: {error}. Restore it.") from error
        if (image.height, image.width) == self.size:
            image = decoding.decode_image(image, self.channels)
        else:
            image = resizing.resize_image(image, self.size, "center-crop", self.channels)
        return decoding.to_array(image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if mirrored else image)


def open_torch_dataset(
    items: TorchDataset,
    *,
    size: Size | None = None,
    fallback_size: Size | None = None,
    labeled: bool = False,
    keep_alpha: bool | None = None,
) -> TorchBackedDataset:
    """Reads every item once, for its size, range, label and checksum."""
    if not (isinstance(items, Sized) and hasattr(items, "__getitem__") and len(items)):
        raise UserError(f"`data` is a {type(items).__name__}. Give a path, or an indexable data set that is not empty.")
    chunks = [range(len(items))[start : start + SCAN_CHUNK] for start in range(0, len(items), SCAN_CHUNK)]
    scanned = map_in_processes(partial(_scan_items, items), chunks, min(get_core_count(), len(chunks) // 4, 16))
    with closing(scanned):
        infos = [info for chunk in track_progress(scanned, "Checking the images", len(chunks)) for info in chunk]
    source, headers = TorchSource(items, infos), {index: info.header for index, info in enumerate(infos)}
    labels = build_labels(items, [info.label for info in infos]) if labeled else None
    keep_alpha = all(info.header.alpha for info in infos) if keep_alpha is None else keep_alpha
    size = check_size(size or choose_size(headers, fallback_size))
    return TorchBackedDataset(source, source, source.names, size, choose_channel_count(headers, keep_alpha), labels)


def _scan_items(items: TorchDataset, indices: range) -> list[_ItemInfo]:
    infos = []
    for index in indices:
        array, label = read_item(items, index, index)
        header = Header((array.shape[0], array.shape[1]), array.shape[2] == 1, array.shape[2] == 4)
        checksum = array.nbytes, zlib.crc32(np.ascontiguousarray(array))
        infos.append(
            _ItemInfo(header, label, float(array.min()), float(array.max()), array.dtype.kind == "f", checksum)
        )
    return infos
