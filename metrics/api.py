"""Metrics from Python. `aliasfree calc-metrics` is a thin layer over these functions."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from pydantic import InstanceOf

from aliasfree import defaults
from aliasfree.data import Labels
from aliasfree.extractors import Weights
from aliasfree.model import Device, Network, resolve_device, resolve_model
from aliasfree.modules import get_device
from aliasfree.parameters import ImageCount, Precision, ProcessCount, Seed
from dnnlib.errors import UserError
from dnnlib.parallel import get_core_count
from dnnlib.validation import validate_arguments
from metrics.evaluation import Record, Request
from metrics.job import Job
from metrics.parameters import Images, WeightSources
from metrics.worker import run_worker
from torch_utils import devices, distributed, jobs
from torch_utils.launching import get_local_device


@validate_arguments
def evaluate(name: str, G: Network | None = None, **options: Any) -> Record:
    """Return the record of one metric. `options` are those of `evaluate_many`."""
    return evaluate_many([name], G, **options)[0]


@validate_arguments
def evaluate_many(
    names: Sequence[str],
    G: Network | None = None,
    *,
    images: Images | None = None,
    data: Images | None = None,
    mirror: bool | None = None,
    labels: InstanceOf[Labels] | None = None,
    num: ImageCount | None = None,
    num_real: ImageCount | None = None,
    seed: Seed | None = None,
    weights: WeightSources = None,
    gpus: ProcessCount = defaults.GPUS,
    device: Device = None,
    precision: Precision | None = None,
    verbose: bool = False,
    strict: bool = False,
    append_to_run: bool = False,
    report: Callable[[Record], None] | None = None,
    **sampling: Any,
) -> list[Record]:
    """Measure the generator `G`, or else `images`, against `data`, and return a record for each distinct name.

    The metrics share their samples and features. A generator in memory runs on its own device unless `device` is
    given, and keeps its mode and state. In a process group, every process must call this.

    With `strict`, an argument that has no effect is an error instead of a warning. With `append_to_run`, the results
    of a snapshot in a run directory are added to its `metric-NAME.jsonl`. Rank 0 calls `report` with each record as
    soon as it is computed.
    """
    if (G is None) == (images is None):
        raise UserError("Give either `G`, a generator, or `images`.")
    network = os.fspath(G) if isinstance(G, str | os.PathLike) else None if G is None else resolve_model(G)
    own_device = None if isinstance(network, str | None) else get_device(network.G)
    first_device = own_device if own_device and device is None else resolve_device(device)
    request = Request(
        tuple(dict.fromkeys(names)),
        num,
        num_real,
        defaults.SEED if seed is None else seed,
        weights or Weights(),
        verbose,
    )
    job = Job(
        request,
        network,
        images,
        data,
        mirror,
        labels,
        precision,
        sampling,
        seed is not None,
        strict,
        append_to_run,
        report,
    )

    def prepare_job() -> tuple[Job, int]:
        devices.check_device_count(first_device, gpus)
        devices.check_precision(precision, first_device)
        if first_device.type == "cpu" and gpus > (limit := max(get_core_count(), 2)):
            raise UserError(f"`gpus` is {gpus}, and the limit on this CPU is {limit} processes. Give fewer.")
        return job.resolve(), gpus

    if distributed.get_world_size() == 1:
        return jobs.run_job(prepare_job, partial(_run_on_local_device, first_device))
    is_assigned = own_device or device is not None  # The caller's process group has chosen each process's device.
    return run_worker(job.resolve(), first_device if is_assigned else get_local_device(first_device))


def _run_on_local_device(first_device: torch.device, job: Job) -> list[Record]:
    return run_worker(job, get_local_device(first_device))
