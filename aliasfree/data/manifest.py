"""Parses and validates `dataset.json`."""

import json
import logging
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from aliasfree.data.base import Source
from aliasfree.data.errors import DECODE_ERRORS
from aliasfree.data.labels import Labels, index_class_names, is_number
from aliasfree.data.names import canonicalize_name, format_names, get_directory
from aliasfree.networks.config import MAX_LABEL_WIDTH
from dnnlib.errors import FormatError, UserError

MAX_MANIFEST_BYTES = 2 << 30
_MAX_CLASS_NUMBER = 10**15
_EXAMPLE = '{"labels": [["cats/1.png", 0], ...]}'
_CLASS_NAME, _CLASS_NUMBER = "a class name", "a class index"

log = logging.getLogger(__name__)


def read_manifest_labels(source: Source, manifests: list[str], names: list[str], literal: bool) -> Labels | None:
    """A label for each of `names`. Numbers are class indices, so there may be classes without images."""
    entries: dict[str, Any] = {}
    class_names = None
    try:
        for manifest_name in manifests:
            manifest = _parse_manifest(source, manifest_name)
            directory = canonicalize_name(get_directory(manifest_name))
            entries |= {directory + name: label for name, label in _index_entries(manifest["labels"]).items()}
            if manifest_name != manifests[0] and manifest.get("class_names") != class_names:
                raise FormatError(f'its "class_names" differ from those in {manifests[0]}. Use the same list in both.')
            class_names = manifest.get("class_names")
        return _build_labels(source, entries, class_names, names, literal) if entries else None
    except RecursionError:
        reason = f"it is nested too deeply. It should look like {_EXAMPLE}."
    except FormatError as error:
        reason = str(error)
    raise UserError(f"{source.path / manifest_name}: {reason}")


def _parse_manifest(source: Source, name: str) -> dict[str, Any]:
    def reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
            raise ValueError(f"the key {repeated[0]!r:.60} occurs twice")
        return dict(pairs)

    if source.get_file_size(name) > MAX_MANIFEST_BYTES:
        raise FormatError(f"it is larger than the limit of {MAX_MANIFEST_BYTES >> 30} GiB.")
    try:
        with source.open(name) as file:
            content = file.read()
    except DECODE_ERRORS as error:
        raise FormatError(f"it cannot be read ({error}). Restore it.") from None
    try:
        manifest = json.loads(content, object_pairs_hook=reject_duplicate_keys)
    except UnicodeDecodeError as error:
        raise FormatError(f"it is not UTF-8 text ({error.reason} at byte {error.start}). Save it as UTF-8.") from None
    except ValueError as error:
        raise FormatError(f"it is not valid JSON ({error}). It should look like {_EXAMPLE}.") from None
    if manifest is not None and not (isinstance(manifest, dict) and "labels" in manifest):
        raise FormatError(f'it has no "labels". It should look like {_EXAMPLE}.')
    return manifest or {"labels": None}


def _index_entries(entries: Any) -> dict[str, Any]:
    if not isinstance(entries, list):
        entries = entries.items() if isinstance(entries, dict) else [] if entries is None else [entries]
    by_name: dict[str, Any] = {}
    for entry in entries:
        if not (isinstance(entry, list | tuple) and len(entry) == 2 and isinstance(entry[0], str)):
            raise FormatError(
                f"{json.dumps(entry):.60} is not a file name with a label. It should look like {_EXAMPLE}."
            )
        name, label = entry
        is_nan = label != label  # `_convert_values` reports it.
        if by_name.setdefault(canonicalize_name(name), label) != label and not is_nan:
            raise FormatError(f"{name} has two different labels. Keep one.")
    return by_name


def _build_labels(source: Source, entries: dict[str, Any], class_names: Any, names: list[str], literal: bool) -> Labels:
    def get_key(name: str) -> str:
        """A TIFF page has its own entry or that of its file."""
        return key if (key := canonicalize_name(name)) in entries else canonicalize_name(source.get_filename(name))

    keys = list(map(get_key, names))
    if missing := [name for name, key in zip(names, keys, strict=True) if key not in entries]:
        remedy = "Label every image, or remove those without a label."
        if source.has_unknown_encoding(missing[0]):
            remedy = "The zip's names are not UTF-8. Convert the data set with `zip_encoding`, such as cp932."
        raise FormatError(f"it has no label for {format_names(missing)}. {remedy}")
    if unused := sorted(entries.keys() - set(keys) - source.contact_sheets):
        log.warning("dataset.json has labels for images that are not there: %s.", format_names(unused))
    values = [entries[key] for key in keys]
    labels = _convert_values(values, names, literal)
    if labels.values.ndim == 1 and (labels.width if literal else len(np.unique(labels.values))) > MAX_LABEL_WIDTH:
        raise FormatError(f"it has more than the limit of {MAX_LABEL_WIDTH:,} classes. Merge some.")
    if labels.class_names:
        return labels
    if class_names is not None:
        return _add_class_names(labels, class_names)
    if isinstance(values[0], str) and not literal:
        return index_class_names(list(map(str, labels.values.tolist())), numeric_order=True)
    return labels


def _convert_values(values: list[Any], names: list[str], literal: bool) -> Labels:
    """The first value sets the kind: a class index, a class name or a vector."""
    kinds = list(map(_get_kind, values))
    if _CLASS_NAME in kinds:  # A string of digits can be a name among names.
        kinds = [
            _CLASS_NAME if kind and isinstance(value, str) else kind for kind, value in zip(kinds, values, strict=True)
        ]
    for name, value, kind in zip(names, values, kinds, strict=True):
        if kind is None or kind != kinds[0]:
            expected = kinds[0] or "a non-negative integer, a class name or a list of numbers"
            raise FormatError(f"the label of {name} is {json.dumps(value):.60}, and should be {expected}.")
    if kinds[0] == _CLASS_NAME:
        return index_class_names([canonicalize_name(value.strip()) for value in values], numeric_order=not literal)
    if kinds[0] == _CLASS_NUMBER:
        indices = np.array([int(value.strip() if isinstance(value, str) else value) for value in values], np.int64)
        return Labels(indices, int(indices.max()) + 1)
    return Labels(np.array(values, np.float32), len(values[0]))


def _get_kind(value: Any) -> str | None:
    if isinstance(value, list):
        is_finite = all(isinstance(item, int | float) and abs(item) < 1e38 for item in value)
        return f"a list of {len(value)} numbers" if is_finite and 0 < len(value) <= MAX_LABEL_WIDTH else None
    if isinstance(value, str):
        return _CLASS_NUMBER if is_number(value.strip()) else _CLASS_NAME if value.strip() else None
    is_integer = isinstance(value, int | float) and 0 <= value < _MAX_CLASS_NUMBER and value == int(value)
    return _CLASS_NUMBER if is_integer else None


def _add_class_names(labels: Labels, names: Any) -> Labels:
    if not (isinstance(names, list) and all(isinstance(name, str) for name in names) and len(names) >= labels.width):
        raise FormatError(f'"class_names" must be a list with a name for each of the {labels.width} classes.')
    return replace(labels, class_names=tuple(canonicalize_name(name.strip()) for name in names[: labels.width]))
