"""Read the files of `torch.save`, in both formats, without `torch.load`.

The sequential format is five pickles (a magic number, a version, system information, the object, and its storages'
keys), then each storage as a 64-bit element count and little-endian data. It is also how a storage pickles itself, so
every `.pkl` checkpoint embeds it. The zip format has the object in `NAME/data.pkl` and a storage in `NAME/data/KEY`.
"""

import errno
import io
import math
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, TypeGuard

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from aliasfree.checkpoints.pickle_interpreter import Arguments, BoundedReader, Global, Interpreter, UnknownObject
from dnnlib.errors import FormatError

MAGIC_NUMBER, FORMAT_VERSION = 0x1950A86A20F9469CFC6C, 1001
MAX_DIMENSIONS, MAX_INDEX = 64, 1 << 48
MAX_NAME_LENGTH = 200  # Of a tensor in a TorchScript module, which also bounds its depth.

_STORAGE_DTYPES = {
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.BoolStorage": torch.bool,
    "torch.ByteStorage": torch.uint8,
    "torch.CharStorage": torch.int8,
    "torch.ComplexDoubleStorage": torch.complex128,
    "torch.ComplexFloatStorage": torch.complex64,
    "torch.DoubleStorage": torch.float64,
    "torch.FloatStorage": torch.float32,
    "torch.HalfStorage": torch.float16,
    "torch.IntStorage": torch.int32,
    "torch.LongStorage": torch.int64,
    "torch.ShortStorage": torch.int16,
    "torch.storage.UntypedStorage": torch.uint8,
}
# The dtypes without a storage class. A tensor names one, and its storage is untyped.
_UNTYPED_DTYPES = {
    str(dtype): dtype
    for dtype in (
        *(torch.uint16, torch.uint32, torch.uint64, torch.complex32),
        *(torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz, torch.float8_e8m0fnu),
    )
}


@dataclass(frozen=True, eq=False)
class Storage:
    data: Tensor  # Uint8, one-dimensional.
    dtype: torch.dtype


class TensorInterpreter(Interpreter):
    """Also builds dense tensors, on the CPU whichever device they were saved from. A parameter becomes a tensor."""

    def __init__(self, file_size: int) -> None:
        super().__init__(file_size)
        self.constructors |= {
            "torch._utils._rebuild_parameter": _build_parameter,
            "torch._utils._rebuild_parameter_with_state": _build_parameter,
            "torch._utils._rebuild_tensor": self._build_tensor,
            "torch._utils._rebuild_tensor_v2": self._build_tensor,
            "torch._utils._rebuild_tensor_v3": self._build_untyped_tensor,
        }

    def _build_untyped_tensor(self, arguments: Arguments) -> Tensor:
        match arguments:
            case (Storage(data), _, _, _, _, _, Global(path), *_) if path in _UNTYPED_DTYPES:
                return self._build_tensor((Storage(data, _UNTYPED_DTYPES[path]), *arguments[1:6], *arguments[7:8]))
        raise FormatError("a tensor has an unsupported dtype")

    def _build_tensor(self, arguments: Arguments) -> Tensor:
        match arguments:
            case (Storage(data, dtype), offset, tuple(shape), tuple(strides), *_) if (
                len(shape) == len(strides) <= MAX_DIMENSIONS
                and all(map(_is_index, (offset, *shape, *strides)))
                and math.prod(filter(None, shape)) < MAX_INDEX
            ):
                pass
            case _:
                raise FormatError("a tensor has an invalid storage, offset, shape or strides")
        self.reserve_bytes(math.prod(shape) * dtype.itemsize)  # Callers copy it, and a stride may be 0.
        if 0 in shape:
            return torch.empty(shape, dtype=dtype)
        end = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) + 1
        if end * dtype.itemsize > len(data) or data.storage_offset() % dtype.itemsize:
            raise FormatError("a tensor extends outside its storage")
        tensor = data[offset * dtype.itemsize : end * dtype.itemsize].view(dtype).as_strided(shape, strides)
        flags = arguments[6] if len(arguments) > 6 and isinstance(arguments[6], dict) else {}
        if flags.get("neg") is True:  # Not a copy, because the sequential format fills the storage later.
            tensor = torch._neg_view(tensor)
        return tensor.conj() if flags.get("conj") is True else tensor


class FileInterpreter(TensorInterpreter):
    """Allocates each storage at its first reference. The caller then fills `storages`."""

    def __init__(self, file_size: int) -> None:
        super().__init__(file_size)
        self.storages: dict[str, Storage] = {}

    def load_persistent(self, identifier: Any) -> Storage:
        match identifier:
            case ("storage", Global(path), str(key), _, count, *view) if path in _STORAGE_DTYPES and _is_index(count):
                dtype = _STORAGE_DTYPES[path]
            case _:
                raise FormatError("invalid or unsupported storage")
        if key not in self.storages:
            self.reserve_bytes(count * dtype.itemsize)
            self.storages[key] = Storage(torch.empty(count * dtype.itemsize, dtype=torch.uint8), dtype)
        data = self.storages[key].data
        if len(data) != count * dtype.itemsize:
            raise FormatError("a storage has two different sizes")
        match view:
            case [] | [None]:
                return Storage(data, dtype)
            case [(_, start, length)] if _is_index(start) and _is_index(length) and start + length <= count:
                return Storage(data[start * dtype.itemsize : (start + length) * dtype.itemsize], dtype)
        raise FormatError("invalid storage view")


def is_safetensors(header: bytes) -> bool:
    """`header` is at least the first 9 bytes of a file."""
    return header[5:9] == b"\0\0\0{" and not header.startswith(b"PK\3\4")


def is_sequential_format(header: bytes) -> bool:
    return header.startswith(b"\x80") and MAGIC_NUMBER.to_bytes(10, "little") in header[:32]


