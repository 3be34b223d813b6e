"""Class indices or vectors, one for each image."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

MAX_PRINTED_CLASSES = 20
_MAX_DIGITS = 15


@dataclass(frozen=True, eq=False)
class Labels:
    values: np.ndarray  # A class index, or a vector, for each image.
    width: int
    class_names: tuple[str, ...] = ()

    def get_vectors(self, indices: np.ndarray) -> np.ndarray:
        """Float32 `[len(indices), width]`: what the networks take as `c`."""
        values = self.values[indices]
        return (values if values.ndim == 2 else values[:, None] == np.arange(self.width)).astype(np.float32)

    def select_subset(self, indices: Sequence[int]) -> "Labels":
        return replace(self, values=self.values[list(indices)])

    def drop_empty_classes(self) -> "Labels":
        """Renumber the classes that have images. If there were no names, the old indices become the names."""
        if self.values.ndim == 2:
            return self
        classes, values = np.unique(self.values, return_inverse=True)
        if len(classes) == self.width:
            return self
        names = (self.class_names[index] if self.class_names else str(index) for index in classes.tolist())
        return Labels(values, len(classes), tuple(names))


def is_number(name: str) -> bool:
    return name.isdecimal() and len(name) <= _MAX_DIGITS


def index_class_names(names: Sequence[str], *, numeric_order: bool) -> Labels:
    """Labels from each image's class name. With `numeric_order`, names that are all numbers sort by value."""
    class_names = sorted(set(names))
    if numeric_order and all(map(is_number, class_names)):
        class_names.sort(key=int)
    indices = {name: index for index, name in enumerate(class_names)}
    return Labels(np.array([indices[name] for name in names], np.int64), len(class_names), tuple(class_names))


def format_class_counts(labels: Labels) -> str:
    """For example `2 classes: cat (120), dog (80)`."""
    if labels.values.ndim == 2:
        return f"label vectors of {labels.width} numbers"
    counts = np.bincount(labels.values, minlength=labels.width)
    classes = np.flatnonzero(counts)
    printed, omitted = classes[:MAX_PRINTED_CLASSES], counts[classes[MAX_PRINTED_CLASSES:]]
    entries = [f"{labels.class_names[index] if labels.class_names else index} ({counts[index]})" for index in printed]
    suffix = f", and {len(omitted)} more ({omitted.min()} to {omitted.max()} each)" if len(omitted) else ""
    return f"{len(classes)} {'class' if len(classes) == 1 else 'classes'}: {', '.join(entries)}{suffix}"
