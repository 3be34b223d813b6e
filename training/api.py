"""Training from Python. `aliasfree train` is a thin layer over these functions."""

import json
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from aliasfree import DiffusionModel, Model, load
from aliasfree.checkpoints.naming import list_snapshots
from aliasfree.data.torch_items import TorchDataset
from dnnlib.errors import UserError
from dnnlib.terminal import TerminalConfig, log_to_terminal
from torch_utils import jobs
from training.config.resolved import ResolvedConfig
from training.job import Job, prepare_job
from training.run import summary
from training.run.data_source import DataSource
from training.run.directory import STATS, get_next_path
from training.run.snapshots import SnapshotIndex
from training.run.triggers import Interrupted
from training.worker import run_worker

Data = str | os.PathLike[str] | TorchDataset | None


@dataclass(frozen=True)
class Run:
    """A run on disk. It can be given wherever a path is taken, as `resume` or as a network."""

    directory: Path
    config: ResolvedConfig
    kimg: float  # Trained so far.

    def __fspath__(self) -> str:
        return str(self.directory)

    __str__ = __repr__ = __fspath__

    @property
    def is_complete(self) -> bool:
        """False after `max_hours`."""
        return round(self.kimg * 1000) >= self.config.total_image_count

    @property
    def snapshots(self) -> list[Path]:
        """Oldest first."""
        return list_snapshots(self.directory)

    @property
    def best_snapshot(self) -> Path | None:
        """By the first of the run's metrics that ranks snapshots."""
        best = SnapshotIndex(self.directory, self.config).read_best()
        return self.directory / best["snapshot_pkl"] if best else None

    def read_stats(self) -> list[dict[str, float]]:
        """The mean of each statistic, for each tick."""
        ticks = map(json.loads, (self.directory / STATS).read_text().splitlines())
        return [{name: entry["mean"] for name, entry in tick.items() if name != "timestamp"} for tick in ticks]

    def load_model(self, device: str | torch.device | None = None) -> Model | DiffusionModel:
        """The newest snapshot."""
        return load(self.directory, device)


def train(data: Data = None, *, verbose: bool = True, **options: Any) -> Run:
    """Start, continue or fork a run, and return it when it is complete or `max_hours` have passed.

    `data` is a path, or a `torch.utils.data.Dataset` of images or of (image, label) pairs. `options` are the flags of
    `aliasfree train` and the keys of a preset. A stop signal saves the state and raises `KeyboardInterrupt`.
    """
    arguments, source = _normalize_arguments(data, options, is_dry=False)

    def prepare() -> tuple[Job, int]:
        job = prepare_job(arguments, source)
        return job, job.config.hardware.gpus

    with log_to_terminal(TerminalConfig(logging.INFO if verbose else logging.WARNING)):
        result = jobs.run_job(prepare, partial(run_worker, source))
    if result.signal_number:
        raise Interrupted(result.signal_number)
    return Run(result.directory, result.config, result.image_count / 1000)


def describe_training(data: Data = None, **options: Any) -> str:
    """What `train` would choose for the same arguments, with the generator's layers. Nothing is written."""
    job = prepare_job(*_normalize_arguments(data, options, is_dry=True))
    assert job.dataset is not None
    choices = summary.format_choices(job.config, job.dataset, job.directory or get_next_path(job.config))
    return f"{choices}\n\n{summary.format_model(job.config)}"


def _normalize_arguments(data: Data, options: Mapping[str, Any], is_dry: bool) -> tuple[dict[str, Any], DataSource]:
    is_path = data is None or isinstance(data, str | os.PathLike)
    given = {key: value for key, value in {**options, "data": data if is_path else None}.items() if value is not None}
    arguments = {key: os.fspath(value) if isinstance(value, os.PathLike) else value for key, value in given.items()}
    for key in (key for key, value in arguments.items() if isinstance(value, str) and not value.strip()):
        raise UserError(f"`{key}` is empty. Give a value, or omit it.")
    if jobs.is_interactive():  # Other processes cannot import what a notebook defines.
        arguments.setdefault("gpus", 1)
    return arguments, DataSource(None if is_path else data, is_dry)  # type: ignore[arg-type]
