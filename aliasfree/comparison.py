"""Compares runs or checkpoints: the settings in which they differ, and their scores."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from aliasfree.checkpoints import runs
from aliasfree.checkpoints.naming import list_snapshots
from aliasfree.info import get_model_info
from aliasfree.parameters import Location
from dnnlib.console import format_table
from dnnlib.errors import UserError
from dnnlib.urls import parse_local_path, redact_url
from dnnlib.validation import validate_arguments

# These identify a run, or follow from its other settings.
_OMITTED_SETTINGS = {"outdir", "run_dir", "G", "D", "command_key", "data_key", "data_from_outdir", "ancestors"}
MAX_VALUE_LENGTH = 40


@validate_arguments
def compare_models(sources: list[Location]) -> str:
    """Return a table with a column for each run or checkpoint. A run's scores are those of its best snapshot."""
    if len(sources) < 2:
        raise UserError("`sources` must name at least two runs or checkpoints.")
    settings, results = zip(*map(_describe_source, map(str, sources)), strict=True)
    rows = [["", *_shorten_names(list(map(redact_url, sources)))]]
    for columns in (settings, results):
        for key in dict.fromkeys(key for column in columns for key in column):
            if columns is results or any(column.get(key) != columns[0].get(key) for column in columns):
                rows.append([key, *(_format_value(column.get(key)) for column in columns)])
    return format_table(rows)


def _shorten_names(locations: list[str]) -> list[str]:
    """The first that tells them apart: the numbers of runs, base names, or whole locations."""
    names = [Path(location).absolute().name for location in locations]
    numbers = [re.sub(r"^(\d{5})-.*", r"\1", name) for name in names]
    return next((choice for choice in (numbers, names) if len(set(choice)) == len(choice)), locations)


def _describe_source(source: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return its settings and its results. A run's networks are not loaded."""
    if not runs.is_run_directory(directory := parse_local_path(source)):
        info = get_model_info(source)
        return _read_settings(Path(info["file"]).parent) or info["configs"]["G_ema"], {
            "kimg reached": info["kimg"],
            **info["scores"],
        }
    newest, best = next(reversed(list_snapshots(directory)), None), runs.find_best_snapshot(directory)
    scored = best or newest
    results = {"kimg reached": newest and runs.parse_kimg(newest.name), "best snapshot": best and best.name}
    return _read_settings(directory), results | (
        runs.get_snapshot_scores(runs.read_scores(directory), scored) if scored else {}
    )


def _read_settings(directory: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, AttributeError, RecursionError):
        options = json.loads((directory / runs.RUN_OPTIONS).read_bytes())
        return dict(_flatten_table({key: value for key, value in options.items() if key not in _OMITTED_SETTINGS}))
    return {}


def _flatten_table(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        yield from _flatten_table(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]


def _format_value(value: Any) -> str:
    if isinstance(value, list):
        value = ",".join(map(_format_value, value)) or None
    text = "-" if value is None else f"{value:g}" if isinstance(value, float) else str(value)
    return (
        text if len(text) <= MAX_VALUE_LENGTH or text.startswith("network-") else f"...{text[3 - MAX_VALUE_LENGTH :]}"
    )
