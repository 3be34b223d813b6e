"""One rank's part of a job: its device, its data, the run directory's lock, and a trainer."""

import logging
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from torch_utils import devices, distributed
from torch_utils.launching import get_local_device
from torch_utils.random_state import preserve_random_state
from training.components.updater import build_updater
from training.config.resolved import ResolvedConfig
from training.job import Job
from training.run import summary
from training.run.data_source import DataSource
from training.run.directory import STATE, RunDirectory, create_run_directory
from training.run.evaluation import check_metrics
from training.run.external_code import check_patched_methods
from training.run.finetune import transfer_weights
from training.run.log_file import RunLog
from training.run.state import write_fork
from training.trainer import Trainer

log = logging.getLogger(__name__)


class WorkerResult(NamedTuple):
    directory: Path
    config: ResolvedConfig
    image_count: int
    signal_number: int


def run_worker(source: DataSource, job: Job) -> WorkerResult:
    config, is_main = job.config, distributed.get_rank() == 0
    with ExitStack() as stack:
        run_log = stack.enter_context(RunLog(job.log_lines if is_main else ()).capture())
        device = get_local_device(torch.device(config.hardware.device))
        stack.enter_context(devices.use_device(device, benchmark=not config.hardware.nobench, tf32=config.allows_tf32))
        stack.enter_context(preserve_random_state(device))
        with distributed.synchronize_errors():
            dataset = job.dataset or source.open_stored(config)
            if not is_main:  # Nonzero ranks check that the extractor weights exist on their node.
                check_metrics(config, dataset, load_extractors=True)
        updater = build_updater(config, dataset.labels, device)
        stack.enter_context(devices.precision(config.hardware.precision))
        with distributed.synchronize_errors():
            check_patched_methods(job.patched_methods)
            directory = stack.enter_context(_open_directory(job).lock()) if is_main else None
            if directory:
                run_log.set_directory(directory.path)
                log.info(summary.format_choices(config, dataset, directory.path))
                if config.run.resume and not (directory.path / STATE).exists():
                    log.info(transfer_weights(config.run.resume, updater))
        path = distributed.broadcast_object(directory and directory.path.absolute())
        run_log.set_directory(path)
        signal_number = Trainer(updater, dataset, directory, run_log, job.deadline).train()
    return WorkerResult(path, config, updater.image_count, signal_number)


def _open_directory(job: Job) -> RunDirectory:
    populate = partial(write_fork, job.parent, job.config) if job.parent else None
    return RunDirectory(job.directory or create_run_directory(job.config, populate), job.config)
