"""Remove directories and credentials from the metadata of files that users publish."""

from pathlib import PureWindowsPath
from typing import Any

from aliasfree.checkpoints.snapshot import Provenance
from dnnlib.urls import is_http_url, redact_url


def redact_provenance(provenance: Provenance) -> Provenance:
    """Reduce each path to its base name. A class name may contain a separator, so only absolute ones are reduced."""
    values = _redact_paths(provenance.model_dump(mode="json"))
    values["class_names"] = [
        _redact_path(name) if PureWindowsPath(name).root and PureWindowsPath(name).name else name
        for name in provenance.class_names
    ]
    return Provenance.model_validate(values)


def _redact_paths(value: Any) -> Any:
    """Reduce every string in the JSON value `value` that contains a separator to its base name."""
    if isinstance(value, dict):
        return {_redact_paths(key): _redact_paths(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_redact_paths(item) for item in value]
    return _redact_path(value) if isinstance(value, str) else value


def _redact_path(text: str) -> str:
    if is_http_url(text) or text.startswith("hf://"):
        return redact_url(text)
    return redact_url(text).replace("\\", "/").rstrip("/").rpartition("/")[2]
