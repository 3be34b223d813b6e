"""Convolution, by the fastest algorithm for the device and the shape, with efficient derivatives of any order.

A convolution, its transpose and its weight gradient are bilinear, and each one's derivatives are the other two.
PyTorch's own second derivative instead convolves with a whole feature map as the filter, which doubles R1's cost.
"""

import math
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dnnlib import UserError
from torch_utils import devices
from torch_utils.frozen import get_cached_transform
from torch_utils.ops.argument_errors import build_image_error, build_operand_error
from torch_utils.ops.conv2d.winograd import WINOGRAD_KERNELS, WinogradKernel
from torch_utils.ops.gradients import get_needed_gradients
from torch_utils.ops.runtime.cxx import MIN_CHANNELS
from torch_utils.ops.runtime.loading import are_kernels_allowed, get_kernel

MIN_PIXELS = 1024  # With fewer in a batch, transforming the weights costs more than it saves.


class Algorithm(Enum):
    DIRECT = auto()  # cuDNN or oneDNN.
    WINOGRAD = auto()
    PRODUCTS = auto()  # On a CPU, a 1x1 kernel's weight gradient is a fifth faster as a matrix product for each sample.


class Geometry(NamedTuple):
    algorithm: Algorithm
    stride: int
    padding: int
    input_size: tuple[int, ...]
    kernel_size: tuple[int, ...]


def conv2d(x: Tensor, weight: Tensor, bias: Tensor | None = None, stride: int = 1, padding: int = 0) -> Tensor:
    """As `F.conv2d`, in the type of `x`. An invalid argument raises `UserError`."""
    try:
        if devices.is_emulated(x):
            rounded_weight = get_cached_transform(_round_weight, weight, x.dtype)
            return conv2d(x.float(), rounded_weight, bias, stride, padding).to(x.dtype)
        algorithm = choose_algorithm(x, weight, stride, padding)
        weight = (
            get_cached_transform(_to_channels_last, weight, x.dtype)
            if algorithm is Algorithm.DIRECT
            else weight.float()
        )
        if algorithm is Algorithm.DIRECT and (bias is not None or not _uses_custom_derivatives(x, weight)):
            return F.conv2d(x, weight, None if bias is None else bias.to(x.dtype), stride, padding)
        y = _Convolve.apply(x, weight, Geometry(algorithm, stride, padding, x.shape[2:], weight.shape[2:]))
        return y if bias is None else y.add_(bias[:, None, None])
    except (RuntimeError, IndexError):
        _validate_arguments(x, weight, bias, stride, padding)
        raise


def upsample_conv2d(x: Tensor, weight: Tensor) -> Tensor:
    """A full convolution, not a correlation, of `x` with a zero between each two pixels."""
    try:
        if devices.is_emulated(x):
            return upsample_conv2d(x.float(), get_cached_transform(_round_weight, weight, x.dtype)).to(x.dtype)
        transposed = get_cached_transform(_to_channels_last, weight, x.dtype, True)
        if not _uses_custom_derivatives(x, transposed):
            return F.conv_transpose2d(x, transposed, stride=2)
        size = tuple(2 * (side - 1) + taps for side, taps in zip(x.shape[2:], weight.shape[2:], strict=True))
        return _Transpose.apply(x, transposed, Geometry(Algorithm.DIRECT, 2, 0, size, weight.shape[2:]))
    except (RuntimeError, IndexError):
        _validate_arguments(x, weight, None, 2, 0)
        raise


def choose_algorithm(x: Tensor, weight: Tensor, stride: int, padding: int) -> Algorithm:
    suitable = (
        not devices.is_accelerator(x.device)
        and (x.dtype, stride, weight.shape[1]) == (torch.float32, 1, x.shape[1])
        and not (torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"))
        and min(weight.shape[:2]) >= MIN_CHANNELS
        and x.numel() >= MIN_PIXELS * x.shape[1]
        and are_kernels_allowed()
    )
    tileable = suitable and weight.shape[2:] == (3, 3) and 0 <= padding <= 2 and min(x.shape[2:]) >= 4
    if tileable and get_kernel(WINOGRAD_KERNELS, None, x.device):
        return Algorithm.WINOGRAD
    pointwise = suitable and weight.shape[2:] == (1, 1) and not padding and weight.requires_grad
    return Algorithm.PRODUCTS if pointwise and math.prod(x.shape[2:]) >= max(weight.shape[:2]) else Algorithm.DIRECT


def _get_winograd_kernel(x: Tensor) -> WinogradKernel:
    kernel = get_kernel(WINOGRAD_KERNELS, None, x.device)
    assert kernel is not None, "`choose_algorithm` selects WINOGRAD only if the kernel is available"
    return kernel


def _validate_arguments(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: int) -> None:
    """Runs only after PyTorch has rejected a call, so that valid calls have no overhead."""
    if x.ndim != 4 or not x.is_floating_point():
        raise build_image_error("x", x)
    if weight.ndim != 4 or weight.shape[1] != x.shape[1] or weight.device != x.device:
        raise build_operand_error("weight", weight, ("outputs", x.shape[1], "height", "width"), x.device)
    if stride < 1 or padding < 0:
        raise UserError(f"`stride` must be at least 1 and `padding` at least 0, not {stride} and {padding}.")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise build_operand_error("bias", bias, weight.shape[:1], x.device)


def _uses_custom_derivatives(x: Tensor, weight: Tensor) -> bool:
    if torch.compiler.is_compiling() or not (torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)):
        return False
    return are_kernels_allowed() and (x.is_meta or not torch.is_autocast_enabled(x.device.type))


