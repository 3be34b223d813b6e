"""Evaluate several metrics in one pass over the samples and one over the real images."""

import hashlib
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from aliasfree import defaults
from aliasfree.extractors import Extractors, Weights
from aliasfree.extractors.networks import PREPROCESSING_VERSION
from aliasfree.parameters import MAX_IMAGES
from dnnlib.console import format_duration
from dnnlib.errors import UserError
from metrics.catalog import METRICS, ScoreInputs
from metrics.feature_stats import FeatureStats, StatsRequest, count_images, use_measurement_mode
from metrics.image_sets import ImageSet
from metrics.sampling import Samples
from metrics.stored_statistics import Statistics, StoredSet
from torch_utils import devices, distributed

Record = dict[str, Any]
Fakes = Samples | ImageSet | StoredSet
Reals = ImageSet | StoredSet | None


class MetricPlan(NamedTuple):
    """The sources that one metric reads, and how many images of each."""

    fakes: Samples | ImageSet | Statistics
    reals: ImageSet | Statistics | None
    sample_count: int
    real_count: int


@dataclass(frozen=True)
class Request:
    """What to measure. `num` and `num_real` replace the metrics' standard numbers of images."""

    names: tuple[str, ...]
    num: int | None = None
    num_real: int | None = None
    seed: int = defaults.SEED
    weights: Weights = Weights()  # noqa: RUF009
    verbose: bool = False

    @property
    def needs_reals(self) -> bool:
        return any(METRICS[name].reals for name in self.names)

    def check_limits(self) -> None:
        for name in self.names:
            if self.num is not None and not 1 <= self.num <= (limit := METRICS[name].max_samples):
                raise UserError(f"{name} takes 1 to {limit:,} samples, not {self.num:,}. Use a number in that range.")

    def plan_metric(self, name: str, fakes: Fakes, reals: Reals) -> MetricPlan:
        metric, reals = METRICS[name], reals if METRICS[name].reals else None
        subset_cause = "`num_real`" if self.num_real else name if metric.matched else None
        fake = fakes.select_source(name, "`num`" if self.num else None) if isinstance(fakes, StoredSet) else fakes
        real = reals.select_source(name, subset_cause) if isinstance(reals, StoredSet) else reals
        return MetricPlan(fake, real, *self.get_sample_counts(name, None if isinstance(fake, Samples) else fake, real))

    def get_sample_counts(
        self, name: str, fakes: ImageSet | Statistics | None, reals: ImageSet | Statistics | None
    ) -> tuple[int, int]:
        """The numbers of samples and of real images, which must be enough. A generator has no `fakes`."""
        self.check_limits()
        metric = METRICS[name]
        samples = min(self.num or metric.samples, fakes.count_images(False) if fakes else MAX_IMAGES)
        if metric.reals and reals is None:
            raise UserError(f"{name} compares with real images. Give them with `data`.")
        requested = min(self.num_real, metric.reals) if self.num_real else samples if metric.matched else metric.reals
        count = min(requested, reals.count_images(metric.matched)) if metric.reals and reals else 0
        if samples < metric.min_images or 0 < count < metric.min_images:
            shortage = f"{samples} samples" if samples < metric.min_images else f"{count} real images"
            raise UserError(
                f"{name} needs at least {metric.min_images} images, and has {shortage}. Use more, or omit it."
            )
        return samples, count

    def load_extractors(self, device: torch.device) -> Extractors:
        """Download and load the extractors of all metrics."""
        extractors = Extractors(self.weights, device)
        for name in self.names:
            if extractor := METRICS[name].feature_spec.extractor:
                try:
                    extractors[extractor]
                except UserError as error:
                    raise UserError(f"{error} Or do without {name}: `metrics=fd_pixels` needs no weights.") from error
        return extractors


