"""Scales, a bias, noise, a leaky ReLU and a clamp, in one pass over memory."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_utils.ops.activation.jobs import Activate, ActivationSettings, Gate, GateGradient
from torch_utils.ops.argument_errors import build_image_error, build_operand_error
from torch_utils.ops.gradients import get_needed_gradients
from torch_utils.ops.runtime.streaming import find_kernel, run_job


def activate(
    x: Tensor,
    *,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    noise: Tensor | None = None,
    strength: Tensor | None = None,
    post: Tensor | None = None,
    gain: float = 1,
    slope: float = 1,
    clamp: float | None = None,
) -> Tensor:
    """`post * clamp(leaky_relu(gain * (x * scale + bias + strength * noise)))`, with derivatives of any order.

    `scale` and `post` are `[batch, channels]`, `bias` is `[channels]`, `noise` is `[batch or 1, 1, height, width]` and
    `strength` is a scalar. The gradients follow from the result, so `x` is not kept; that needs `scale` and `post` to
    be nonzero. An operand of another shape raises `UserError`.
    """
    if x.ndim != 4 or not x.is_floating_point():
        raise build_image_error("x", x)
    batch, channels, *size = x.shape
    valid_shapes: list[tuple[str, Tensor | None, list[tuple[int, ...]]]] = [
        ("scale", scale, [(batch, channels)]),
        ("bias", bias, [(channels,)]),
        ("noise", noise, [(1, 1, *size), (batch, 1, *size)]),
        ("strength", strength, [()]),
        ("post", post, [(batch, channels)]),
    ]
    for name, tensor, shapes in valid_shapes:
        if tensor is not None and (tensor.device != x.device or not any(tensor.shape == shape for shape in shapes)):
            raise build_operand_error(name, tensor, shapes[-1], x.device)
    job = Activate(
        x, scale, bias, noise, None if noise is None else strength, post, ActivationSettings(gain, slope, clamp)
    )
    kernel = None if noise is not None and noise.requires_grad else find_kernel(job, x.device)
    return job.compute_portable()[0] if kernel is None else _Activate.apply(*job, kernel)


class _Activate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        job, kernel = Activate(*arguments[:-1]), arguments[-1]
        (y,), ctx.settings = job.launch(kernel), job.settings
        ctx.save_for_backward(y, *job[1:6])
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        y, scale, bias, noise, strength, post = operands = ctx.saved_tensors
        _, needs_scale, needs_bias, _, needs_strength, needs_post = get_needed_gradients(ctx, operands)
        factor = post if scale is None else scale if post is None else scale * post
        if not (needs_scale or needs_strength or needs_post or (needs_bias and post is not None)):
            dx, *sums = _Gate.apply(dy, y.detach(), factor, None, post, ctx.settings, int(needs_bias))
            return dx, None, sums[0].flatten() if needs_bias else None, *(None,) * 5

        dx, sums = _Gate.apply(dy, y, factor, noise, post, ctx.settings, 4)
        d_bias, d_strength = sums[:2] if post is None else sums[:2] * post
        d_scale = None
        if needs_scale:  # Where it is not clamped, y is homogeneous in the sum of the three terms.
            d_scale = sums[3] if bias is None else sums[3].addcmul(bias, d_bias, value=-1)
            if noise is not None:
                d_scale = d_scale - d_strength if strength is None else d_scale.addcmul(strength, d_strength, value=-1)
            d_scale = d_scale / scale
        return (
            *(dx, d_scale, d_bias.sum(0) if needs_bias else None, None),
            *(d_strength.sum() if needs_strength else None, sums[2] / post if needs_post else None, None, None),
        )


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *operands: Any) -> tuple[Tensor, ...]:
        job = Gate(*operands)
        ctx.settings, ctx.linear = job.settings, not (job.sum_count or ctx.needs_input_grad[2])
        ctx.save_for_backward(None if ctx.linear else job.dy, *job[1:5])
        return run_job(job, job.dy.device)

    @staticmethod
    def backward(ctx: Any, ddx: Tensor, d_sums: Tensor | None = None) -> tuple[Tensor | None, ...]:
        dy, y, scale, noise, post = ctx.saved_tensors
        if ctx.linear:  # As in R1, where the gate is its own transpose.
            return _Gate.apply(ddx, y, scale, noise, post, ctx.settings, 0)[0], *(None,) * 6
        d_sums = ddx.new_zeros(1, 1, 1, dtype=torch.float32) if d_sums is None else d_sums
        d_sums = F.pad(d_sums, (0, 0, 0, 0, 0, 4 - len(d_sums))).expand(4, *y.shape[:2])
        job = GateGradient(Gate(dy, y, scale, noise, post, ctx.settings, 4), ddx, d_sums)
        d_dy, d_y, d_scale = job.compute_portable() if torch.is_grad_enabled() else run_job(job, ddx.device)
        return d_dy, d_y, None if scale is None else d_scale, *(None,) * 4
