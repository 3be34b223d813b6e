"""One process's part of an evaluation: opens the generator and the images, and reports the results."""

import json
import logging
import sys
from contextlib import nullcontext, redirect_stdout

import torch

from aliasfree.checkpoints.runs import RUN_OPTIONS, identify_snapshot
from aliasfree.generation import resolve_sampler
from aliasfree.model import resolve_model
from dnnlib.errors import UserError
from metrics.catalog import METRICS, check_metric_names
from metrics.evaluation import Evaluation, Record
from metrics.image_files import open_whole_images
from metrics.image_sets import ImageSet
from metrics.job import Job
from metrics.records import append_result, format_result_line
from metrics.sampling import Samples, create_samples
from metrics.stored_statistics import StoredSet, open_image_source
from metrics.training_set import check_missing_labels, open_training_data, was_mirrored
from torch_utils import devices, distributed

log = logging.getLogger(__name__)

FileSource = ImageSet | StoredSet


def run_worker(job: Job, device: torch.device) -> list[Record]:
    """Every process must call this."""
    with devices.use_device(device), devices.precision(job.precision) if job.precision else nullcontext():
        # Rank 0 fills the caches and reports invalid input first. Only results go to stdout.
        with distributed.main_process_first(), redirect_stdout(sys.stderr):
            identity = _identify_run_snapshot(job)  # Before measuring, because a live run may delete the snapshot.
            fakes, reals = _open_images(job) if job.network is None else _open_network(job, device)
            for name in job.request.names:
                job.request.plan_metric(name, fakes, reals)
            evaluation = Evaluation(job.request, fakes, reals, job.request.load_extractors(device))
        return [_report_result(record | identity, job) for record in evaluation.compute_records(job.request.names)]


def _identify_run_snapshot(job: Job) -> Record:
    path = job.get_path()
    is_in_run = job.network and path and path.is_file() and path.with_name(RUN_OPTIONS).is_file()
    return identify_snapshot(path) if path and is_in_run else {}


def _report_result(record: Record, job: Job) -> Record:
    path = job.get_path()
    line = format_result_line(record, record.get("snapshot_pkl", path and str(path)))
    record = json.loads(line)
    if distributed.get_rank() == 0 and job.report:
        job.report(record)
    if distributed.get_rank() == 0 and job.append_to_run and path and "snapshot_key" in record:
        try:
            append_result(path.parent, record["metric"], line)
        except OSError as error:
            log.warning("The result was not added to the run directory: %s.", error.strerror)
    return record


def _open_images(job: Job) -> tuple[FileSource, FileSource | None]:
    request, images, data = job.request, job.images, job.data

    def open_fakes() -> ImageSet:
        assert images is not None
        dataset = open_whole_images(images, "images")
        if request.num and request.num > len(dataset):
            raise UserError(
                f"`num` is {request.num}, and {dataset.origin.path} has {len(dataset)} images. Lower it, or omit it."
            )
        metrics = [METRICS[name] for name in request.names]
        if job.has_seed and not any(
            metric.partitioned or (request.num or metric.samples) < len(dataset) for metric in metrics
        ):
            job.report_unused_argument("seed", f"every image of {dataset.origin.path} is used, in any order")
        return ImageSet(dataset, seed=request.seed)

    fakes = open_image_source(images, open_fakes)
    if data is None or not request.needs_reals:
        return fakes, None
    return fakes, open_image_source(data, lambda: ImageSet(open_whole_images(data, "data"), bool(job.mirror)))


def _open_network(job: Job, device: torch.device) -> tuple[Samples, FileSource | None]:
    assert job.network is not None
    request, model = job.request, resolve_model(job.network, device)
    check_metric_names(request.names, model.G.config)
    sampler, labels = resolve_sampler(model.G, job.sampling, job.precision), job.labels
    if labels and labels.width != model.G.c_dim:
        raise UserError(f"`labels` has the width {labels.width}, and the generator's c_dim is {model.G.c_dim}.")
    needs_labels = bool(model.G.c_dim and labels is None)
    if not (request.needs_reals or needs_labels):
        if job.data is not None:
            job.report_unused_argument("data", "no metric in `names` uses real images or their labels")
        return create_samples(model.G, labels, request.seed, sampler), None

    def open_reals() -> ImageSet | None:
        dataset = open_training_data(model, job.data, needs_images=request.needs_reals, needs_labels=needs_labels)
        return ImageSet(dataset, was_mirrored(model) if job.mirror is None else job.mirror) if dataset else None

    reals = open_image_source(job.data, open_reals)
    if needs_labels and reals:
        images = reals.images if isinstance(reals, StoredSet) else reals
        if not (labels := images.dataset.labels if images else None):
            check_missing_labels(model, "`data` has no labels")
    return create_samples(model.G, labels, request.seed, sampler), reals