class Evaluation:
    """Every process must make one, and call the same methods."""

    def __init__(self, request: Request, fakes: Fakes, reals: Reals, extractors: Extractors) -> None:
        self.request, self.fakes, self.extractors = request, fakes, extractors
        self.plans = {name: request.plan_metric(name, fakes, reals) for name in request.names}
        for source in {source for plan in self.plans.values() for source in plan[:2] if isinstance(source, Statistics)}:
            source.check_extractor(extractors)

    def get_setting(self, name: str) -> Record:
        """The entries of a record that must agree for two results to be comparable."""
        plan, extractor = self.plans[name], METRICS[name].feature_spec.extractor
        sampler = self.fakes.sampler if isinstance(self.fakes, Samples) else None
        labels = self.fakes.labels if isinstance(self.fakes, Samples) and self.fakes.G.c_dim else None
        return {
            "num_samples": plan.sample_count,
            "seed": self.request.seed,
            "sampler": sampler and sampler.model_dump(exclude_none=True),
            "extractor": extractor and self.extractors.get_identity(extractor)[0],
            "preprocessing": PREPROCESSING_VERSION if extractor else None,
            "bfloat16": self._uses_bfloat16(name),
            "labels_key": labels and hashlib.sha256(labels.values.astype("<f8").tobytes()).hexdigest()[:24],
            "data_key": plan.reals and plan.reals.compute_key(plan.real_count, self.request.verbose),
        }

    def compute_records(self, names: Sequence[str]) -> Iterator[Record]:
        started, settings = time.monotonic(), {name: self.get_setting(name) for name in names}
        plans = {name: self.plans[name] for name in names}
        with use_measurement_mode():
            real = self._compute_stats(
                {name: (plan.reals, plan.real_count) for name, plan in plans.items() if plan.reals}, "Real images"
            )
            fake = self._compute_stats(
                {name: (plan.fakes, plan.sample_count) for name, plan in plans.items()}, "Samples"
            )
        for name in names:
            inputs = ScoreInputs(fake[name], real.get(name, {}), self.request.seed, self.extractors.device)
            with distributed.synchronize_errors():
                record = self._make_record(name, inputs, settings[name])
            seconds = time.monotonic() - started
            yield record | {
                "total_time": seconds,
                "total_time_str": format_duration(seconds),
                "num_gpus": distributed.get_world_size(),
            }

    def _compute_stats(
        self, inputs: Mapping[str, tuple[Samples | ImageSet | Statistics, int]], label: str
    ) -> dict[str, FeatureStats]:
        """Make one pass over each source. `inputs` has a source and an image count for each metric."""
        needs = {
            name: StatsRequest(METRICS[name].feature_spec, count, METRICS[name].rows)
            for name, (_, count) in inputs.items()
        }
        results: dict[str, FeatureStats] = {}
        for source in {id(source): source for source, _ in inputs.values()}.values():
            own_needs = {name: need for name, need in needs.items() if inputs[name][0] is source}
            stats = source.compute_stats(
                [*dict.fromkeys(own_needs.values())], self.extractors, label if self.request.verbose else None
            )
            results |= {name: stats[need] for name, need in own_needs.items()}
        return results

    def _make_record(self, name: str, inputs: ScoreInputs, setting: Record) -> Record:
        metric, samples = METRICS[name], count_images(inputs.fake)
        reals = count_images(inputs.real) if inputs.real else None
        if any(count is not None and count < metric.min_images for count in (samples, reals)):
            raise UserError(
                f"{name} needs at least {metric.min_images} images, and fewer can be read. Replace the others."
            )
        results = dict(zip((name + suffix for suffix in metric.suffixes), metric.score(inputs), strict=True))
        if not all(map(math.isfinite, results.values())):
            raise UserError(f"{name} overflowed, because the features are too large. Check the extractor's weights.")
        caveats = self._list_caveats(name, samples)
        counts = {"num_samples": samples, "num_real": reals}
        return {"results": results, "metric": name, "standard": not caveats, "caveats": caveats} | setting | counts

    def _list_caveats(self, name: str, samples: int | None) -> list[str]:
        """Why a result is not the standard figure."""
        metric, (fakes, reals, _, real_count), caveats = METRICS[name], self.plans[name], []
        if samples not in (None, metric.samples):
            caveats.append(f"{samples} samples instead of {metric.samples}")
        if isinstance(reals, Statistics):
            real_count = reals.count or real_count
        if reals and real_count != (standard := min(metric.reals, reals.count_images(metric.matched))):
            caveats.append(f"{real_count} real images instead of {standard}")
        if any(isinstance(source, Statistics) and source.extractor is None for source in (fakes, reals)):
            caveats.append("statistics from another program")
        if metric.feature_spec.extractor and not self.extractors.get_identity(metric.feature_spec.extractor)[1]:
            caveats.append(f"other weights of {metric.feature_spec.extractor}")
        if self._uses_bfloat16(name):
            caveats.append("bfloat16 layers")
        if isinstance(self.fakes, Samples) and self.fakes.G.c_dim and self.fakes.labels is None:
            caveats.append("equally likely classes")
        return caveats

    def _uses_bfloat16(self, name: str) -> bool:
        is_reduced = isinstance(self.fakes, Samples) and not METRICS[name].float32
        return is_reduced and devices.get_reduced_dtype(self.extractors.device) == torch.bfloat16
