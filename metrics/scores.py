"""Computes scores from features or from their statistics."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from torch_utils import distributed

KID_SUBSETS, KID_SUBSET_SIZE = 100, 1000
IS_SPLITS = 10
NEIGHBOR = 3  # The distance to this neighbor is the radius of a feature's ball.
BLOCK = 4096  # Rows of features whose distances are found at once.


def compute_frechet_distance(mean_1: Tensor, covariance_1: Tensor, mean_2: Tensor, covariance_2: Tensor) -> float:
    """The squared Fréchet distance between two Gaussians (Heusel et al. 2017, Equation 6).

    With covariances A A' and B B', the trace of the root of their product is the sum of the singular values of A' B.
    That is real and finite whatever their ranks.
    """
    cross = _factorize_covariance(covariance_1).T @ _factorize_covariance(covariance_2)
    gram = cross @ cross.T if len(cross) <= cross.shape[1] else cross.T @ cross
    cross_trace = torch.linalg.eigvalsh(gram).clamp(min=0).sqrt().sum()
    return max(
        float((mean_1 - mean_2).square().sum() + covariance_1.trace() + covariance_2.trace() - 2 * cross_trace), 0.0
    )


def _factorize_covariance(covariance: Tensor) -> Tensor:
    """`[features, rank]`, by Cholesky's method with pivoting."""
    from scipy.linalg.lapack import dpstrf

    triangle, pivots, rank, _ = dpstrf(covariance.numpy(), lower=True)
    return torch.from_numpy(np.tril(triangle[:, :rank])[np.argsort(pivots)])


def compute_kernel_distance(fake: Tensor, real: Tensor, rng: np.random.Generator, device: torch.device) -> float:
    """The unbiased squared MMD under a cubic kernel, averaged over subsets (Bińkowski et al. 2018)."""
    size = min(len(fake), len(real), KID_SUBSET_SIZE)
    subsets = 1 if len(fake) == len(real) == size else KID_SUBSETS

    def compute_kernel(a: Tensor, b: Tensor) -> Tensor:
        return ((a @ b.T).double() / a.shape[1] + 1) ** 3

    total = 0.0
    for _ in range(subsets):
        x, y = (rows[torch.from_numpy(rng.choice(len(rows), size, replace=False))].to(device) for rows in (fake, real))
        within = compute_kernel(x, x) + compute_kernel(y, y)
        total += float((within.sum() - within.trace()) / (size * (size - 1)) - 2 * compute_kernel(x, y).mean())
    return total / subsets


def compute_inception_score(logits: Tensor) -> tuple[float, float]:
    """The mean and the standard deviation over ten splits (Salimans et al. 2016)."""
    scores = []
    for split in range(IS_SPLITS):
        log_p = (
            logits[split * len(logits) // IS_SPLITS : (split + 1) * len(logits) // IS_SPLITS].double().log_softmax(1)
        )
        log_marginal = log_p.logsumexp(0) - math.log(len(log_p))
        scores.append(float((log_p.exp() * (log_p - log_marginal)).sum(1).mean().exp()))
    return float(np.mean(scores)), float(np.std(scores))


def compute_precision_recall(fake: Tensor, real: Tensor, device: torch.device) -> tuple[float, float]:
    """The fraction of each set in a ball of the other (Kynkäänniemi et al. 2019). Every process must call this."""
    fake_radii, real_radii = (compute_neighbor_distances(rows, NEIGHBOR, device).to(device) for rows in (fake, real))
    precise, recalled = (torch.zeros(len(rows), dtype=torch.int32, device=device) for rows in (fake, real))
    with distributed.synchronize_errors():
        for rows, columns, distances in iterate_distance_blocks(fake, real, device):
            precise[rows] |= (distances <= real_radii[columns]).any(1)
            recalled[columns] |= (distances <= fake_radii[rows, None]).any(0)
    precision, recall = (float(distributed.all_reduce_max(hits).double().mean()) for hits in (precise, recalled))
    return precision, recall


def compute_neighbor_distances(features: Tensor, k: int, device: torch.device) -> Tensor:
    """The squared distance from each row to its `k`-th nearest other row. Every process must call this."""
    with distributed.synchronize_errors():
        distances = find_nearest(features, features, k + 1, device)[0][:, k]
    return distributed.all_reduce_sum(distances.nan_to_num(posinf=0))


def find_nearest(queries: Tensor, features: Tensor, k: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Squared distances to the `k` nearest features, and their indices. Other processes' queries get infinity."""
    best = torch.full((len(queries), k), math.inf, device=device)
    indices = torch.zeros_like(best, dtype=torch.long)
    for rows, columns, distances in iterate_distance_blocks(queries, features, device):
        closest = distances.topk(min(k, distances.shape[1]), largest=False)
        best[rows], chosen = torch.cat([best[rows], closest.values], 1).topk(k, largest=False)
        indices[rows] = torch.cat([indices[rows], closest.indices + columns.start], 1).gather(1, chosen)
    return best.cpu(), indices.cpu()


def iterate_distance_blocks(
    first: Tensor, second: Tensor, device: torch.device
) -> Iterator[tuple[slice, slice, Tensor]]:
    """Squared distances from this process's slice of `first` to all of `second`, a block at a time."""
    own_rows = distributed.get_rank_slice(len(first))
    center = first[:BLOCK].mean(0).to(device)  # Near the origin, the products lose less to rounding.
    for column in range(0, len(second), BLOCK):
        y = second[column : column + BLOCK].to(device) - center
        for row in range(own_rows.start, own_rows.stop, BLOCK):
            x = first[row : min(row + BLOCK, own_rows.stop)].to(device) - center
            distances = torch.addmm(y.square().sum(1), x, y.T, alpha=-2).add_(x.square().sum(1, keepdim=True))
            yield slice(row, row + len(x)), slice(column, column + len(y)), distances.clamp_(min=0)


def compute_trimmed_mean(values: Tensor) -> float:
    """Without the lowest and the highest 1%."""
    ordered = values.flatten().double().sort().values
    low, high = math.floor(0.01 * (len(ordered) - 1)), math.ceil(0.99 * (len(ordered) - 1))
    return float(ordered[(ordered >= ordered[low]) & (ordered <= ordered[high])].mean())
