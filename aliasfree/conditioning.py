"""Converts a class name, a class index or a label vector to a conditional generator's input `c`."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated

import numpy as np
import torch
from torch import Tensor

from aliasfree.data.names import canonicalize_name
from aliasfree.networks import BaseGenerator
from aliasfree.parameters import UNCHECKED
from dnnlib.errors import UserError

MAX_LABEL_MAGNITUDE = 1e15  # The mapping network squares the label's embedding in float32.

LabelSpec = Annotated[int | str | Sequence[float] | np.ndarray | Tensor | None, UNCHECKED]  # For `resolve_label`.
Label = int | tuple[float, ...] | None  # A class index, or a vector of `c_dim` values.


def resolve_label(spec: LabelSpec, c_dim: int, class_names: Sequence[str] = (), vector_labels: bool = False) -> Label:
    """Read `spec` as a class name, else as a class index, else as a vector.

    A checkpoint with neither `class_names` nor `vector_labels` does not record its kind of label, so it takes both.
    """
    if not c_dim:
        if spec is not None:
            raise UserError("This network is unconditional. Omit `label`.")
        return None
    if isinstance(spec, np.ndarray | np.generic | Tensor):
        spec = spec.tolist()
    usage = _format_usage(c_dim, class_names, vector_labels)
    if spec is None:
        raise UserError(f"This network needs {'a label vector' if vector_labels else 'a class'}. {usage}")
    text = spec if isinstance(spec, str) else str(list(spec) if isinstance(spec, Sequence) else spec)
    if vector_labels:
        return _parse_vector(text, c_dim, usage)
    if not isinstance(spec, Sequence) or isinstance(spec, str):
        if (index := _find_class(text, c_dim, class_names)) is not None:
            if not isinstance(spec, str) and spec != index and spec < c_dim:
                raise UserError(f"`label={spec}` is both a class index and another class's name. Give a name as a str.")
            return index
        if class_names or ("," not in text and (c_dim > 1 or text.strip().isdecimal())):
            raise UserError(f"This network has no class {text:.100}. {usage}")
    vector = _parse_vector(text, c_dim, usage)
    if class_names and not _is_one_hot(vector):
        raise UserError(f"This network was trained on classes, not on label vectors. {usage}")
    return vector


def encode_label(G: BaseGenerator, label: Label) -> Tensor:
    """`c`, of shape `[1, c_dim]`. An unconditional generator ignores `label`."""
    c = torch.zeros(1, G.c_dim)
    if not G.c_dim:
        return c
    if isinstance(label, tuple):
        if not G.config.takes_label_vectors and not _is_one_hot(label):
            raise UserError(
                f"A {G.config.model} model embeds a class, not a vector. Give `label` from 0 to {G.c_dim - 1}."
            )
        c[0] = torch.tensor(label)
    elif label is not None and 0 <= label < G.c_dim:
        c[0, label] = 1
    else:
        raise UserError(f"This network needs `class_index` from 0 to {G.c_dim - 1}, not {label}.")
    return c


def format_class(index: int, c_dim: int, class_names: Sequence[str]) -> str:
    """Text that `resolve_label` reads as this class: its name or its index, unless that is ambiguous."""
    for text in (*class_names[index : index + 1], str(index)):
        with suppress(UserError):
            if text.strip() and text.isprintable() and resolve_label(text, c_dim, class_names) == index:
                return text
    return f"#{index}"


def _find_class(text: str, c_dim: int, class_names: Sequence[str]) -> int | None:
    for name in (canonicalize_name(text), canonicalize_name(text.strip())):
        if len(indices := [index for index, other in enumerate(class_names) if other == name]) > 1:
            choices = " or ".join(f"'#{index}'" for index in indices[:20])
            raise UserError(f"{len(indices)} classes have the name {name:.100}. Give `label` an index: {choices}.")
        if indices:
            return indices[0]
    if text.startswith("#") and (number := _parse_integer(text[1:])) is not None:
        return number if number < c_dim else None
    if (number := _parse_integer(text)) is None:
        return None
    if matches := [index for index, name in enumerate(class_names) if _parse_integer(name) == number]:
        return matches[0] if len(matches) == 1 else None  # Such as 7 for the name "007".
    return number if number < c_dim and _accepts_index(class_names) else None


def _accepts_index(class_names: Sequence[str]) -> bool:
    """False if a name is another class's index: with the names 1, 2 and 3, an index would be off by one."""
    numbers = enumerate(map(_parse_integer, class_names))
    return all(number is None or number == index or number >= len(class_names) for index, number in numbers)


def _parse_integer(text: str) -> int | None:
    return int(text) if re.fullmatch(r"\s*\d{1,18}\s*", text, re.ASCII) else None


def _parse_vector(text: str, c_dim: int, usage: str) -> tuple[float, ...]:
    try:
        vector = tuple(map(float, text.strip().removeprefix("[").removesuffix("]").split(",")))
    except ValueError:
        raise UserError(f"The label {text:.100} is not a vector of numbers. {usage}") from None
    if len(vector) != c_dim:
        raise UserError(f"The label {text:.100} has length {len(vector)}, and this network's have {c_dim}. {usage}")
    if not all(abs(value) <= MAX_LABEL_MAGNITUDE for value in vector):
        raise UserError(f"The label {text:.100} is out of range. Give finite values up to {MAX_LABEL_MAGNITUDE:g}.")
    return vector


def _is_one_hot(vector: tuple[float, ...]) -> bool:
    return vector.count(1) == 1 and vector.count(0) == len(vector) - 1


def _format_usage(c_dim: int, class_names: Sequence[str], vector_labels: bool) -> str:
    vector = f"a vector of {c_dim} comma-separated number{'s' * (c_dim > 1)}"
    if vector_labels:
        return f"Give `label` {vector}, as in the training labels."
    if not class_names:
        return f"Give `label` from 0 to {c_dim - 1}, or {vector}."
    names = ", ".join(class_names[:20]) + ", ..." * (len(class_names) > 20)
    return f"Give `label` {f'from 0 to {c_dim - 1}, or ' * _accepts_index(class_names)}one of {names}."
