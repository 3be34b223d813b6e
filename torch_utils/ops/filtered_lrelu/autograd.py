"""Autograd for the kernels: directly, and as the `torch.library` op `aliasfree::filtered_lrelu` for tracing."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_utils.ops.filtered_lrelu import lane, reference, tensor_core
from torch_utils.ops.filtered_lrelu.kernel import Kernel, Operands, allocate_image
from torch_utils.ops.filtered_lrelu.selection import select_kernel
from torch_utils.ops.filtered_lrelu.variant import Spec

_FORWARD, _BACKWARD = "aliasfree::filtered_lrelu", "aliasfree::filtered_lrelu_backward"
_COMMON_SCHEMA = (
    "Tensor fu, Tensor fd, Tensor scale, Tensor bias, Tensor post, "
    "int up, int down, int[] padding, float gain, float slope, float? clamp, bool flip_filter"
)
torch.library.define(_FORWARD, f"(Tensor x, bool record, bool tensor_cores, {_COMMON_SCHEMA}) -> (Tensor, Tensor)")
torch.library.define(
    _BACKWARD, f"(Tensor dy, Tensor? y, Tensor signs, SymInt[] size, {_COMMON_SCHEMA}) -> (Tensor, Tensor)"
)


def apply_kernel(kernel: Kernel | None, x: Tensor, operands: Operands, spec: Spec) -> Tensor:
    """`kernel` is that of `select_kernel`, or None on the meta device. The dispatcher would double the host's time."""
    record = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (x, *operands))
    if kernel is None or torch.compiler.is_compiling():
        tensor_cores = isinstance(kernel, tensor_core.TensorCoreKernel)  # Selects the format of the signs.
        return torch.ops.aliasfree.filtered_lrelu.default(x, record, tensor_cores, *operands, *spec)[0]
    return _FilteredLrelu.apply(kernel, spec, x, *operands) if record else kernel.forward(x, operands, spec, False)[0]


class _FilteredLrelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: Kernel, spec: Spec, x: Tensor, *tensors: Tensor) -> Tensor:
        ctx.kernel, operands = kernel, Operands(*tensors)
        y, signs = kernel.forward(x, operands, spec, record=True)
        _save_for_backward(ctx, x, y, signs, operands, spec)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_compute_gradients(ctx, dy, ctx.kernel.backward)


def _save_for_backward(ctx: Any, x: Tensor, y: Tensor, signs: Tensor, operands: Operands, spec: Spec) -> None:
    ctx.size, ctx.spec = x.shape[2:], spec
    ctx.save_for_backward(y if operands.scale.requires_grad or operands.post.requires_grad else None, signs, *operands)


def _compute_gradients(ctx: Any, dy: Tensor, backward: Callable[..., tuple[Tensor, Tensor]]) -> list[Tensor | None]:
    """The gradients of x and the operands. For a higher derivative, the portable path replaces `backward`."""
    y, signs, *operands = ctx.saved_tensors
    backward = reference.compute_backward if torch.is_grad_enabled() else backward
    dx, (d_scale, d_bias, d_post) = backward(dy, y, signs, Operands(*operands), ctx.size, ctx.spec)
    return [dx, None, None, d_scale, d_bias.sum(0), d_post]


def _parse_arguments(arguments: Sequence[Any]) -> tuple[Operands, Spec]:
    return Operands(*arguments[:5]), Spec(*arguments[5:])


def _get_kernel(x: Tensor, operands: Operands, spec: Spec) -> Kernel:
    kernel = select_kernel(x, operands.fu, operands.fd, spec)
    assert kernel is not None, "filtered_lrelu takes the portable path where there is no kernel"
    return kernel


@torch.library.impl(_FORWARD, ("cpu", "cuda"))
def _run_forward(x: Tensor, record: bool, tensor_cores: bool, *arguments: Any) -> tuple[Tensor, Tensor]:
    operands, spec = _parse_arguments(arguments)
    return _get_kernel(x, operands, spec).forward(x, operands, spec, record)


@torch.library.impl(_BACKWARD, ("cpu", "cuda"))
def _run_backward(
    dy: Tensor, y: Tensor | None, signs: Tensor, size: list[int], *arguments: Any
) -> tuple[Tensor, Tensor]:
    operands, spec = _parse_arguments(arguments)
    return _get_kernel(dy, operands, spec).backward(dy, y, signs, operands, size, spec)


def _allocate_forward_outputs(x: Tensor, record: bool, tensor_cores: bool, *arguments: Any) -> tuple[Tensor, Tensor]:
    operands, spec = _parse_arguments(arguments)
    fine_size, size = spec.get_sizes(x.shape[2:], operands.fu, operands.fd)
    signs = (tensor_core.TensorCoreKernel if tensor_cores else lane.LaneKernel).allocate_signs(x, fine_size, record)
    return allocate_image(x, size), signs


def _allocate_backward_outputs(
    dy: Tensor, y: Tensor | None, signs: Tensor, size: list[int], *arguments: Any
) -> tuple[Tensor, Tensor]:
    return allocate_image(dy, size), dy.new_empty(3, *dy.shape[:2], dtype=torch.float32)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, record, _, *arguments = inputs
    assert record, "a differentiable call must record its signs"
    ctx.set_materialize_grads(False)  # Or autograd would fill a tensor of zeros for the signs.
    _save_for_backward(ctx, x, *output, *_parse_arguments(arguments))


def _differentiate_op(ctx: Any, dy: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    def call_backward_op(*arguments: Any) -> tuple[Tensor, Tensor]:
        *tensors, operands, size, spec = arguments
        return torch.ops.aliasfree.filtered_lrelu_backward.default(*tensors, size, *operands, *spec)

    dx, *gradients = [None] * 6 if dy is None else _compute_gradients(ctx, dy, call_backward_op)
    return dx, None, None, *gradients, *(None,) * len(Spec._fields)


torch.library.register_fake(_FORWARD, _allocate_forward_outputs)
torch.library.register_fake(_BACKWARD, _allocate_backward_outputs)
torch.library.register_autograd(_FORWARD, _differentiate_op, setup_context=_setup_context)
