"""Chooses the images of a source that form a data set."""

import logging

import numpy as np

from aliasfree.data import decoding
from aliasfree.data.base import Source
from aliasfree.data.decoding import Header
from aliasfree.data.errors import UnreadableImage
from aliasfree.data.labels import Labels
from dnnlib.errors import UserError

log = logging.getLogger(__name__)


def drop_unreadable_classes(
    source: Source, headers: dict[int, Header], labels: Labels
) -> tuple[dict[int, Header], Labels]:
    """Decode one image of each class, and remove the classes in which none decodes. `labels` follows `headers`."""
    if labels.values.ndim == 2:
        return headers, labels
    readable_classes: set[int] = set()
    errors: list[tuple[int, UnreadableImage]] = []
    for index, label in zip(headers, labels.values.tolist(), strict=True):
        if label not in readable_classes:
            try:
                decoding.read_image(source, source.names[index], lambda image: image.load())
                readable_classes.add(label)
            except UnreadableImage as error:
                errors.append((label, error))
    if len(readable_classes) == labels.width:
        return headers, labels
    for label, cause in errors:
        if label not in readable_classes:
            log.warning("Skipping %s.", cause)
    if not readable_classes:
        raise UserError(f"None of the images in {source.path} can be read. Check that the files are complete.")
    rows = np.flatnonzero(np.isin(labels.values, list(readable_classes))).tolist()
    items = list(headers.items())
    return dict(items[row] for row in rows), labels.select_subset(rows).drop_empty_classes()


def sample_images(
    headers: dict[int, Header], labels: Labels | None, image_count: int
) -> tuple[dict[int, Header], Labels | None]:
    """A fixed random sample, in order: one image of each class, and the rest in proportion to the class sizes."""
    classes = labels.values if labels and labels.values.ndim == 1 else np.zeros(len(headers), int)
    shuffled = np.random.RandomState(0).permutation(len(headers))  # NumPy keeps this generator's stream fixed.
    grouped = shuffled[np.argsort(classes[shuffled], kind="stable")]
    class_sizes = np.bincount(classes)
    ranks = np.arange(len(grouped)) - (class_sizes.cumsum() - class_sizes)[classes[grouped]]
    priorities = ranks / class_sizes[classes[grouped]]
    rows = sorted(grouped[np.lexsort((np.argsort(shuffled)[grouped], priorities))[:image_count]].tolist())
    items = list(headers.items())
    return dict(items[row] for row in rows), labels and labels.select_subset(rows).drop_empty_classes()
