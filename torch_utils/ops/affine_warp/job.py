"""Warped sampling and its transpose, as a streaming job."""

import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_utils.constants import get_constant
from torch_utils.ops.affine_warp.reference import build_wavelet, get_sample_size, sample_warped
from torch_utils.ops.runtime.streaming import Kernel, Sampler, Variant, is_supported_image

MAX_PLANES = 4


class Warp(NamedTuple):
    """Samples images of `size` on the warped grid at twice their rate, or applies the transpose of that."""

    x: Tensor
    matrices: Tensor
    size: Sequence[int]
    transposed: bool

    def compute_portable(self) -> tuple[Tensor, ...]:
        if not self.transposed:
            return (sample_warped(self.x, self.matrices),)
        with torch.enable_grad():
            images = self.x.new_zeros(*self.x.shape[:2], *self.size, requires_grad=True)
            return torch.autograd.grad((sample_warped(images, self.matrices) * self.x).sum(), images)

    def get_variant(self) -> Variant | None:
        supported = self.x.dtype == torch.float32 and self.x.shape[1] <= MAX_PLANES and is_supported_image(self.x)
        return build_variant(self.x.shape[1], self.transposed) if supported and max(self.size) <= 4096 else None

    def launch(self, kernel: Kernel) -> tuple[Tensor]:
        rows, columns = self.size if self.transposed else get_sample_size(self.size)
        y, f = self.x.new_empty(*self.x.shape[:2], rows, columns), get_constant(build_wavelet, self.x.device)
        tensors = self.x.contiguous(), y, self.matrices.float().contiguous(), f
        args = struct.pack("4P2i", *(tensor.data_ptr() for tensor in tensors), *self.size)  # Args of affine_warp.h
        kernel((len(y), math.ceil(rows / 4), math.ceil(columns / 8), 32), args)
        return (y,)

    @staticmethod
    def draw_example(variant: Variant, draw: Sampler) -> "Warp":
        planes, transposed = (value for _, value in variant.constants)
        x = draw(3, planes, *(get_sample_size((7, 10)) if transposed else (7, 10)))
        return Warp(x, draw(3, 2, 3), (7, 10), bool(transposed))


def build_variant(planes: int, transposed: bool) -> Variant:
    return Variant(Warp, "affine_warp", torch.float32, 1, (("PLANES", planes), ("TRANSPOSED", int(transposed))))
