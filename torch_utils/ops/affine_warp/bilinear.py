"""Bilinear sampling that can be differentiated by the image any number of times; PyTorch 2.11's stops at one."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def sample_bilinear(x: Tensor, grid: Tensor) -> Tensor:
    """`F.grid_sample` with zeros outside and `align_corners=False`. The grid is a constant."""
    return _Sample.apply(x, grid.detach())


class _Sample(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, grid: Tensor) -> Tensor:
        ctx.shape = x.shape
        ctx.save_for_backward(grid)
        return F.grid_sample(x, grid, align_corners=False)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        return _Scatter.apply(dy, *ctx.saved_tensors, ctx.shape), None


class _Scatter(torch.autograd.Function):
    """The transpose of `_Sample`."""

    @staticmethod
    def forward(ctx: Any, dy: Tensor, grid: Tensor, shape: torch.Size) -> Tensor:
        ctx.save_for_backward(grid)
        bilinear, zeros, output_mask = 0, 0, [True, False]
        return torch.ops.aten.grid_sampler_2d_backward(
            dy, dy.new_zeros(shape), grid, bilinear, zeros, False, output_mask
        )[0]

    @staticmethod
    def backward(ctx: Any, ddx: Tensor) -> tuple[Tensor, None, None]:
        return _Sample.apply(ddx, *ctx.saved_tensors), None, None
