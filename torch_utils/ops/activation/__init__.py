"""The fused leaky ReLU without resampling."""

from torch_utils.ops.activation.op import activate

__all__ = ["activate"]
