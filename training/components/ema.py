"""Exponential moving averages of the generator."""

import copy

import torch
from torch import Tensor

from aliasfree.networks import BaseGenerator
from torch_utils.modules import list_mutable_buffers
from training.config.resolved import ResolvedOptimizer


class Ema:
    """Averages the buffers of `G` with its parameters: a layer's magnitude suits only the weights of its own time."""

    def __init__(self, G: BaseGenerator, options: ResolvedOptimizer, kimg: float) -> None:
        self.G, self._batch, self._half_life = copy.deepcopy(G).eval().requires_grad_(False), options.batch, kimg * 1000
        self._rampup = options.ema_rampup * (kimg / options.ema_kimg if options.ema_kimg else 1)
        self._averaged = _list_tensors(self.G, is_float=True), _list_tensors(G, is_float=True)
        self._copied = _list_tensors(self.G, is_float=False), _list_tensors(G, is_float=False)

    def update(self, image_count: int) -> None:
        half_life = min(self._half_life, image_count * self._rampup) if self._rampup else self._half_life
        decay = 0.5 ** (self._batch / half_life) if half_life else 0
        torch._foreach_lerp_(*self._averaged, 1 - decay)
        if self._copied[0]:
            torch._foreach_copy_(*self._copied)


def _list_tensors(G: BaseGenerator, *, is_float: bool) -> list[Tensor]:
    return [tensor for tensor in (*G.parameters(), *list_mutable_buffers(G)) if tensor.is_floating_point() == is_float]
