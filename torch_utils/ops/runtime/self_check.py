"""Compares a kernel's results with those of its op's reference implementation."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_utils.ops.runtime.errors import KernelError

TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}  # Relative L2 errors of outputs.


class CheckResult(NamedTuple):
    label: str  # Of the compared tensors.
    error: float
    tolerance: float


def require_tolerances(kernel_name: str, results: Sequence[CheckResult]) -> None:
    """Raises `KernelError` unless every error is below its tolerance. NaN is not."""
    for label, error, tolerance in results:
        if not error < tolerance:
            raise KernelError(
                f"the {kernel_name} kernel failed its self-check "
                f"(relative error {error:.1g} in {label}, tolerance {tolerance:.1g})"
            )


def compute_max_error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The largest relative L2 error of the pairs, or NaN if any is NaN."""
    pairs = ((a.detach().cpu().float(), b.detach().float()) for a, b in zip(actual, expected, strict=True))
    return torch.stack([(a - b).norm() / b.norm() for a, b in pairs]).max().item()


def draw_normal(rng: torch.Generator, dtype: torch.dtype, *size: int) -> Tensor:
    """Standard normal float32 values that `dtype` represents exactly, so kernel and reference get equal inputs."""
    return torch.randn(size, generator=rng, dtype=torch.float32).to(dtype).float()
