"""Accumulates a phase's gradients over micro-batches and processes, as one flat tensor."""

from collections.abc import Mapping

import torch
from torch import Tensor

from torch_utils import distributed
from training.components.loss_scale import LossScale

GRADIENT_LIMIT = 1e5  # Replaces an infinite gradient, in a run without loss scaling.


class GradientAccumulator:
    """The gradients of one optimizer step. The same parameters must have one in every micro-batch and process."""

    def __init__(self, micro_batch_count: int) -> None:
        self._count = micro_batch_count
        self._total: Tensor | None = None

    def add(self, flat: Tensor) -> None:
        """`flat` may be overwritten by the next micro-batch."""
        if self._total is None:
            self._total = flat.clone() if self._count > 1 else flat
        else:
            self._total += flat

    def compute_mean(
        self, parameters: Mapping[str, Tensor], loss_scale: LossScale | None
    ) -> tuple[dict[str, Tensor], Tensor | None]:
        """The mean gradient of each of `parameters`, and the overflow flag if there is a `loss_scale`."""
        assert self._total is not None
        total, count, overflow = (
            distributed.all_reduce_sum(self._total),
            self._count * distributed.get_world_size(),
            None,
        )
        if loss_scale:
            overflow = loss_scale.unscale(total, count)
        else:
            (total.div_(count) if count > 1 else total).nan_to_num_(0, GRADIENT_LIMIT, -GRADIENT_LIMIT)
        return dict(zip(parameters, distributed.split_views(total, list(parameters.values())), strict=True)), overflow


def flatten_into(buffer: Tensor, gradients: list[Tensor]) -> Tensor:
    """The start of `buffer`, filled with `gradients` end to end."""
    count = sum(gradient.numel() for gradient in gradients)
    return torch.cat([gradient.flatten() for gradient in gradients], out=buffer[:count])
