"""Distinguish a truncated or damaged file from a complete one, whether or not its format is supported."""

import re
from collections import deque
from pathlib import Path

from safetensors import SafetensorError, safe_open

from aliasfree.checkpoints import torch_format
from aliasfree.checkpoints.pickle_interpreter import BoundedReader, read_opcodes
from dnnlib.errors import FormatError

HEADER_BYTES = 512

_OTHER_FORMATS = {
    rb"\x1f\x8b\x08|BZh[1-9]|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!|.{257}ustar": "an archive. Unpack it",
    rb"\x89HDF": "an HDF5 file, as Keras writes",
    rb"\x93NUMPY": "a NumPy array, such as latents",
    rb"GGUF": "a GGUF model",
    rb"\x08[\x01-\x1f][\x12\x3a]": "an ONNX graph",
}
_UNKNOWN_FORMAT = "not a checkpoint"


def describe_format(header: bytes) -> str:
    return next(
        (kind for pattern, kind in _OTHER_FORMATS.items() if re.match(pattern, header, re.DOTALL)), _UNKNOWN_FORMAT
    )


def check_integrity(path: Path) -> None:
    """Raise `FormatError` unless `path` is a well-formed safetensors file, zip or pickle, or of a known format."""
    with path.open("rb") as file:
        header = file.read(HEADER_BYTES)
        file.seek(0)
        try:
            if torch_format.is_safetensors(header):
                with safe_open(path, "pt"):
                    return
            if header.startswith(b"PK"):
                return torch_format.check_zip(file)
            if header.startswith(b"\x80"):
                if torch_format.is_sequential_format(header):
                    torch_format.read_sequential_format(file)
                else:
                    deque(read_opcodes(BoundedReader(file)), maxlen=0)
                return
        except (FormatError, SafetensorError) as error:
            raise FormatError(f"it is truncated or damaged ({error!s:.100})") from error
    if header.startswith(b"version https://git-lfs"):
        raise FormatError("it is a Git LFS pointer, which `git lfs pull` replaces with the file")
    if describe_format(header) == _UNKNOWN_FORMAT:
        raise FormatError("it is not a checkpoint" if header else "it is empty")
