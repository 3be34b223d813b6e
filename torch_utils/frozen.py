"""Caches tensors derived from parameters during inference."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

Weights = Tensor | tuple[Tensor, ...]


class FrozenWeights:
    """The cache. No parameter may change during its lifetime: version counters would miss writes to `.data`."""

    def __init__(self) -> None:
        self._results: dict[Hashable, Any] = {}
        self._constants: dict[int, Tensor] = {}  # Kept alive, so that their ids are not reused.

    @contextmanager
    def enable_cache(self) -> Iterator[None]:
        token = _active_cache.set(self)
        try:
            yield
        finally:
            _active_cache.reset(token)

    def get_result[Result](
        self, function: Callable[..., Result], weights: Weights, settings: tuple[Hashable, ...]
    ) -> Result:
        inputs = weights if isinstance(weights, tuple) else (weights,)
        if not all(isinstance(weight, nn.Parameter) or id(weight) in self._constants for weight in inputs):
            return function(weights, *settings)
        if (key := (function, *map(id, inputs), settings)) not in self._results:
            result = self._results[key] = function(weights, *settings)
            for tensor in (*inputs, *(result if isinstance(result, tuple) else [result])):
                self._constants[id(tensor)] = tensor
        return self._results[key]


_active_cache: ContextVar[FrozenWeights | None] = ContextVar("frozen weights", default=None)


def get_cached_transform[Result](function: Callable[..., Result], weights: Weights, *settings: Hashable) -> Result:
    """`function(weights, *settings)`, a tensor or a tuple. `weights` are parameters or earlier results."""
    frozen = None if torch.compiler.is_compiling() else _active_cache.get()
    if frozen is None or torch.is_grad_enabled():
        return function(weights, *settings)
    return frozen.get_result(function, weights, settings)
