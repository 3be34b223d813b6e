"""Scales, pads and converts the weights of all of a network's convolutions in a few launches."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_utils import devices
from torch_utils.ops.runtime.streaming import find_kernel, run_job
from torch_utils.ops.weights.jobs import Pack, PackGradient, WeightFormat


def pack_weights(weights: tuple[Tensor, ...], formats: tuple[WeightFormat, ...]) -> tuple[Tensor, ...]:
    """Each of `weights` in its format; the portable path leaves the type and the layout to `conv2d`.

    If a format has no gain, one more tensor follows: the results' squares summed over the taps, as
    `[layers, outputs, inputs]` with zero padding.
    """
    job, device = Pack(weights, formats), weights[0].device
    if not devices.is_accelerator(device) or find_kernel(job, device) is None:
        return job.compute_portable()[:-1] if job.normalizes else job.compute_portable()
    return _Pack.apply(formats, *weights)


class _Pack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, formats: Sequence[WeightFormat], *weights: Tensor) -> tuple[Tensor, ...]:
        job = Pack(weights, formats)
        results = run_job(job, weights[0].device)
        ctx.formats = formats
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(results[-1] if job.normalizes else None, *weights)
        frozen = (result for result, needed in zip(results, ctx.needs_input_grad[1:], strict=False) if not needed)
        ctx.mark_non_differentiable(*frozen)
        return results[: len(weights) + job.normalizes]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        row_gains, *weights = ctx.saved_tensors
        d_energy = None if row_gains is None else gradients[-1]
        job = PackGradient(Pack(weights, ctx.formats), gradients[: len(weights)], d_energy, row_gains)
        return None, *(job.compute_portable() if torch.is_grad_enabled() else run_job(job, weights[0].device))