def _round_weight(weight: Tensor, dtype: torch.dtype) -> Tensor:
    return weight.to(dtype).float()


def _to_channels_last(tensor: Tensor, dtype: torch.dtype | None = None, transposed: bool = False) -> Tensor:
    tensor = tensor.transpose(0, 1) if transposed else tensor
    return tensor.to(dtype or tensor.dtype, memory_format=torch.channels_last).contiguous(
        memory_format=torch.channels_last
    )


class _Bilinear(torch.autograd.Function):
    @staticmethod
    def save_operands(ctx: Any, first: Tensor, second: Tensor, geometry: Geometry) -> None:
        """The gradient of each operand needs only the other."""
        ctx.geometry = geometry
        ctx.save_for_backward(first if ctx.needs_input_grad[1] else None, second if ctx.needs_input_grad[0] else None)


class _Convolve(_Bilinear):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
        _Bilinear.save_operands(ctx, x, weight, geometry)
        if geometry.algorithm is Algorithm.WINOGRAD:
            return _get_winograd_kernel(x).convolve(_to_channels_last(x), weight, geometry.padding)
        return F.conv2d(_to_channels_last(x), weight, None, geometry.stride, geometry.padding)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (needs_x, needs_weight) = ctx.saved_tensors, get_needed_gradients(ctx, (True, True))
        dx = _Transpose.apply(dy, weight, ctx.geometry) if needs_x else None
        return dx, _WeightGradient.apply(x, dy, ctx.geometry) if needs_weight else None, None


class _Transpose(_Bilinear):
    @staticmethod
    def forward(ctx: Any, dy: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
        _Bilinear.save_operands(ctx, dy, weight, geometry)
        dy, (algorithm, stride, padding, input_size, kernel_size) = _to_channels_last(dy), geometry
        if algorithm is Algorithm.WINOGRAD:
            return _get_winograd_kernel(dy).convolve(dy, weight.transpose(0, 1).flip(2, 3), 2 - padding)
        if algorithm is Algorithm.PRODUCTS:
            return F.conv2d(dy, weight.transpose(0, 1).contiguous())
        output_padding = [
            (side + 2 * padding - taps) % stride for side, taps in zip(input_size, kernel_size, strict=True)
        ]
        return F.conv_transpose2d(dy, weight, None, stride, padding, output_padding)

    @staticmethod
    def backward(ctx: Any, ddx: Tensor) -> tuple[Tensor | None, ...]:
        (dy, weight), (needs_dy, needs_weight) = ctx.saved_tensors, get_needed_gradients(ctx, (True, True))
        ddy = _Convolve.apply(ddx, weight, ctx.geometry) if needs_dy else None
        return ddy, _WeightGradient.apply(ddx, dy, ctx.geometry) if needs_weight else None, None


class _WeightGradient(_Bilinear):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dy: Tensor, geometry: Geometry) -> Tensor:
        _Bilinear.save_operands(ctx, x, dy, geometry)
        x, dy, (algorithm, stride, padding, _, kernel_size) = _to_channels_last(x), _to_channels_last(dy), geometry
        if algorithm is Algorithm.WINOGRAD:
            return _get_winograd_kernel(x).compute_weight_gradient(x, dy, padding)
        if algorithm is Algorithm.PRODUCTS:
            return (dy.flatten(2) @ x.flatten(2).mT).sum(0)[..., None, None]
        template = x.new_empty(dy.shape[1], *kernel_size, x.shape[1]).permute(0, 3, 1, 2)  # Only its layout is read.
        settings = [stride] * 2, [padding] * 2, [1, 1], False, [0, 0], 1
        return torch.ops.aten.convolution_backward(dy, x, template, None, *settings, [False, True, False])[1]

    @staticmethod
    def backward(ctx: Any, weight: Tensor) -> tuple[Tensor | None, ...]:
        (x, dy), (needs_x, needs_dy) = ctx.saved_tensors, get_needed_gradients(ctx, (True, True))
        dx = _Transpose.apply(dy, weight, ctx.geometry) if needs_x else None
        return dx, _Convolve.apply(x, weight, ctx.geometry) if needs_dy else None, None
