"""The filtered leaky ReLU in stock PyTorch ops: the portable path, and the reference of the self-checks."""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_utils.ops.filtered_lrelu import lane, tensor_core
from torch_utils.ops.filtered_lrelu.kernel import Operands
from torch_utils.ops.filtered_lrelu.variant import Spec
from torch_utils.ops.upfirdn2d import upfirdn2d
from torch_utils.ops.upfirdn2d.geometry import Padding, get_adjoint_padding, get_filter_size, get_output_size

_resample = partial(upfirdn2d, portable=True)


def compute_forward(
    x: Tensor,
    fu: Tensor | None,
    fd: Tensor | None,
    scale: Tensor | None,
    bias: Tensor | None,
    post: Tensor | None,
    spec: Spec,
) -> Tensor:
    dtype = x.dtype
    if scale is not None:
        x = x * scale[..., None, None]
    if bias is not None:
        x = x + bias[..., None, None]
    x = _resample(x.to(dtype), fu, spec.up, 1, spec.padding, spec.flip_filter, spec.up**2 * spec.gain)
    x = F.leaky_relu(x, spec.slope)
    if spec.clamp is not None:
        x = x.clamp(-spec.clamp, spec.clamp)
    x = _resample(x, fd, 1, spec.down, 0, spec.flip_filter)
    return x if post is None else (x * post[..., None, None]).to(dtype)


def compute_backward(
    dy: Tensor, y: Tensor | None, signs: Tensor, operands: Operands, size: Sequence[int], spec: Spec
) -> tuple[Tensor, Tensor]:
    """The kernel's backward pass from its recorded signs, in a form that autograd can differentiate again."""
    fu, fd, scale, bias, post = operands
    fine = get_output_size(size, get_filter_size(fu), spec.up, 1, Padding(*spec.padding))
    padding = get_adjoint_padding(fine, get_filter_size(fd), 1, spec.down, Padding.parse(0))
    d_fine = _resample(dy * post[..., None, None], fd, spec.down, 1, padding, not spec.flip_filter)
    negative, clamped = _unpack_signs(signs, d_fine.shape)
    clamped_sum = (torch.where(negative, -d_fine, d_fine) * clamped).sum((2, 3)) * min(spec.clamp or 0, 1e30)
    d_fine = torch.where(negative, d_fine * spec.slope, d_fine) * ~clamped
    padding = get_adjoint_padding(size, get_filter_size(fu), spec.up, 1, Padding(*spec.padding))
    dv = _resample(d_fine, fu, 1, spec.up, padding, not spec.flip_filter, spec.up**2 * spec.gain)
    d_bias = dv.sum((2, 3))
    dy_y = torch.zeros_like(d_bias) if y is None else (dy.float() * y).sum((2, 3))
    sums = torch.stack([(dy_y - clamped_sum - bias * d_bias) / scale, d_bias, dy_y / post])  # See write_sums in lane.h.
    return (dv * scale[..., None, None]).to(dy.dtype), sums


def _unpack_signs(signs: Tensor, shape: Sequence[int]) -> list[Tensor]:
    masks = tensor_core.unpack_signs(signs) if signs.ndim == 5 else lane.unpack_signs(signs)
    _, _, rows, columns = masks[0].shape
    return [F.pad(mask[:, : shape[1]], (0, shape[3] - columns, 0, shape[2] - rows)) for mask in masks]
