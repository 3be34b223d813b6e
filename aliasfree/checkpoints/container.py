"""Safetensors files with a versioned JSON header, as docs/formats.md describes them."""

import json
from collections.abc import Mapping, ValuesView
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from dnnlib.errors import FormatError, UserError
from dnnlib.files import atomic_path

KEY = "aliasfree"
MAX_HEADER_DEPTH = 32  # Copying and validating a header are recursive.


def write_container(
    path: Path, kind: str, version: int, header: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> None:
    metadata = {KEY: json.dumps({"format": kind, "version": version, **header})}
    host_tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with atomic_path(path) as temporary:
        temporary.touch()
        mode = temporary.stat().st_mode  # safetensors creates its files with mode 0600, ignoring the umask.
        try:
            safetensors.torch.save_file(host_tensors, temporary, metadata)
        except SafetensorError as error:
            raise OSError(f"Cannot write {path}: {error}") from error
        temporary.chmod(mode)


def read_container(path: Path, kind: str, version: int) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The header and the tensors, which map the file: copy those that must outlive a change to it."""
    try:
        with safe_open(path, "pt") as file:
            header = _parse_header((file.metadata() or {}).get(KEY, "null"))
            _check_header(header, kind, version)
            return header, {name: file.get_tensor(name) for name in file.offset_keys()}
    except (SafetensorError, FormatError) as error:
        raise UserError(f"it is truncated or damaged ({error}). Copy or download it again") from error


def has_header(path: Path) -> bool:
    """Whether a safetensors file is ours. A damaged one counts as ours, so that `read_container` reports it."""
    with suppress(SafetensorError), safe_open(path, "pt") as file:
        return KEY in (file.metadata() or {})
    return True


def select_prefix(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """The tensors called `prefix.NAME`, by NAME."""
    return {key.removeprefix(f"{prefix}."): tensor for key, tensor in tensors.items() if key.startswith(f"{prefix}.")}


def flatten_state(sections: Mapping[str, Mapping[str, Tensor]]) -> dict[str, Tensor]:
    return {f"{prefix}.{key}": tensor for prefix, tensors in sections.items() for key, tensor in tensors.items()}


def _parse_header(text: str) -> Any:
    try:
        header = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"invalid JSON: {error!s:.60}") from error
    values = [header]
    for _ in range(MAX_HEADER_DEPTH):
        containers = (value.values() if isinstance(value, dict) else value for value in values)
        values = [item for items in containers if isinstance(items, list | ValuesView) for item in items]
    if values:
        raise FormatError(f"the header is nested over {MAX_HEADER_DEPTH} levels deep")
    return header


def _check_header(header: Any, kind: str, version: int) -> None:
    if not isinstance(header, dict):
        raise UserError(f"it is a safetensors file from another program, not an aliasfree {kind}")
    if header.get("format") != kind:
        raise UserError(f"it is a {header.get('format')}, not a {kind}")
    if header.get("version") not in range(1, version + 1):
        raise UserError(f"it has format version {header.get('version')}, and {version} is known. Upgrade aliasfree")
