"""Digests that identify the data of a training run."""

import hashlib

from aliasfree.data.dataset import Dataset
from aliasfree.data.names import canonicalize_name
from aliasfree.data.scan_cache import list_content_ids


def compute_content_key(dataset: Dataset) -> str:
    """Digest of the original images' contents in order, the labels, the size and the channel count."""
    original = dataset.unconverted or dataset
    digest = hashlib.sha256(repr((dataset.size, dataset.channels, dataset.c_dim, len(original))).encode())
    digest.update("".join(map(repr, list_content_ids(original.source, original.names))).encode())
    digest.update(original.labels.values.astype("<f8").tobytes() if original.labels else b"")
    return digest.hexdigest()[:32]


def compute_v2_key(dataset: Dataset) -> str:
    """Digest of the file names, file sizes and labels. Released training states store it, so it must not change."""
    origin, listing = dataset.origin, hashlib.sha256()
    for name in origin.names:
        listing.update(ascii((canonicalize_name(name), (origin.get_file_size(origin.get_filename(name)),))).encode())
    labels = dataset.labels.values.tobytes() if dataset.labels else b""
    shape = repr((len(dataset), dataset.size, dataset.channels))
    return hashlib.sha256((listing.hexdigest()[:32] + shape).encode() + labels).hexdigest()[:16]
