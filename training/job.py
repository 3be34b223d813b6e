"""Turns arguments into a job that starts, continues or forks a run. Nothing in a run directory is written here."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

import metrics
from aliasfree.checkpoints import open_snapshot
from aliasfree.checkpoints.runs import resolve_best_alias
from aliasfree.data import Dataset
from aliasfree.data.preparation import report_unused_labels
from dnnlib.errors import UserError
from dnnlib.settings import Settings
from torch_utils import devices
from training.config.applicability import check_applicability
from training.config.fields import Mutability
from training.config.options import Options, parse_options
from training.config.parallel import resolve_parallel_config
from training.config.presets import WEIGHTS_KEYS, merge_preset
from training.config.resolution import resolve_config, resolve_resumed_hardware
from training.config.resolved import ResolvedConfig
from training.run import finetune, resuming
from training.run.data_source import DataSource, is_local_path, make_absolute
from training.run.directory import STATE
from training.run.evaluation import check_metrics
from training.run.external_code import list_patched_methods
from training.run.log_file import RunLog


@dataclass(frozen=True)
class Job:
    config: ResolvedConfig
    dataset: Dataset | None  # None in another process, perhaps on another machine, which opens the data for itself.
    directory: Path | None = None  # Of the run that continues; None for a new one.
    parent: Path | None = None  # The run whose state a new one starts from.
    deadline: float | None = None  # In `time.time()`, as other processes have other monotonic clocks.
    log_lines: tuple[str, ...] = ()  # What was logged while the job was prepared.
    plugins: tuple[Settings, ...] = ()  # Unpickling these imports the modules that register them.
    patched_methods: frozenset[str] = field(default_factory=list_patched_methods)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"dataset": None}


def prepare_job(arguments: Mapping[str, Any], source: DataSource | None = None) -> Job:
    started, source = time.time(), source or DataSource()
    with RunLog().capture() as run_log:
        values = merge_preset(arguments) | source.get_option_values()
        weights = {key: make_absolute(values[key]) for key in WEIGHTS_KEYS if is_local_path(values.get(key))}
        job = _select_job(values | weights, source)
        config, dataset = job.config, job.dataset
        assert dataset is not None
        devices.check_precision(config.hardware.precision, torch.device(config.hardware.device))
        check_applicability(config, arguments)
        config.recipe.check_config(config)
        if dataset.labels and dataset.labels.values.ndim > 1 and not config.G.takes_label_vectors:
            raise UserError(f"A {config.G.model} model takes classes, and these labels are vectors. Omit `cond`.")
        check_metrics(config, dataset, load_extractors=not source.is_dry)
        if not source.is_dry:
            config.recipe.check_resources(config)
        plugins = tuple(config.recipe.build_plugins().values())
        if not (config.data.cond or job.directory or job.parent or source.torch_dataset is not None):
            report_unused_labels(dataset.origin)
    deadline = config.run.max_hours and started + config.run.max_hours * 3600
    return replace(job, deadline=deadline, log_lines=tuple(run_log.lines), plugins=plugins)


def _select_job(values: Mapping[str, Any], source: DataSource) -> Job:
    parent = resuming.get_named_run(values.get("resume"))
    stored = resuming.read_config(parent) if parent else None
    options = parse_options(values, **_get_inherited_names(stored))
    metrics.check_metric_names(options.logging.metrics or ())
    if parent and stored and not _is_fork(options, parent, stored, source):
        return _continue_run(values, parent, source)
    directory = resuming.find_started_run(options) if options.run.auto_resume else None
    if directory is None:
        job = _fork_run(options, parent, source) if parent else _start_run(options, source)
        content_key = job.config.identity.content_key  # The same data may have another path, as on a scratch disk.
        directory = resuming.find_started_run(options, content_key) if options.run.auto_resume else None
        if directory is None:
            return job
    job = _continue_run(values, directory, source)
    return replace(job, config=job.config.replace_values(command_key=resuming.compute_command_key(options)))


def _get_inherited_names(stored: ResolvedConfig | None) -> dict[str, Any]:
    return {"model": stored.G.model, "recipe": stored.recipe.recipe} if stored else {}


def _is_fork(options: Options, directory: Path, stored: ResolvedConfig, source: DataSource) -> bool:
    """With `outdir`, only a command that changes neither the run's location, recipe nor data continues in place."""
    if "outdir" not in options.given:
        return False
    changes = resuming.find_changes(options, stored)
    is_same_recipe = all(key == "data" or options.get_mutability(key) == Mutability.FREE for key in changes)
    if not (is_same_recipe and resuming.is_in_outdir(directory, options.run.outdir)):
        return True
    return "data" in options.given and not source.is_same_data(stored.replace_values(**changes))


def _start_run(options: Options, source: DataSource) -> Job:
    if options.data.data is None:
        raise UserError("There is no data to train on. Give `data`, a directory or an archive of images.")
    values: dict[str, Any] = {"command_key": resuming.compute_command_key(options)}
    snapshot = None
    if resume := options.run.resume:
        resume = str(best) if (best := resolve_best_alias(Path(resume).expanduser())).is_file() else resume
        snapshot = open_snapshot(resume, check_all=True)
        options = finetune.derive_options(options, snapshot)
        values["ancestors"] = finetune.list_ancestors(snapshot, resume)
        values["resume"] = make_absolute(resume) if is_local_path(resume) else resume
    resolve_parallel_config(options.hardware, options.optimizer.batch, options.recipe)  # Fails early.
    dataset = source.open_new(options.data, snapshot.G_ema.img_size if snapshot else None)
    values |= source.describe_data(str(options.data.data), dataset, options.run.outdir)
    G = snapshot.G_ema.config if snapshot else None
    return Job(resolve_config(options, dataset.size, dataset.channels, dataset.c_dim, G, **values), dataset)


def _continue_run(values: Mapping[str, Any], directory: Path, source: DataSource) -> Job:
    stored = resuming.read_config(directory)
    options = parse_options(values, **_get_inherited_names(stored))
    config = _adjust_config(options, stored, Mutability.RESUME)
    path, dataset = source.find_data(config, directory, is_explicit="data" in options.given)
    data_values = source.describe_data(path, dataset, Path(make_absolute(directory)).parent)
    return Job(config.replace_values(**data_values), dataset, directory=directory)


def _fork_run(options: Options, parent: Path, source: DataSource) -> Job:
    config = _adjust_config(options, resuming.read_config(parent), Mutability.FORK)
    if not (parent / STATE).exists():
        raise UserError(f"{parent} has no {STATE} to fork, as it never began. Resume it without `outdir`.")
    if "data" in options.given:
        path, dataset = config.data.data, source.open_compatible(config)
    else:
        path, dataset = source.find_data(config, parent, is_explicit=False)
    values = source.describe_data(path, dataset, options.run.outdir)
    values |= {"outdir": options.run.outdir, "forked_from": make_absolute(parent)}
    return Job(
        config.replace_values(command_key=resuming.compute_command_key(options), **values), dataset, parent=parent
    )


def _adjust_config(options: Options, stored: ResolvedConfig, required: Mutability) -> ResolvedConfig:
    config = resuming.apply_changes(options, stored, required)
    return config.replace_values(max_hours=options.run.max_hours, **resolve_resumed_hardware(config, options.hardware))
