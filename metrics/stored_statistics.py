"""Feature statistics in an `.npz` file: `mu` and `sigma`, as pytorch-fid and ADM's evaluator store them."""

import hashlib
import math
import zipfile
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from aliasfree.extractors import Extractors
from aliasfree.extractors.networks import PREPROCESSING_VERSION
from dnnlib.errors import UserError
from metrics.catalog import ALL, METRICS
from metrics.feature_stats import FeatureStats, StatsRequest
from metrics.image_sets import ImageSet
from metrics.npz_reading import IMAGES_KEY, get_npz_path, has_member, open_npz, read_member

FOREIGN_FEATURES = "inception"  # Assumed for a file that names none.
PROBE_SIDE = 16


@dataclass(frozen=True, eq=False)
class Statistics:
    """`sigma` divides by N - 1. Only our own files have the fields after it."""

    path: Path
    mu: np.ndarray
    sigma: np.ndarray
    count: int | None = None
    features: str = FOREIGN_FEATURES
    extractor: str | None = None
    preprocessing: int | None = None

    def count_images(self, with_mirrored: bool) -> int:
        return self.count or ALL

    def compute_key(self, count: int, verbose: bool = False) -> str:
        return hashlib.sha256(self.mu.tobytes() + self.sigma.tobytes()).hexdigest()[:24]

    def compute_stats(
        self, needs: Collection[StatsRequest], extractors: Extractors, label: str | None
    ) -> dict[StatsRequest, FeatureStats]:
        """An unknown count is infinite, which makes the biased and the unbiased covariance both `sigma`."""
        count = self.count or math.inf
        stats = {"mean": self.mu, "covariance": self.sigma * (1 - 1 / count), "count": np.float64(count)}
        return {need: {key: torch.as_tensor(value) for key, value in stats.items()} for need in needs}

    def check_extractor(self, extractors: Extractors) -> None:
        remedy = "Compute them again from the images"
        if self.extractor not in (None, extractor := extractors.get_identity(self.features)[0]):
            raise UserError(
                f"The statistics in {self.path} are of the weights {self.extractor}, not {extractor}. {remedy}."
            )
        if self.preprocessing not in (None, PREPROCESSING_VERSION):
            raise UserError(
                f"The statistics in {self.path} are of preprocessing version {self.preprocessing}, "
                f"not {PREPROCESSING_VERSION}. {remedy}."
            )
        width = extractors[self.features](torch.zeros(1, 3, PROBE_SIDE, PROBE_SIDE, device=extractors.device)).shape[1]
        if len(self.mu) != width:
            raise UserError(
                f"The statistics in {self.path} have {len(self.mu)} features, and {self.features} has {width}. "
                f"{remedy}."
            )


class StoredSet:
    """A file of statistics, which may also hold images, as ADM's reference batches do."""

    def __init__(self, statistics: Statistics, open_images: Callable[[], ImageSet | None] | None) -> None:
        self.statistics, self._open_images = statistics, open_images

    @cached_property
    def images(self) -> ImageSet | None:
        return self._open_images() if self._open_images else None

    def select_source(self, name: str, subset_cause: str | None) -> Statistics | ImageSet:
        """Return the statistics if they serve the metric `name`, and else the images."""
        metric, features = METRICS[name], self.statistics.features
        if metric.rows:
            cause = f"{name} needs the features of each image"
        elif metric.feature_spec.extractor != features:
            cause = f"{name} needs {metric.feature_spec.extractor} features, not those of {features}"
        elif subset_cause:
            cause = f"{subset_cause} selects a subset of the images"
        else:
            return self.statistics
        if self.images is None:
            raise UserError(f"{cause}, and {self.statistics.path} holds only statistics. Give the images instead.")
        return self.images


def open_image_source[Source: ImageSet | None](source: object, open_images: Callable[[], Source]) -> Source | StoredSet:
    """Return `open_images()`, unless `source` is a file of statistics."""
    if path := get_npz_path(source):
        with open_npz(path) as archive:
            if has_member(archive, "mu") or has_member(archive, "sigma"):
                return StoredSet(
                    _read_statistics(path, archive), open_images if has_member(archive, IMAGES_KEY) else None
                )
    return open_images()


def _read_statistics(path: Path, archive: zipfile.ZipFile) -> Statistics:
    mu, sigma = read_member(archive, "mu"), read_member(archive, "sigma")
    if mu is None or sigma is None:
        raise UserError("it holds only one of mu and sigma. Save both.")
    if mu.ndim != 1 or not mu.size or sigma.shape != mu.shape * 2 or {mu.dtype.kind, sigma.dtype.kind} != {"f"}:
        raise UserError(
            f"its mu is {mu.dtype!s:.60} {list(mu.shape)} and its sigma {sigma.dtype!s:.60} {list(sigma.shape)}. "
            "Save floating-point [features] and [features, features]."
        )
    mu, sigma = mu.astype(np.float64), sigma.astype(np.float64)
    if not (np.isfinite(mu).all() and np.isfinite(sigma).all()):
        raise UserError("its statistics have NaN or infinite values. Compute them again.")
    tolerance = 1e-5 * np.abs(sigma).max() + 1e-12
    if np.abs(sigma - sigma.T).max() > tolerance or sigma.diagonal().min() < -tolerance:
        raise UserError("its sigma is not a covariance matrix. Compute it again.")
    metadata: dict[str, Any] = {}
    for key, value_type in (("count", int), ("features", str), ("extractor", str), ("preprocessing", int)):
        if (value := read_member(archive, key)) is not None:
            metadata[key] = value_type(value.item())
    if metadata.get("count", 2) < 2:
        raise UserError(f"its count is {metadata['count']}, and a covariance needs at least 2 images.")
    return Statistics(path, mu, sigma, **metadata)
