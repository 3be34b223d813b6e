"""ADA's geometric transform."""

from torch_utils.ops.affine_warp.job import build_variant
from torch_utils.ops.affine_warp.op import warp_images

__all__ = ["build_variant", "warp_images"]
