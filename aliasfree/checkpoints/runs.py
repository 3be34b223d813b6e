"""Reads a run directory: its curves, and which snapshot is the best."""

import hashlib
import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from aliasfree.checkpoints.naming import list_snapshots, parse_image_count
from dnnlib.errors import UserError

RUN_OPTIONS = "training_options.json"  # Marks the directory of a run.
BEST, BEST_ALIAS, STATS = "best-snapshot.json", "best", "stats.jsonl"
STAT_NAMES = ("Loss/G/loss", "Loss/D/loss", "Progress/augment")
# Equal within a metric's series.
SETTING_KEYS = ("seed", "sampler", "extractor", "preprocessing", "bfloat16", "labels_key", "data_key")
_DISTANCE_NAME = re.compile(r"fid|kid|fd_")
# The last line of a file may be partial, and users edit these files.
_RECORD_ERRORS = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)

Scores = dict[str, dict[str, float]]  # By series, and then by the snapshot's file name.


def is_run_directory(path: Path) -> bool:
    return os.path.isdir(path) and ((path / RUN_OPTIONS).is_file() or bool(list_snapshots(path)))  # noqa: PTH112


def identify_snapshot(path: Path) -> dict[str, Any]:
    """The entries by which a record names a snapshot in a run directory, and its contents."""
    with path.open("rb") as file:
        return {"snapshot_pkl": path.name, "snapshot_key": hashlib.file_digest(file, "sha256").hexdigest()[:24]}


def is_snapshot_unchanged(run_directory: Path, record: dict[str, Any]) -> bool:
    """Whether the record's snapshot exists with the same contents. Records of format 2 have only its name."""
    path = run_directory / Path(record["snapshot_pkl"]).name
    return path.is_file() and ("snapshot_key" not in record or identify_snapshot(path).items() <= record.items())


def read_best_record(run_directory: Path) -> dict[str, Any] | None:
    """The record that training wrote for its best snapshot, if that file still exists with the measured contents."""
    with suppress(OSError, *_RECORD_ERRORS):
        if is_snapshot_unchanged(run_directory, record := json.loads((run_directory / BEST).read_bytes())):
            return dict(record)
    return None


def find_best_snapshot(run_directory: Path) -> Path | None:
    """The one that training named. Otherwise, as in NVIDIA's runs, the lowest distance in the longest series."""
    if record := read_best_record(run_directory):
        return run_directory / Path(record["snapshot_pkl"]).name
    series = [scores for name, scores in read_scores(run_directory).items() if _DISTANCE_NAME.match(name)]
    scores = max(series, key=len, default={})
    return next(filter(Path.is_file, (run_directory / name for name in sorted(scores, key=scores.__getitem__))), None)


def resolve_best_alias(path: Path) -> Path:
    """The best snapshot if `path` is `RUN/best`, and otherwise `path`."""
    if path.name != BEST_ALIAS or os.path.lexists(path) or not is_run_directory(path.parent):
        return path
    if best := find_best_snapshot(path.parent):
        return best
    raise UserError(
        f"{path.parent} has no best snapshot, as none has a score such as FID. Measure some with calc-metrics, or "
        "give the run directory for the newest."
    )


def read_scores(run_directory: Path) -> Scores:
    """Results that are not comparable are in separate series."""
    scores: Scores = defaultdict(dict)
    settings: dict[str, list[object]] = defaultdict(list)
    for path in sorted(run_directory.glob("metric-*.jsonl")):
        for record in _iterate_records(path):
            with suppress(*_RECORD_ERRORS):
                setting, snapshot = [record.get(key) for key in SETTING_KEYS], Path(record["snapshot_pkl"]).name
                suffix = "" if record.get("standard", True) else f" (non-standard, {record['num_samples']} samples)"
                for key, value in record["results"].items():
                    if math.isfinite(value):
                        if setting not in settings[name := key + suffix]:
                            settings[name].append(setting)
                        index = settings[name].index(setting)
                        scores[f"{name}, setting {index + 1}" if index else name][snapshot] = value
    return dict(scores)


def get_snapshot_scores(scores: Scores, snapshot: Path) -> dict[str, float]:
    return {name: values[snapshot.name] for name, values in scores.items() if snapshot.name in values}


def read_curves(run_directory: Path) -> dict[str, list[tuple[float, float]]]:
    """The losses and the scores, as sorted pairs of kimg and value."""
    curves: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for record in _iterate_records(run_directory / STATS):
        for name in STAT_NAMES:
            with suppress(*_RECORD_ERRORS):
                if all(map(math.isfinite, point := (record["Progress/kimg"]["mean"], record[name]["mean"]))):
                    curves[name].append(point)
    for name, scores in read_scores(run_directory).items():
        for snapshot, value in scores.items():
            if (kimg := parse_kimg(snapshot)) is not None:
                curves[name].append((kimg, value))
    return {name: sorted(points) for name, points in curves.items()}


def parse_kimg(snapshot: str) -> float | None:
    image_count = parse_image_count(Path(snapshot).name)
    return None if image_count is None else image_count / 1000


def _iterate_records(path: Path) -> Iterator[Any]:
    if path.is_file():
        with path.open("rb") as file:
            for line in file:
                with suppress(*_RECORD_ERRORS):
                    yield json.loads(line)
