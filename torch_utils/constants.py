"""Caches constant tensors on each device, so that a pass needs no launch and no upload for them."""

from collections.abc import Callable, Hashable
from functools import cache

import torch
from torch import Tensor


def get_constant(build: Callable[..., Tensor], device: torch.device, *settings: Hashable) -> Tensor:
    """`build(*settings)`, which runs on the CPU, on `device`. The caller must not modify it."""
    if torch.compiler.is_compiling():  # Traced tensors have no values to cache.
        return build(*settings).to(device)
    return _build_constant(build, device, settings)


@cache  # Unbounded, because a CUDA graph keeps the addresses.
def _build_constant(build: Callable[..., Tensor], device: torch.device, settings: tuple[Hashable, ...]) -> Tensor:
    with torch.inference_mode(False), torch.device("cpu"):
        return build(*settings).to(device)
