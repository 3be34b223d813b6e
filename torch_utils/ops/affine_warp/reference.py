"""Reflection, upsampling and bilinear sampling on a warped grid, in stock PyTorch ops."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_utils import devices
from torch_utils.constants import get_constant
from torch_utils.ops.affine_warp.bilinear import sample_bilinear
from torch_utils.ops.upfirdn2d import upfirdn2d

SYM6 = (
    *(0.0154041093, 0.0034907121, -0.1179901111, -0.0483117426, 0.4910559419, 0.7876411410),
    *(0.3379294217, -0.0726375228, -0.0210602925, 0.0447249018, 0.0017677119, -0.0078007083),
)
FILTER_RADIUS = len(SYM6) // 4  # Pixels that one pass of the filter reads to either side.


def sample_warped(images: Tensor, matrices: Tensor) -> Tensor:
    size, matrices = images.shape[2:], matrices.to(images.dtype)
    static = devices.is_accelerator(images.device)
    margin_x, margin_y = (size[1] - 1, size[0] - 1) if static else _compute_margins(matrices, size)
    padded = F.pad(images, (margin_x, margin_x, margin_y, margin_y), mode="reflect").contiguous()
    fine = upfirdn2d(padded, get_constant(build_wavelet, images.device), up=2, padding=[6, 5, 6, 5], gain=4)

    # The filter delays by half a fine sample. grid_sample counts from -1 to 1 across its input.
    linear = matrices[..., :2]
    theta = torch.cat([linear, 2 * matrices[..., 2:] + (linear.sum(2, keepdim=True) - 1) / 2], dim=2)
    theta = torch.stack([theta[:, 0] * (2 / fine.shape[3]), theta[:, 1] * (2 / fine.shape[2])], dim=1)
    per_x, per_y, offset = theta[:, None, None].unbind(4)
    y, x = (torch.arange(count, device=images.device) - (count - 1) / 2 for count in get_sample_size(size))
    return sample_bilinear(fine, per_x * x[:, None] + offset + per_y * y[:, None, None])


def _compute_margins(matrices: Tensor, size: Sequence[int]) -> list[int]:
    """Columns and rows to reflect: enough for every corner, but one reflection at most."""
    sides = matrices.new_tensor(size[::-1])
    half = (sides - 1) / 2
    extent = (matrices[..., :2].abs() @ (half + FILTER_RADIUS) + matrices[..., 2].abs()).amax(0) + FILTER_RADIUS + 1
    return (extent - half).ceil().clamp(min=0).minimum(sides - 1).int().tolist()


def get_sample_size(size: Sequence[int]) -> list[int]:
    return [2 * (side + 2 * FILTER_RADIUS) for side in size]


def build_wavelet() -> Tensor:
    return torch.tensor(SYM6) / sum(SYM6)
