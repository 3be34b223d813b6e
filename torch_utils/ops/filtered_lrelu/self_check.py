"""Compares a kernel's outputs and gradients with the reference implementation, on random arguments."""

from functools import partial

import torch
from torch import Tensor

from torch_utils.ops.filtered_lrelu import reference
from torch_utils.ops.filtered_lrelu.kernel import Kernel, Operands
from torch_utils.ops.filtered_lrelu.variant import Form, Spec, Stage, Variant
from torch_utils.ops.runtime.self_check import TOLERANCE, CheckResult, compute_max_error, draw_normal

# More than for outputs, as a value that rounds across zero changes its slope. Tensor cores round each value to float16.
GRADIENT_TOLERANCE, TENSOR_CORE_GRADIENT_TOLERANCE = 2e-2, 1e-1


def check_kernel(
    kernel: Kernel, device: torch.device, shape: tuple[int, ...], rank: int | None = None
) -> list[CheckResult]:
    """`rank` is that of a tensor-core kernel, and None for the lane kernel."""
    output_error, gradient_error = compute_errors(kernel, device, shape, rank)
    return [
        CheckResult("the outputs", output_error, TOLERANCE[kernel.variant.dtype]),
        CheckResult("the gradients", gradient_error, TENSOR_CORE_GRADIENT_TOLERANCE if rank else GRADIENT_TOLERANCE),
    ]


def compute_errors(
    kernel: Kernel, device: torch.device, shape: tuple[int, ...], rank: int | None = None
) -> tuple[float, float]:
    """The kernel's largest relative error in outputs and in gradients, against the portable path on the CPU.

    `rank` limits the number of separable terms of a two-dimensional filter.
    """
    dtype, rng = kernel.variant.dtype, torch.Generator().manual_seed(0)
    draw_values = partial(draw_normal, rng, dtype)
    fu, fd, spec = draw_call(kernel.variant, rank, rng)
    scales = [draw_values(*shape[:2]).abs() + 0.5 for _ in range(2)]
    inputs = [draw_values(*shape), scales[0], draw_values(shape[1]), scales[1]]
    x, scale, bias, post = (tensor.requires_grad_() for tensor in inputs)
    y = reference.compute_forward(x, fu, fd, scale, bias, post, spec)
    dy = draw_values(*y.shape)
    gradients = torch.autograd.grad((y * dy).sum(), inputs)  # Passing dy would make PyTorch import SymPy.

    x, dy = (tensor.detach().to(device, dtype) for tensor in (x, dy))
    operands = Operands(fu, fd, *(tensor.detach().to(device) for tensor in (scale, bias, post)))
    inferred, _ = kernel.forward(x, operands, spec, record=False)
    recorded, signs = kernel.forward(x, operands, spec, record=True)
    dx, (d_scale, d_bias, d_post) = kernel.backward(dy, recorded, signs, operands, shape[2:], spec)
    actual_gradients = [dx, d_scale, d_bias.sum(0), d_post]
    return compute_max_error([inferred, recorded], [y, y]), compute_max_error(actual_gradients, gradients)


def draw_call(variant: Variant, rank: int | None, rng: torch.Generator) -> tuple[Tensor, Tensor, Spec]:
    """Random filters, and arguments that select `variant`."""

    def draw_filter(stage: Stage) -> Tensor:
        left, right = torch.randn(2, stage.taps, rank or stage.taps, generator=rng, dtype=torch.float32)
        f = left[:, 0] if stage.form is Form.SEPARABLE else left @ right.T
        if stage.form is Form.MIRRORED:
            f = (f + f.flip(0)) + (f + f.flip(0)).flip(1)
        return f / f.norm()

    fu, fd = draw_filter(variant.up), draw_filter(variant.down)
    top, left = (len(fu) - 1 - phase for phase in variant.phase)
    return fu, fd, Spec(variant.up.factor, variant.down.factor, (left, 5, top, 6), 1.4, 0.2, 4.0, False)
