"""CIFAR-10 and MNIST, in the files in which they are published."""

import gzip
import io
import json
import struct
import tarfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image

from aliasfree.checkpoints.unpickle import unpickle
from aliasfree.data.archive import check_expansion
from aliasfree.data.base import Source
from aliasfree.data.directory import FileStatus
from aliasfree.data.errors import DECODE_ERRORS
from aliasfree.data.names import MANIFEST
from dnnlib.errors import UserError

MAX_BYTES = 2 << 30  # Of one unpacked file.
CIFAR_CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")


class ArraySource(Source):
    """Images in memory, `[count, height, width]` or `[count, height, width, 3]`, exposed as PPM files."""

    def __init__(self, path: Path, images: np.ndarray, labels: list[int], class_names: tuple[str, ...] | None) -> None:
        self._images, self._status = images, FileStatus.from_stat(path.stat())
        names = [f"{index:08d}.ppm" for index in range(len(images))]
        self._manifest = json.dumps({"labels": list(zip(names, labels, strict=True)), "class_names": class_names})
        super().__init__(path, [*names, MANIFEST])

    def open_file(self, filename: str) -> IO[bytes]:
        if filename == MANIFEST:
            return io.BytesIO(self._manifest.encode())
        file = io.BytesIO()
        Image.fromarray(self._images[int(filename[:8])]).save(file, "PPM")
        file.seek(0)
        return file

    def get_file_size(self, filename: str) -> int:
        return 0  # The value in `compute_v2_key`.

    def list_versions(self, names: Sequence[str]) -> Sequence[tuple[int, ...]]:
        return [self._status]

    def is_unchanged(self, filename: str) -> bool:
        return True


def open_standard_dataset(path: Path) -> Source | None:
    """Return None unless the name of `path` is that of CIFAR-10's or MNIST's file."""
    read = next((read for pattern, read in _READERS.items() if path.match(pattern)), None)
    if read is None or not path.is_file():
        return None
    try:
        return read(path)
    except DECODE_ERRORS as error:
        raise UserError(f"Cannot read {path}: {str(error).rstrip('.')}. Download it again.") from error


def _read_cifar(path: Path) -> Source:
    """The training batches, which are pickles, and are read without running them."""
    batches = {}
    with tarfile.open(path) as archive:
        for member in archive:
            check_expansion(path, path.stat().st_size, member.offset_data + member.size)
            if Path(member.name).name.startswith("data_batch_") and (file := archive.extractfile(member)):
                batch = unpickle(io.BytesIO(_read_bounded(file)))
                batches[member.name] = {key if isinstance(key, str) else key.decode(): batch[key] for key in batch}
    ordered = [batches[name] for name in sorted(batches)]
    planes = np.frombuffer(b"".join(batch["data"].get_bytes() for batch in ordered), np.uint8).reshape(-1, 3, 32, 32)
    labels = [int(label) for batch in ordered for label in batch["labels"]]
    return ArraySource(path, planes.transpose(0, 2, 3, 1), labels, CIFAR_CLASSES)


def _read_mnist(path: Path) -> Source:
    """Padded with black from 28x28 to 32x32."""
    label_path = path.with_name(path.name.replace("images-idx3", "labels-idx1"))
    if not label_path.exists():
        raise ValueError(f"its labels, {label_path.name}, are not beside it")
    with gzip.open(path) as image_file, gzip.open(label_path) as label_file:
        data, labels = _read_bounded(image_file), list(_read_bounded(label_file)[8:])
    images = np.frombuffer(data, np.uint8, offset=16).reshape(*struct.unpack(">3I", data[4:16]))
    return ArraySource(path, np.pad(images, ((0, 0), (2, 2), (2, 2))), labels, None)


def _read_bounded(file: IO[bytes] | gzip.GzipFile) -> bytes:
    if len(data := file.read(MAX_BYTES + 1)) > MAX_BYTES:
        raise ValueError(f"it unpacks to more than the limit of {MAX_BYTES >> 30} GiB")
    return data


_READERS = {"cifar-10-python*": _read_cifar, "*images-idx3-ubyte*": _read_mnist}
