"""The filtered leaky ReLU: upsample, leaky ReLU, downsample (Karras et al. 2021, Section 3.2 and Appendix D)."""

import math
from collections.abc import Sequence
from typing import Literal

import torch.nn.functional as F
from torch import Tensor

from dnnlib import UserError
from torch_utils.ops.argument_errors import build_image_error, build_operand_error
from torch_utils.ops.filtered_lrelu import reference
from torch_utils.ops.filtered_lrelu.autograd import apply_kernel
from torch_utils.ops.filtered_lrelu.kernel import Operands
from torch_utils.ops.filtered_lrelu.selection import select_kernel
from torch_utils.ops.filtered_lrelu.variant import Spec, is_supported
from torch_utils.ops.runtime.cxx import MIN_CHANNELS
from torch_utils.ops.runtime.loading import are_kernels_allowed
from torch_utils.ops.upfirdn2d.geometry import Padding


def filtered_lrelu(
    x: Tensor,
    fu: Tensor | None = None,
    fd: Tensor | None = None,
    b: Tensor | None = None,
    up: int = 1,
    down: int = 1,
    padding: int | Sequence[int] = 0,
    gain: float = math.sqrt(2),
    slope: float = 0.2,
    clamp: float | None = None,
    flip_filter: bool = False,
    impl: Literal["cuda", "ref"] = "cuda",
    *,
    scale: Tensor | None = None,
    post: Tensor | None = None,
) -> Tensor:
    """Apply a leaky ReLU to `x`, which is `[batch, channels, height, width]`, at `up` times its sampling rate.

    In order: multiply by `scale` and add the bias `b`; upsample by `up`, pad by `[left, right, top, bottom]` and
    convolve with `up ** 2 * fu`; apply the leaky ReLU, `gain` and `clamp`; convolve with `fd` and downsample by
    `down`; multiply by `post`. Filters are as in `upfirdn2d`. `scale` and `post` are `[batch, channels]`, and their
    gradients need them to be nonzero.

    The fused kernel runs where it applies, on a CPU as well, and returns a channels-last tensor. `impl="ref"`, or
    ALIASFREE_PORTABLE=1 in the environment, takes the portable path. Both have derivatives of any order.
    An invalid argument raises `UserError`.
    """
    spec = Spec(int(up), int(down), Padding.parse(padding), float(gain), float(slope), clamp, flip_filter)
    _validate_arguments(x, b, scale, post, spec, impl)
    if impl == "ref" or fu is None or fd is None or not (are_kernels_allowed() and is_supported(x, fu, fd, spec)):
        return reference.compute_forward(x, fu, fd, scale, b, post, spec)
    kernel = None if x.is_meta else select_kernel(x, fu, fd, spec)
    if kernel is None and not x.is_meta:
        return reference.compute_forward(x, fu, fd, scale, b, post, spec)
    batch, channels = x.shape[:2]
    scale, post = (x.new_ones(batch, channels).float() if t is None else t.float() for t in (scale, post))
    b = x.new_zeros(channels).float() if b is None else b.float()
    if x.is_cpu and channels < MIN_CHANNELS:
        extra = MIN_CHANNELS - channels
        scale, b, post = (F.pad(vector, (0, extra), value=1) for vector in (scale, b, post))
        x = F.pad(x, (0, 0, 0, 0, 0, extra))
    y = apply_kernel(kernel, x, Operands(fu, fd, scale, b, post), spec)
    return y if y.shape[1] == channels else y[:, :channels]


def _validate_arguments(
    x: Tensor, b: Tensor | None, scale: Tensor | None, post: Tensor | None, spec: Spec, impl: str
) -> None:
    if x.ndim != 4 or not x.is_floating_point():
        raise build_image_error("x", x)
    for name, tensor, shape in (("b", b, x.shape[1:2]), ("scale", scale, x.shape[:2]), ("post", post, x.shape[:2])):
        if tensor is not None and (tensor.shape != shape or tensor.device != x.device):
            raise build_operand_error(name, tensor, shape, x.device)
    if not spec.gain > 0:
        raise UserError(f"`gain` must be positive, not {spec.gain}.")
    if not spec.slope >= 0:
        raise UserError(f"`slope` must be at least 0, not {spec.slope}.")
    if not (spec.clamp is None or spec.clamp >= 0):
        raise UserError(f"`clamp` must be None or at least 0, not {spec.clamp}.")
    if impl not in ("cuda", "ref"):
        raise UserError(f"`impl` must be 'cuda' or 'ref', not {impl!r}.")
