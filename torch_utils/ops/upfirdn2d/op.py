"""Upsample, filter and downsample images."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_utils.ops.argument_errors import build_image_error
from torch_utils.ops.runtime.streaming import run_job
from torch_utils.ops.upfirdn2d.geometry import Padding, get_adjoint_padding, get_filter_size, get_output_size
from torch_utils.ops.upfirdn2d.job import Resample


def upfirdn2d(
    x: Tensor,
    f: Tensor | None,
    up: int = 1,
    down: int = 1,
    padding: int | Sequence[int] = 0,
    flip_filter: bool = False,
    gain: float = 1,
    impl: str = "cuda",
    *,
    portable: bool = False,
) -> Tensor:
    """Insert `up - 1` zeros after each pixel of `x`, pad, convolve with `gain * f`, and keep every `down`-th pixel.

    `x` is `[batch, channels, height, width]`. A 1-D filter acts on both axes, and `None` is the identity.
    `flip_filter` correlates instead. The result can be differentiated by `x` any number of times.
    Short filters run on a kernel unless `portable` is true or `impl` is "ref".
    An invalid argument raises `UserError`.
    """
    if x.ndim != 4 or not x.is_floating_point():
        raise build_image_error("x", x)
    padding, portable = Padding.parse(padding), portable or impl == "ref"
    get_output_size(x.shape[2:], get_filter_size(f), up, down, padding)
    return _Resample.apply(x, x.new_ones(1, 1) if f is None else f, up, down, padding, not flip_filter, gain, portable)


class _Resample(torch.autograd.Function):
    """Each derivative is another resampling. Autograd's own second derivative would loop over the channels."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, f: Tensor, up: int, down: int, padding: Padding, flip: bool, gain: float, portable: bool
    ) -> Tensor:
        adjoint = get_adjoint_padding(x.shape[2:], get_filter_size(f), up, down, padding)
        ctx.adjoint = down, up, adjoint, not flip, gain, portable
        ctx.save_for_backward(f)

        def resample(job: Resample) -> Tensor:
            return (job.compute_portable() if portable else run_job(job, x.device))[0]

        left, right, top, bottom = padding
        if f.ndim == 2:
            return resample(Resample(x, f, (up, up), (down, down), padding, flip, gain))
        x = resample(Resample(x, f[None, :], (1, up), (1, down), (left, right, 0, 0), flip, math.sqrt(gain)))
        return resample(Resample(x, f[:, None], (up, 1), (down, 1), (0, 0, top, bottom), flip, math.sqrt(gain)))

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return _Resample.apply(dy, *ctx.saved_tensors, *ctx.adjoint), *(None,) * 7
