"""The arguments of an evaluation, and the check that each of them has an effect."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from aliasfree.checkpoints import locate_checkpoint
from aliasfree.data import Labels
from aliasfree.extractors.loading import get_weights_kind
from aliasfree.generation import resolve_sampler
from aliasfree.model import BaseModel
from aliasfree.parameters import Location
from dnnlib.errors import UserError
from dnnlib.validation import validate_value
from metrics.catalog import METRICS, check_metric_names
from metrics.evaluation import Record, Request
from metrics.parameters import Images

LENIENT_PARAMETERS = ("data", "mirror")  # StyleGAN3's calc_metrics.py accepts them with any network and metric.

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    """The fields are parameters of `evaluate_many`."""

    request: Request
    network: BaseModel | str | None  # Or else `images`.
    images: Images | None
    data: Images | None
    mirror: bool | None
    labels: Labels | None
    precision: str | None
    sampling: dict[str, Any]
    has_seed: bool
    strict: bool
    append_to_run: bool
    report: Callable[[Record], None] | None

    def resolve(self) -> "Job":
        """Validate the arguments and locate the checkpoint, so that several processes measure the same file."""
        check_metric_names(self.request.names)
        self.request.check_limits()
        if self.network is None:
            resolve_sampler(None, self.sampling)
            for name in self.request.names:
                if METRICS[name].capability:
                    raise UserError(f"{name} needs a generator, not images. Give `G`, or omit that metric.")
        self._check_arguments()
        if not isinstance(self.network, str):
            return self
        return replace(self, network=str(locate_checkpoint(validate_value("G", self.network, Location))))

    def get_path(self) -> Path | None:
        """The path of what is measured, unless it is in memory."""
        source = self.images if self.network is None else self.network
        return Path(source) if isinstance(source, str | os.PathLike) else None

    def report_unused_argument(self, name: str, reason: str) -> None:
        if self.strict and not (self.network and name in LENIENT_PARAMETERS):
            raise UserError(f"`{name}` has no effect, because {reason}. Omit it.")
        log.warning("`%s` is ignored: %s.", name, reason)

    def _check_arguments(self) -> None:
        request, metrics = self.request, [METRICS[name] for name in self.request.names]
        kinds = {get_weights_kind(metric.feature_spec.extractor) for metric in metrics}
        for kind, source in request.weights._asdict().items():
            if source is not None and kind not in kinds:
                self.report_unused_argument(kind, f"no metric in `names` uses {kind}")
        if request.num_real is not None and not request.needs_reals:
            self.report_unused_argument("num_real", "no metric in `names` uses real images")
        if self.network is None and self.data is not None and not request.needs_reals:
            self.report_unused_argument("data", "no metric in `names` uses real images")
        if self.precision and self.network is None:
            self.report_unused_argument("precision", "`images` runs no generator")
        elif self.precision and all(metric.float32 for metric in metrics):
            self.report_unused_argument("precision", "no metric in `names` uses reduced precision")
        if self.mirror is not None and not any(metric.matched for metric in metrics):
            names = ", ".join(name for name, metric in METRICS.items() if metric.matched)
            self.report_unused_argument("mirror", f"only {names} use mirrored images")
        if not metrics:
            for name, is_given in (("num", request.num), ("seed", self.has_seed)):
                if is_given:
                    self.report_unused_argument(name, "`names` has no metric")
            log.warning("`names` has no metric, so nothing is measured.")
