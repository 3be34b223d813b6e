"""Declares an option once: its default, its limits, its help text and whether it may change on resuming."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from pydantic import Field
from pydantic.fields import FieldInfo


class Mutability(IntEnum):
    """When an option may change. Each level permits what the lower ones do."""

    FIXED = 0  # It determines the networks or the meaning of the iteration count.
    FORK = 1
    RESUME = 2  # When the run directory is named.
    FREE = 3  # The run stays the same one, also for `auto_resume`.


@dataclass(frozen=True)
class OptionSpec:
    mutability: Mutability = Mutability.FIXED
    metavar: str | None = None
    default_text: str | None = None  # Describes a default of None, which resolution replaces.
    has_flag: bool = False  # Otherwise it is only a preset key and a keyword argument.


def declare_option(
    default: Any,
    help: str,
    mutability: Mutability = Mutability.FIXED,
    *,
    metavar: str | None = None,
    default_text: str | None = None,
    has_flag: bool = True,
    **limits: Any,
) -> Any:
    """`limits` are those of `pydantic.Field`, such as `ge`."""
    field = Field(default, description=help, **limits)
    field.metadata.append(OptionSpec(mutability, metavar, default_text, has_flag))
    return field


def get_spec(field: FieldInfo) -> OptionSpec:
    """A plain field is fixed for the life of a run."""
    return next((item for item in field.metadata if isinstance(item, OptionSpec)), OptionSpec())


def split_names(value: Any) -> Any:
    """Splits a comma-separated string. `none` is the empty list."""
    if not isinstance(value, str):
        return value
    names = tuple(dict.fromkeys(filter(None, map(str.strip, value.split(",")))))
    is_none = "none" in map(str.lower, names)
    if not names or (is_none and len(names) > 1):
        raise ValueError(f"{value!r} is not a list of names, such as metrics. Separate them by commas, or give none.")
    return () if is_none else names
