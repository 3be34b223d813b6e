"""The errors for an op's invalid tensor arguments. Each op tests the conditions inline, to keep its calls cheap."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dnnlib import UserError


def build_image_error(name: str, tensor: Tensor) -> UserError:
    actual = f"{tensor.dtype} {list(tensor.shape)}"
    return UserError(f"`{name}` must be a floating-point [batch, channels, height, width] tensor, not {actual}.")


def build_operand_error(name: str, tensor: Tensor, shape: Sequence[int | str], device: torch.device) -> UserError:
    expected = f"[{', '.join(map(str, shape))}] on {device}"
    return UserError(f"`{name}` must have shape {expected}, not {list(tensor.shape)} on {tensor.device}.")
