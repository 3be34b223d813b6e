"""Metrics during a run: evaluates each snapshot, and names the best."""

import logging

import torch

from aliasfree.checkpoints import open_snapshot
from aliasfree.checkpoints.runs import identify_snapshot
from aliasfree.data import Dataset
from aliasfree.extractors import Extractors
from aliasfree.generation import get_device
from aliasfree.networks import BaseGenerator
from dnnlib.errors import UserError
from metrics import check_metric_names, records
from metrics.evaluation import Evaluation, Record
from metrics.image_sets import ImageSet
from metrics.sampling import create_samples
from torch_utils import distributed
from training.config.resolved import ResolvedConfig
from training.run.directory import RunDirectory

log = logging.getLogger(__name__)


def check_metrics(config: ResolvedConfig, dataset: Dataset, *, load_extractors: bool) -> None:
    """Refuse now what would fail at the first snapshot."""
    check_metric_names(config.logging.metrics, config.G)
    try:
        for name in config.logging.metrics:
            config.metric_request.get_sample_counts(name, None, ImageSet(dataset, config.data.mirror))
        if load_extractors:
            config.metric_request.load_extractors(torch.device("cpu"))
    except UserError as error:
        raise UserError(f"{error} `metrics=none` trains without measuring.") from error


class SnapshotEvaluator:
    """Every rank has one; only rank 0 has a directory."""

    def __init__(self, config: ResolvedConfig, dataset: Dataset, directory: RunDirectory | None) -> None:
        self.request, self.directory = config.metric_request, directory
        self.reals = ImageSet(dataset, config.data.mirror)
        self._ranking_metric = records.find_ranking_metric(config.logging.metrics)

    def evaluate_snapshot(self, G: BaseGenerator, file_name: str, image_count: int | None) -> None:
        """The extractors leave the device again, and a failure costs only this snapshot's results.

        Without an `image_count`, the results are not added to TensorBoard's curves.
        """
        try:
            if self.request.names:
                self._evaluate_and_rank(G, file_name, image_count)
        except Exception as error:
            if isinstance(error, torch.distributed.DistError):
                raise
            location = "" if distributed.get_rank() == 0 else f" in process {distributed.get_rank()}"
            reason = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
            level = (
                logging.ERROR if location and not isinstance(error, distributed.PeerProcessError) else logging.WARNING
            )
            log.log(level, "Measuring %s failed%s: %s. Training goes on.", file_name, location, reason)
        torch.cuda.empty_cache()

    def _evaluate_and_rank(self, G: BaseGenerator, file_name: str, image_count: int | None) -> None:
        with distributed.synchronize_errors():
            extractors = self.request.load_extractors(get_device(G))
        evaluation = self._build_evaluation(G, extractors)
        settings = {name: evaluation.get_setting(name) for name in self.request.names}
        for record in self._compute_results(evaluation, settings, file_name, image_count):
            log.info("%s%s", f"{file_name}: " * (image_count is None), records.format_result(record))
        if name := self._ranking_metric:
            self._evaluate_previous_best(G, extractors, name, settings[name])
            if self.directory:
                results = records.read_comparable_results(self.directory.path, name, settings[name])
                if best := records.find_best_result(self.directory.path, results):
                    self.directory.snapshots.write_best(best)
                    log.info("Best so far: %s, with %s", best["snapshot_pkl"], records.format_result(best))

    def _build_evaluation(self, G: BaseGenerator, extractors: Extractors) -> Evaluation:
        return Evaluation(self.request, create_samples(G, self.reals.dataset.labels), self.reals, extractors)

    def _compute_results(
        self, evaluation: Evaluation, settings: dict[str, Record], file_name: str, image_count: int | None
    ) -> list[Record]:
        """The snapshot's results, on rank 0. Those that were recorded before an interruption are not repeated."""
        results: dict[str, Record] = {}
        with distributed.synchronize_errors():
            if self.directory:
                identity = identify_snapshot(self.directory.path / file_name)
                for name, setting in settings.items():
                    for record in records.read_comparable_results(self.directory.path, name, setting):
                        results |= {name: record} if identity.items() <= record.items() else {}
        for record in evaluation.compute_records(
            distributed.broadcast_object([key for key in settings if key not in results])
        ):
            with distributed.synchronize_errors():
                if self.directory:
                    results[record["metric"]] = record | identity
                    if image_count is not None:
                        self.directory.events.write_scalars(records.get_scalars(record), image_count)
                    line = records.format_result_line(record | identity, file_name)
                    records.append_result(self.directory.path, record["metric"], line)
        return list(results.values())

    def _evaluate_previous_best(self, G: BaseGenerator, extractors: Extractors, name: str, setting: Record) -> None:
        """After a change of the metric or its setting, the best snapshot so far needs a comparable result."""
        previous = None
        with distributed.synchronize_errors():
            best = self.directory and self.directory.snapshots.read_best()
            if self.directory and best and not records.is_comparable(best, name, setting):
                log.info("Measuring %s again, as %s has other settings now.", best["snapshot_pkl"], name)
                previous = best["snapshot_pkl"], open_snapshot(self.directory.path / best["snapshot_pkl"]).G_ema
        if previous := distributed.broadcast_object(previous):
            file_name, G_best = previous
            self._compute_results(
                self._build_evaluation(G_best.to(get_device(G)), extractors), {name: setting}, file_name, None
            )
