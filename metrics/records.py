"""Results as lines of JSON, and the files of them in a run directory."""

import json
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from aliasfree.checkpoints.runs import is_snapshot_unchanged
from dnnlib.files import append_bytes
from metrics.catalog import METRICS
from metrics.evaluation import Record


def format_result_line(record: Record, snapshot: str | None) -> str:
    return json.dumps(record | {"snapshot_pkl": snapshot, "timestamp": time.time()}, allow_nan=False)


def get_results_path(run_directory: Path, name: str) -> Path:
    return run_directory / f"metric-{name}.jsonl"


def append_result(run_directory: Path, name: str, line: str) -> None:
    path = get_results_path(run_directory, name)
    is_unterminated = path.exists() and path.read_bytes()[-1:] not in b"\n"  # As some editors save it.
    append_bytes(path, ("\n" * is_unterminated + f"{line}\n").encode())


def is_comparable(record: Record, name: str, setting: Record) -> bool:
    """Whether `record` is a result of the metric `name` with `setting`, and identifies its snapshot's contents."""
    is_identified = all(isinstance(record.get(key), str) for key in ("snapshot_pkl", "snapshot_key"))
    return is_identified and (setting | {"metric": name}).items() <= record.items()


def read_comparable_results(run_directory: Path, name: str, setting: Record) -> list[Record]:
    path, results = get_results_path(run_directory, name), []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(ValueError, LookupError, TypeError, AttributeError):  # Users edit such files.
            if is_comparable(record := json.loads(line), name, setting):
                results.append(record | {"results": _parse_scores(record)})
    return results


def _parse_scores(record: Record) -> dict[str, float]:
    keys = (record["metric"] + suffix for suffix in METRICS[record["metric"]].suffixes)
    return {key: float(record["results"][key]) for key in keys}


def find_ranking_metric(names: Iterable[str]) -> str | None:
    """The first that orders snapshots by quality."""
    return next((name for name in names if METRICS[name].better), None)


def find_best_result(run_directory: Path, results: Iterable[Record]) -> Record | None:
    """Among the snapshots that are unchanged. Usually only the best one's file is read."""
    ranking = sorted(results, key=_get_quality, reverse=True)
    return next((record for record in ranking if is_snapshot_unchanged(run_directory, record)), None)


def _get_quality(record: Record) -> float:
    return METRICS[record["metric"]].better * next(iter(record["results"].values()))


def format_result(record: Record) -> str:
    name, caveats = record["metric"], record.get("caveats")
    note = f"not the standard {name}: {', '.join(caveats)}" if caveats else f"{name}, {record['num_samples']} samples"
    return f"{METRICS[name].template.format(*record['results'].values())} ({note})"


def get_scalars(record: Record) -> dict[str, float]:
    """For TensorBoard, where a curve that is not the standard one says so in its name."""
    extractor = f", {record['extractor']}" if record.get("extractor") else ""
    note = "" if record.get("standard") else f" (non-standard, {record['num_samples']} samples{extractor})"
    return {f"Metrics/{key}{note}": score for key, score in record["results"].items()}
