import numpy as np
import pytest
import scipy.linalg
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_fidelity import metric_fid, metric_isc, metric_kid, metric_prc

from metrics import scores
from metrics.feature_stats import Batch, FeatureSpec, StatsRequest, collect_stats

CPU = torch.device("cpu")


def draw_features(count, width, seed, shift=0.0):
    """Correlated and positive, as a network's are."""
    mixing = torch.randn(width, width, generator=torch.Generator().manual_seed(width)) / width**0.5
    return (torch.randn(count, width, generator=torch.Generator().manual_seed(seed)) @ mixing + shift).relu()


class IndexBatch(Batch):
    def get_pixels(self):
        raise AssertionError


def compute_moments(rows, step=100):
    need = StatsRequest(FeatureSpec(None, lambda batch, _: rows[batch.indices]), len(rows), rows=False)
    batches = [IndexBatch(part.tolist()) for part in torch.arange(len(rows)).split(step)]
    stats = collect_stats(lambda _: batches, [need], None, None)[need]
    return stats["mean"], stats["covariance"]


def test_fid_matches_torch_fidelity():
    a, b = draw_features(3000, 64, 0), draw_features(2000, 64, 1, 0.3) * 1.2
    statistics = map(metric_fid.fid_features_to_statistics, (a, b))
    (expected,) = metric_fid.fid_statistics_to_metric(*statistics, False).values()
    assert scores.compute_frechet_distance(*compute_moments(a), *compute_moments(b)) == pytest.approx(
        expected, rel=1e-3
    )


@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 24), st.integers(1, 9))
def test_frechet_distance_at_any_rank(first, second, width, step):
    """The trace term is also the sum of the singular values of the product of the centered samples."""
    a, b = draw_features(first, width, 0).double() + 100, draw_features(second, width, 1, 0.3).double() + 100
    x, y = ((rows - rows.mean(0)) / len(rows) ** 0.5 for rows in (a, b))
    expected = (a.mean(0) - b.mean(0)).square().sum() + x.square().sum() + y.square().sum()
    expected -= 2 * scipy.linalg.svdvals(x @ y.T).sum()
    assert scores.compute_frechet_distance(*compute_moments(a, step), *compute_moments(b, step)) == pytest.approx(
        float(expected), abs=1e-4
    )
    assert 0 <= scores.compute_frechet_distance(*compute_moments(a, step), *compute_moments(a)) < 1e-4


def test_kid_matches_torch_fidelity(monkeypatch):
    a, b = draw_features(600, 32, 0), draw_features(500, 32, 1, 0.3)
    whole = metric_kid.kid_features_to_metric(a[:500], b, kid_subsets=1, kid_subset_size=500, verbose=False)
    rng = np.random.default_rng(0)
    assert scores.compute_kernel_distance(a[:500], b, rng, CPU) == pytest.approx(
        whole[metric_kid.KEY_METRIC_KID_MEAN], rel=1e-3
    )
    monkeypatch.setattr(scores, "KID_SUBSET_SIZE", 100)
    mean, std = metric_kid.kid_features_to_metric(a, b, kid_subset_size=100, verbose=False).values()
    assert scores.compute_kernel_distance(a, b, rng, CPU) == pytest.approx(mean, abs=0.5 * std)


def test_inception_score_matches_torch_fidelity():
    logits = 3 * torch.randn(503, 20)
    expected = tuple(metric_isc.isc_features_to_metric(logits, shuffle=False).values())
    assert scores.compute_inception_score(logits) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("block", [2, 77, 4096])
def test_precision_and_recall_match_torch_fidelity(block, monkeypatch):
    monkeypatch.setattr(scores, "BLOCK", block)
    fake, real = (
        draw_features(30 if block == 2 else 300, 16, 0, 0.5) * 0.8,
        draw_features(41 if block == 2 else 400, 16, 1),
    )
    expected = metric_prc.prc_features_to_metric(fake, real, verbose=False)
    assert scores.compute_precision_recall(fake, real, CPU) == pytest.approx(
        (expected["precision"], expected["recall"])
    )


def test_a_collapsed_generator_has_high_precision_and_low_recall():
    real = draw_features(500, 32, 0)
    precision, recall = scores.compute_precision_recall(
        real[:3].repeat(100, 1) + 1e-3 * torch.randn(300, 32), real, CPU
    )
    assert precision == 1 and recall < 0.01


@given(st.integers(1, 500))
def test_the_trimmed_mean_drops_a_percentile_at_each_end(count):
    values = torch.randn(count, generator=torch.Generator().manual_seed(count)).exp().double().numpy()
    low, high = np.percentile(values, 1, method="lower"), np.percentile(values, 99, method="higher")
    assert scores.compute_trimmed_mean(torch.tensor(values)) == pytest.approx(
        values[(values >= low) & (values <= high)].mean()
    )
