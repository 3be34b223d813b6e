"""PyTorch's convolutions, under the names that scripts written against NVlabs/stylegan3 import."""

from torch.nn.functional import conv2d, conv_transpose2d

__all__ = ["conv2d", "conv_transpose2d"]
