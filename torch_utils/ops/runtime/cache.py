"""The kernels' source files, and the disk cache of their builds."""

import hashlib
from collections import deque
from collections.abc import Callable
from pathlib import Path

from dnnlib.cache import load_entry
from dnnlib.cache_entries import CHECKSUM, Lease, get_sidecar_path
from dnnlib.errors import FormatError
from dnnlib.files import check_sha256, get_cache_directory

# A kernel needs its file only until it is loaded, and each lease holds a file descriptor.
_recent_leases: deque[Lease] = deque(maxlen=16)


def read_source(name: str) -> bytes:
    """Returns the source file `name` of any op. File names are unique, because a build has one include directory."""
    return next(Path(__file__).parent.parent.glob(f"*/{name}")).read_bytes()


def get_cached_build(cache_key: object, suffix: str, build: Callable[[Path], bytes]) -> Path:
    """Return the file with the result of `build(temporary_directory)`, which `repr(cache_key)` must determine.

    A file that fails its checksum is rebuilt, because loading a truncated library raises SIGBUS.
    """
    path = get_cache_directory("kernels") / (hashlib.sha256(repr(cache_key).encode()).hexdigest()[:32] + suffix)
    checksum_path = get_sidecar_path(path, CHECKSUM)

    def check_file(path: Path) -> Path:
        check_sha256(path, checksum_path.read_text("latin1") if checksum_path.exists() else "")
        return path

    def build_file(temporary: Path) -> None:
        temporary.write_bytes(data := build(temporary.parent))
        checksum_path.write_text(hashlib.sha256(data).hexdigest())

    _recent_leases.append(Lease(path))
    try:
        return load_entry(path, check_file, build_file)
    except FormatError as error:
        raise OSError(f"{path} changed after it was built: {error}") from error
