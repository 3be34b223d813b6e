"""Reads the TOML files that users type."""

import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dnnlib.errors import UserError

MAX_BYTES = 1 << 20
_BACKSLASH_REMEDY = (
    "In double quotes a backslash starts an escape. Put a Windows path in single quotes, as in 'C:\\data', "
    "or write it with forward slashes."
)


def read_toml(path: Path, kind: str, syntax_remedy: str) -> dict[str, Any]:
    """`kind` names what the file should be, such as "preset"."""
    if not path.is_file():
        raise UserError(f"The {kind} {path} does not exist. Give the path of a TOML file.")
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is over {MAX_BYTES >> 20} MiB, so it is no {kind}. Give a TOML file.")
    try:
        text = path.read_text(encoding="utf-8-sig")
        values = tomllib.loads(text)
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:  # Also an integer of too many digits.
        line_number = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(line_number[1]) - 1 if line_number else -1]
        raise UserError(
            f"{path} is not valid TOML: {error}. {_BACKSLASH_REMEDY if '\\' in line else syntax_remedy}"
        ) from None
    for key, value in _iterate_strings(values):
        if re.search(r"[\x00-\x1f]", value):
            raise UserError(f"{path}: '{key}' is {value!r}, with a control character. {_BACKSLASH_REMEDY}")
        if not value.strip():
            raise UserError(f"{path}: '{key}' is empty. Give it a value, or remove the line.")
    return values


def _iterate_strings(table: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Those at the top level and in its arrays of tables."""
    inner = [item for value in table.values() if isinstance(value, list) for item in value if isinstance(item, dict)]
    return ((key, value) for part in (table, *inner) for key, value in part.items() if isinstance(value, str))
