"""The directory of one run: its name, its lock and its logs."""

import json
import os
import re
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic_core import to_jsonable_python

from aliasfree.checkpoints import runs
from dnnlib.errors import UserError
from dnnlib.files import append_bytes, atomic_directory, atomic_path, lock_file
from training.components.stats import Summary
from training.config.presets import list_presets
from training.config.resolved import ResolvedConfig
from training.run.events import EventWriter
from training.run.snapshots import SnapshotIndex

OPTIONS, STATE, STATS = runs.RUN_OPTIONS, "training-state.safetensors", runs.STATS
_TEMPORARY_NAME = re.compile(r"\..+\.[0-9a-f]{8}\.tmp|\.tmp[0-9A-Za-z]{6}")  # Of `atomic_path` and of safetensors.


def format_run_name(config: ResolvedConfig) -> str:
    """The directory's name after its number."""
    data = Path(config.data.data.rpartition("python:")[2])
    parts = [
        config.run.cfg if config.G.preset in list_presets() else config.G.model,
        data.name if data.is_dir() else data.stem,
    ]
    parts += [f"gpus{config.hardware.gpus}", f"batch{config.optimizer.batch}"]
    parts += [f"{key}{value}" for key, value in [*config.recipe.get_key_settings().items()][:1]]
    name = re.sub(r'[\x00-\x1f/\\:*?"<>|]', "_", "-".join([*parts, *filter(None, [config.run.desc])]))
    return name.encode(errors="replace")[:200].decode(errors="ignore")


def list_numbered_runs(output_directory: Path) -> list[tuple[int, Path]]:
    matches = ((re.match(r"\d+", path.name), path) for path in output_directory.glob("*") if path.is_dir())
    return sorted((int(match[0]), path) for match, path in matches if match)


def get_next_path(config: ResolvedConfig) -> Path:
    output_directory = Path(config.run.outdir).expanduser()
    number = max((number for number, _ in list_numbered_runs(output_directory)), default=-1) + 1
    return output_directory / f"{number:05d}-{format_run_name(config)}"


def create_run_directory(config: ResolvedConfig, populate: Callable[[Path], None] | None = None) -> Path:
    """A new directory, which never exists without its options and the files that `populate` writes."""
    while True:
        path = get_next_path(config)
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with atomic_directory(path) as temporary:
                RunDirectory(temporary, config).write_options()
                if populate:
                    populate(temporary)
            return path
        except OSError:
            if not (path / OPTIONS).exists():  # Otherwise another run has just taken the number.
                raise


class RunDirectory:
    def __init__(self, path: Path, config: ResolvedConfig) -> None:
        self.path, self._config, self._token = path, config, secrets.token_hex(8)
        self.snapshots = SnapshotIndex(path, config)
        self.events = EventWriter(path, purge_step=0)

    @contextmanager
    def lock(self) -> Iterator["RunDirectory"]:
        """Be the directory's only writer.

        The lock refuses a second run. Where the drive has no locks, the second run's token makes the first one stop.
        """
        with lock_file(self.path / ".lock", wait=False) as is_free:
            if not is_free:
                raise UserError(f"Another run is training in {self.path}. Stop it first, or start a new run.")
            for path in self.path.iterdir():
                if _TEMPORARY_NAME.fullmatch(path.name) and path.is_file():
                    path.unlink(missing_ok=True)
            with atomic_path(self.path / ".writer") as temporary:
                temporary.write_text(self._token)
            yield self

    def check_lock(self) -> None:
        if (self.path / ".writer").read_text() != self._token:
            raise UserError(f"Another run has taken over {self.path}, so this one stops.")

    def write_options(self) -> None:
        with atomic_path(self.path / OPTIONS) as temporary:
            temporary.write_text(json.dumps(to_jsonable_python(self._config.flatten()), indent=2) + "\n")

    def write_stats(self, summary: Summary, image_count: int) -> None:
        append_bytes(self.path / STATS, f"{json.dumps({**summary, 'timestamp': time.time()})}\n".encode())
        self.events.write_scalars({name: entry["mean"] for name, entry in summary.items()}, image_count)

    def sync_logs(self) -> dict[str, int]:
        """Flush `stats.jsonl` to the disk, and return its length by name."""
        with (self.path / STATS).open("ab") as file:
            os.fsync(file.fileno())
            return {STATS: file.tell()}

    def rewind_logs(self, lengths: dict[str, int], image_count: int) -> None:
        """Drop what a killed run logged after its last state, as that will be logged again."""
        with (self.path / STATS).open("ab") as file:
            file.truncate(min(lengths.get(STATS, 0), file.tell()))
        self.events = EventWriter(self.path, purge_step=image_count + 1)
