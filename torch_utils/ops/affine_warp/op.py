"""Affine warps at twice the sampling rate, without aliasing (Karras et al. 2020, "Limited Data", Appendix B)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_utils import devices
from torch_utils.constants import get_constant
from torch_utils.ops.affine_warp.job import Warp
from torch_utils.ops.affine_warp.reference import build_wavelet
from torch_utils.ops.argument_errors import build_image_error, build_operand_error
from torch_utils.ops.runtime.streaming import find_kernel, run_job
from torch_utils.ops.upfirdn2d import upfirdn2d


def warp_images(images: Tensor, matrices: Tensor) -> Tensor:
    """`matrices`, `[batch, 2, 3]`, map output pixels to input pixels, from the center, and have no gradient.

    The images are reflected once at each edge, and are zero beyond that. On a GPU no shape depends on `matrices`.
    """
    if images.ndim != 4 or not images.is_floating_point():
        raise build_image_error("images", images)
    if matrices.shape != (len(images), 2, 3) or matrices.device != images.device:
        raise build_operand_error("matrices", matrices, (len(images), 2, 3), images.device)
    job = Warp(images, matrices, images.shape[2:], transposed=False)
    use_kernel = devices.is_accelerator(images.device) and find_kernel(job, images.device) is not None
    samples = _Warp.apply(*job) if use_kernel else job.compute_portable()[0]
    return upfirdn2d(samples, get_constant(build_wavelet, images.device), down=2, padding=-1, flip_filter=True)


class _Warp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, matrices: Tensor, size: Sequence[int], transposed: bool) -> Tensor:
        ctx.size, ctx.transposed = size, transposed
        ctx.save_for_backward(matrices)
        return run_job(Warp(x, matrices, size, transposed), x.device)[0]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return _Warp.apply(dy, *ctx.saved_tensors, ctx.size, not ctx.transposed), None, None, None
