"""Resampling with FIR filters."""

from torch_utils.ops.upfirdn2d.helpers import downsample2d, filter2d, setup_filter, upsample2d
from torch_utils.ops.upfirdn2d.op import upfirdn2d

__all__ = ["downsample2d", "filter2d", "setup_filter", "upfirdn2d", "upsample2d"]
