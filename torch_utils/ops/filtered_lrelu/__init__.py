"""The filtered leaky ReLU, with its lane and tensor-core kernels."""

from torch_utils.ops.filtered_lrelu.op import filtered_lrelu

__all__ = ["filtered_lrelu"]
