"""Numbers a source's classes as a trained network does."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from aliasfree.data.base import Source
from aliasfree.data.label_discovery import read_labels, require_labels
from aliasfree.data.labels import Labels, is_number
from aliasfree.data.names import canonicalize_name, format_names
from dnnlib.errors import UserError


def read_aligned_labels(source: Source, indices: list[int], c_dim: int, class_names: Sequence[str]) -> Labels:
    """Labels of width `c_dim` for the images at `indices`: matched by name if the network has `class_names`."""
    network_names = tuple(map(canonicalize_name, class_names))
    for literal in (False, True):  # A released version may have trained the network on the literal labels.
        with suppress(UserError):
            labels = read_labels(source, indices, literal=literal)
            if labels and (aligned := align_labels(labels, c_dim, network_names)):
                return aligned
    labels = require_labels(source, indices)
    actual = f"{labels.width} classes" if labels.values.ndim == 1 else f"label vectors of {labels.width} numbers"
    names = f": {format_names(labels.class_names)} against {format_names(network_names)}"
    details = names if labels.class_names and network_names else ""
    raise UserError(f"{source.path} has {actual} and the network {c_dim}{details}. Give the network's own data set.")


def align_labels(labels: Labels, c_dim: int, network_names: tuple[str, ...]) -> Labels | None:
    if labels.values.ndim == 2 or (network_names and labels.class_names == network_names):
        return labels if labels.width == c_dim else None
    names = labels.class_names or tuple(map(str, range(labels.width)))
    if network_names:
        indices = {name: index for index, name in enumerate(network_names)}
        if all(name in indices for name in names):
            return Labels(np.array([indices[name] for name in names])[labels.values], c_dim, network_names)
        is_positional = not labels.class_names and not all(map(is_number, network_names))
        return Labels(labels.values, c_dim, network_names) if is_positional and labels.width == c_dim else None
    if all(map(is_number, names)) and max(map(int, names)) + 1 == c_dim:
        return Labels(np.array(list(map(int, names)))[labels.values], c_dim)
    return labels if labels.width == c_dim else None
