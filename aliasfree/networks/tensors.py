"""The shape, the data type and the channel padding of the tensors that layers take."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dnnlib.errors import UserError
from torch_utils import devices


def check_shape(name: str, x: Tensor | None, *shape: int, batch: int | None = None) -> Tensor:
    """Return `x` if it is `[batch, *shape]`. With `batch=None`, any batch size is valid."""
    if not isinstance(x, Tensor) or x.shape[1:] != shape or (batch is not None and x.shape[0] != batch):
        expected = ", ".join(map(str, ("batch" if batch is None else batch, *shape)))
        actual = list(x.shape) if isinstance(x, Tensor) else None if x is None else f"a {type(x).__name__}"
        raise UserError(f"`{name}` must have the shape [{expected}], not {actual}")
    return x


def get_layer_dtype(fp16: bool, force_fp32: bool, device: torch.device) -> torch.dtype:
    return devices.get_reduced_dtype(device) if fp16 and not force_fp32 else torch.float32


def pad_channels(x: Tensor, channels: int) -> Tensor:
    """Append zero channels until there are `channels`. A padded result is channels-last."""
    return x if channels == x.shape[1] else F.pad(x.permute(0, 2, 3, 1), (0, channels - x.shape[1])).permute(0, 3, 1, 2)


def copy_features(x: Tensor, channels: int) -> Tensor:
    """The first `channels`, contiguous. A hook may modify the copy in place, while the backward pass reads `x`."""
    return x[:, :channels].clone(memory_format=torch.contiguous_format)