def check_zip(file: BinaryIO) -> None:
    """Raise `FormatError` if the central directory is invalid, or if an uncompressed member fails its CRC."""
    with _translate_zip_errors():
        archive = zipfile.ZipFile(file)
        remaining_bytes = file.seek(0, io.SEEK_END)  # Members may overlap.
        for member in archive.infolist():
            if member.compress_type == zipfile.ZIP_STORED and not member.flag_bits & 1:
                with archive.open(member) as stream:
                    while remaining_bytes > 0 and (chunk := stream.read(1 << 20)):
                        remaining_bytes -= len(chunk)


def is_tensor_dict(value: Any) -> TypeGuard[dict[str, Tensor]]:
    return isinstance(value, dict) and all(
        isinstance(key, str) and isinstance(item, Tensor) for key, item in value.items()
    )


def read_state_dict(path: Path) -> dict[str, Tensor]:
    """Read the named tensors of a safetensors, `torch.save` or TorchScript file, or raise `FormatError`."""
    with path.open("rb") as file:
        header = file.read(9)
        file.seek(0)
        if is_safetensors(header):
            try:
                return safetensors.torch.load_file(path)
            except SafetensorError as error:
                raise FormatError(f"{error!s:.100}") from error
        is_zip = header.startswith(b"PK")
        contents = read_zip_format(file, allow_torchscript=True) if is_zip else read_sequential_format(file)
    if isinstance(contents, UnknownObject) and contents.path.startswith("__torch__."):
        return _collect_script_tensors(contents)
    if not is_tensor_dict(contents):
        raise FormatError("expected a dict of tensors by name")
    return contents


def read_sequential_format(file: BinaryIO, interpreter_class: type[FileInterpreter] = FileInterpreter) -> Any:
    reader = BoundedReader(file)
    interpreter = interpreter_class(reader.count_remaining())
    for expected in (MAGIC_NUMBER, FORMAT_VERSION):
        if not isinstance(actual := interpreter.load_pickle(reader), int) or actual != expected:
            raise FormatError("no torch.save header")
    _, contents, keys = (interpreter.load_pickle(reader) for _ in range(3))
    valid_keys = isinstance(keys, list) and all(isinstance(key, str) for key in keys)
    if not valid_keys or sorted(keys) != sorted(interpreter.storages):
        raise FormatError("the list of storages does not match the tensors")
    for key in keys:
        storage = interpreter.storages[key]
        if reader.count_remaining() < 8 + len(storage.data):
            raise FormatError("unexpected end of file")
        if int.from_bytes(file.read(8), "little") * storage.dtype.itemsize != len(storage.data):
            raise FormatError("a storage has two different sizes")
        _fill_storage(storage, file.read(len(storage.data)))
    return contents


def read_zip_format(
    file: BinaryIO, interpreter_class: type[FileInterpreter] = FileInterpreter, *, allow_torchscript: bool = False
) -> Any:
    """A TorchScript file gives its module's attributes. Its code is never read."""
    interpreter = interpreter_class(BoundedReader(file).count_remaining())
    with _translate_zip_errors():
        archive = zipfile.ZipFile(file)
    members = {member.filename.partition("/")[2]: member for member in archive.infolist()}

    def read_member(name: str) -> bytes:
        member = members.get(name)
        if member is None or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise FormatError(f"the zip has no readable member {name!r:.40}")
        interpreter.reserve_bytes(member.file_size)
        with _translate_zip_errors(), archive.open(member) as stream:
            return stream.read(member.file_size)

    if "constants.pkl" in members and not allow_torchscript:
        raise FormatError("it is a TorchScript program, which is never run")
    if "byteorder" in members and read_member("byteorder") != b"little":
        raise FormatError("the byte order is not little-endian")
    contents = interpreter.load_pickle(BoundedReader(io.BytesIO(read_member("data.pkl"))))
    for key, storage in interpreter.storages.items():
        _fill_storage(storage, read_member(f"data/{key}"))
    return contents


def _collect_script_tensors(module: UnknownObject) -> dict[str, Tensor]:
    """The tensors of a TorchScript module, with the names and in the order of its attributes."""
    tensors: dict[str, Tensor] = {}
    pending: list[tuple[str, Any]] = [("", module)]
    visited_ids: set[int] = set()
    while pending:
        path, value = pending.pop()
        if isinstance(value, Tensor):
            tensors[path[1:]] = value
        elif isinstance(value, UnknownObject) and isinstance(value.state, dict):
            if id(value.state) in visited_ids:
                raise FormatError("a module occurs twice")
            visited_ids.add(id(value.state))
            for name, child in reversed(value.state.items()):
                if not isinstance(name, str) or len(path) + len(name) > MAX_NAME_LENGTH:
                    raise FormatError("a module's attribute has an invalid name")
                pending.append((f"{path}.{name}", child))
    return tensors


@contextmanager
def _translate_zip_errors() -> Iterator[None]:
    """For `zipfile` calls only. RuntimeError is its error for the encryption flag, and EINVAL for a negative offset."""
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, struct.error, EOFError, ValueError, OverflowError, RuntimeError) as error:
        raise FormatError(f"invalid zip: {error!s:.60}") from error
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        raise FormatError("invalid zip: an offset is outside the file") from error


def _fill_storage(storage: Storage, data: bytes) -> None:
    if len(data) != len(storage.data):
        raise FormatError(f"a storage has {len(data)} bytes, expected {len(storage.data)}")
    storage.data.numpy().data[:] = data


def _build_parameter(arguments: Arguments) -> Any:
    if not arguments:
        raise FormatError("a parameter has no data")
    return arguments[0]


def _is_index(value: Any) -> bool:
    return type(value) is int and 0 <= value < MAX_INDEX
