"""Statistics of the values that training reports, gathered without waiting for the device."""

import math
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from torch_utils import distributed

Summary = dict[str, dict[str, float]]


class Stats:
    def __init__(self) -> None:
        self.moments: dict[str, list[float]] = {}  # Count, sum and sum of squares of the finite values.
        self._pending: dict[str, list[Tensor]] = defaultdict(list)

    def record_values(self, values: Mapping[str, Tensor]) -> None:
        for name, value in values.items():
            self._pending[name].append(value.detach().flatten())

    def reduce_pending(self) -> set[str]:
        """Fetch what every rank has recorded, and return the names that had a value that is not finite."""
        names = sorted(self._pending)
        rows = [_compute_moments(torch.cat(self._pending.pop(name))) for name in names]
        totals = distributed.all_reduce_sum(torch.stack(rows)).tolist() if rows else []
        for name, (*moments, _) in zip(names, totals, strict=True):
            self.moments[name] = [a + b for a, b in zip(self.moments.get(name, [0, 0, 0]), moments, strict=True)]
        return {name for name, (*_, nonfinite_count) in zip(names, totals, strict=True) if nonfinite_count}

    def pop_summary(self) -> Summary:
        """Summarize what has been reduced, and reset it."""
        moments, self.moments = self.moments, {}
        return {
            name: {
                "num": int(count),
                "mean": total / count,
                "std": math.sqrt(max(squares / count - (total / count) ** 2, 0)),
            }
            for name, (count, total, squares) in moments.items()
            if count
        }


def summarize_scalars(values: Mapping[str, float]) -> Summary:
    return {name: {"num": 1, "mean": value, "std": 0.0} for name, value in values.items()}


def _compute_moments(values: Tensor) -> Tensor:
    finite = values.isfinite()
    values = torch.where(finite, values, 0).double()
    return torch.stack([finite.sum(), values.sum(), values.square().sum(), (~finite).sum()])
