"""Batched preparation of convolution weights."""

from torch_utils.ops.weights.jobs import WeightFormat, build_variant
from torch_utils.ops.weights.op import pack_weights

__all__ = ["WeightFormat", "build_variant", "pack_weights"]
