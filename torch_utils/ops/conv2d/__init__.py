"""Convolutions with efficient higher derivatives, and Winograd's algorithm on a CPU."""

from torch_utils.ops.conv2d.op import conv2d, upsample_conv2d

__all__ = ["conv2d", "upsample_conv2d"]
