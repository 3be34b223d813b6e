"""Converts tensors and launch arguments to the layouts that the kernels address."""

import torch
from torch import Tensor

ALIGNMENT = 16  # Bytes of a GPU thread's widest load.
DTYPES = {torch.float32: "FLOAT32", torch.float16: "FLOAT16", torch.bfloat16: "BFLOAT16"}  # The sources' macro names.


def get_address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def get_row_major(tensor: Tensor) -> Tensor:
    """`tensor` with a last stride of 1. The kernels take the row stride, so a column slice needs no copy."""
    return tensor if tensor.stride(-1) == 1 else tensor.clone(memory_format=torch.contiguous_format)


def get_aligned_image(x: Tensor) -> Tensor:
    """`x` as a channels-last tensor whose first element is aligned for wide loads."""
    x = x.contiguous(memory_format=torch.channels_last)
    return x if x.storage_offset() * x.itemsize % ALIGNMENT == 0 else x.clone()
