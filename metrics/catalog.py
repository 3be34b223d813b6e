"""The metrics by name."""

import sys
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from aliasfree import defaults
from aliasfree.extractors import Extractors, lpips
from aliasfree.families import FamilyConfig
from aliasfree.networks.sizes import format_size
from aliasfree.parameters import MAX_IMAGES
from dnnlib.errors import UserError
from metrics import equivariance, path_length, scores
from metrics.feature_stats import Batch, FeatureSpec, FeatureStats

ALL = sys.maxsize
MAX_STORED_SAMPLES = 1_000_000  # For metrics that keep 4 to 16 kB of features for each sample.


class ScoreInputs(NamedTuple):
    fake: FeatureStats
    real: FeatureStats
    seed: int
    device: torch.device


class Metric(NamedTuple):
    feature_spec: FeatureSpec
    score: Callable[[ScoreInputs], tuple[float, ...]]
    template: str  # Formats the scores.
    suffixes: tuple[str, ...] = ("",)  # Of the results' keys.
    rows: bool = True  # Whether it needs more than a mean and a covariance.
    samples: int = defaults.METRIC_SAMPLES
    max_samples: int = MAX_IMAGES
    reals: int = 0  # At most.
    matched: bool = False  # Takes as many real images as samples, and mirrored ones if it runs out.
    min_images: int = 1  # Images on either side.
    min_side: int = 1  # In pixels. Smaller images leave no pixels to compare.
    capability: str | None = None  # The property of `FamilyConfig` that it needs, if images are not enough.
    partitioned: bool = False  # Whether the score depends on random subsets or splits.
    float32: bool = False  # Whether the generator runs in float32 whatever the precision.
    better: int = 0  # The direction of higher quality, if the first score ranks snapshots.


def _compute_frechet(inputs: ScoreInputs) -> tuple[float]:
    return (scores.compute_frechet_distance(*(stats[key] for stats in inputs[:2] for key in ("mean", "covariance"))),)


def _compute_unbiased_frechet(inputs: ScoreInputs) -> tuple[float]:
    """dgm-eval's covariances divide by N - 1, and StyleGAN3's by N."""
    fake, real = ((stats["mean"], stats["covariance"] / (1 - 1 / float(stats["count"]))) for stats in inputs[:2])
    return (scores.compute_frechet_distance(*fake, *real),)


def _compute_kid(inputs: ScoreInputs) -> tuple[float]:
    fake, real, seed, device = inputs
    return (scores.compute_kernel_distance(fake["rows"], real["rows"], np.random.default_rng(seed), device),)


def _compute_precision_recall(inputs: ScoreInputs) -> tuple[float, float]:
    return scores.compute_precision_recall(inputs.fake["rows"], inputs.real["rows"], inputs.device)


def _compute_logits(batch: Batch, extractors: Extractors) -> Tensor:
    return extractors["inception"].compute_logits(batch.compute_features(extractors, "inception"))


def _make_frechet_metric(extractor: str, name: str) -> Metric:
    return Metric(FeatureSpec(extractor), _compute_frechet, name + ": {:.4g}", rows=False, reals=ALL, better=-1)


def _make_equivariance_metric(function: Callable[..., Tensor], name: str, min_side: int = 1) -> Metric:
    return Metric(
        FeatureSpec(None, function),
        lambda inputs: (equivariance.compute_pooled_psnr(inputs.fake["rows"]),),
        name + ": {:.1f} dB",
        min_side=min_side,
        capability="has_input_transform",
    )


_FID = _make_frechet_metric("inception", "FID")
_KID = Metric(
    FeatureSpec("inception"),
    _compute_kid,
    "KID: {:.4g}",
    reals=scores.KID_SUBSETS * scores.KID_SUBSET_SIZE,  # The subsets cannot hold more.
    min_images=2,
    max_samples=MAX_STORED_SAMPLES,
    partitioned=True,
    better=-1,
)
_PR = Metric(
    FeatureSpec("vgg16"),
    _compute_precision_recall,
    "Precision: {:.3f}, recall: {:.3f}",
    ("_precision", "_recall"),
    reals=200_000,
    min_images=scores.NEIGHBOR + 1,
    max_samples=MAX_STORED_SAMPLES,
)

METRICS = {
    "fid50k_full": _FID,
    "kid50k_full": _KID,
    "pr50k3_full": _PR,
    "ppl2_wend": Metric(
        FeatureSpec("lpips", path_length.compute_lengths),
        lambda inputs: (scores.compute_trimmed_mean(inputs.fake["rows"]),),
        "PPL: {:.4g}",
        min_side=lpips.MIN_SIDE,
        float32=True,
        capability="has_mapping",
    ),
    "is50k": Metric(
        FeatureSpec("inception", _compute_logits),
        lambda inputs: scores.compute_inception_score(inputs.fake["rows"]),
        "IS: {:.3f} +- {:.3f}",
        ("_mean", "_std"),
        min_images=scores.IS_SPLITS,
        max_samples=MAX_STORED_SAMPLES,
        partitioned=True,
        better=1,
    ),
    "fd_dinov2": _make_frechet_metric("dinov2", "FD-DINOv2")._replace(score=_compute_unbiased_frechet, min_images=2),
    "fd_pixels": _make_frechet_metric("pixels", "Pixel distance")._replace(samples=10_000, reals=10_000),
    "eqt50k_int": _make_equivariance_metric(equivariance.measure_integer_shift, "EQ-T"),
    "eqt50k_frac": _make_equivariance_metric(equivariance.measure_fractional_shift, "EQ-T frac", min_side=8),
    "eqr50k": _make_equivariance_metric(equivariance.measure_rotation, "EQ-R", min_side=14),
    "fid50k": _FID._replace(reals=50_000, matched=True),
    "kid50k": _KID._replace(reals=50_000, matched=True),
    "pr50k3": _PR._replace(reals=50_000, matched=True),
}


def check_metric_names(names: Iterable[str], G: FamilyConfig | None = None) -> None:
    """Refuse a metric that does not exist, or that cannot measure the generator `G`."""
    for name in names:
        if name not in METRICS:
            raise UserError(f"There is no metric '{name}'. Choose from {', '.join(METRICS)} or none.")
        if G and (capability := METRICS[name].capability) and not getattr(G, capability):
            part = capability.removeprefix("has_").replace("_", " ")
            raise UserError(
                f"{name} cannot measure a {G.model} model, which has no {part} that aliasfree can use. Omit it."
            )
        if G and min(G.img_size) < (min_side := METRICS[name].min_side):
            raise UserError(f"{name} needs images of {min_side} pixels a side, not {format_size(G.img_size)}. Omit it.")
