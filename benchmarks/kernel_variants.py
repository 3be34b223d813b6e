"""The kernel variants of the published configurations. The tests compile them, and the GPU check runs them."""

import torch

from torch_utils.ops import affine_warp, weights
from torch_utils.ops.activation import jobs as activation_jobs
from torch_utils.ops.filtered_lrelu.variant import Form, Stage, Variant
from torch_utils.ops.runtime import streaming
from torch_utils.ops.upfirdn2d import job as resample_job

LANE_VARIANTS = {
    f"{config} up {up}": Variant(torch.float32, Stage(up, 6 * up, Form.SEPARABLE), Stage(2, 12, form), (phase, phase))
    for config, form in (("T", Form.SEPARABLE), ("R", Form.MIRRORED))
    for up, phase in ((2, 0), (4, 1))
}
# With the rank of the downsampling filter.
TENSOR_CORE_VARIANTS = {
    f"{name}{suffix}": (variant._replace(dtype=torch.float16), rank)
    for name, variant in LANE_VARIANTS.items()
    for suffix, rank in ([("", 1)] if name.startswith("T") else [("", 2), (", rank 3", 3), (", rank 4", 4)])
}


def list_streaming_variants(dtype: torch.dtype) -> dict[str, streaming.Variant]:
    """Those for feature maps of `dtype`. Images are always float32."""
    variants = {
        "activate": activation_jobs.build_variant(activation_jobs.Activate, dtype, True, 0),
        **{f"gate, {n} sums": activation_jobs.build_variant(activation_jobs.Gate, dtype, True, n) for n in (0, 1, 4)},
        "gate gradient": activation_jobs.build_variant(activation_jobs.GateGradient, dtype, True, 1),
        "mean square": activation_jobs.build_variant(activation_jobs.MeanSquare, dtype, True, 1),
        "blur": resample_job.build_variant(dtype, True, (4, 4)),
        "downsample": resample_job.build_variant(dtype, True, (4, 4), down=(2, 2)),
        "upsample": resample_job.build_variant(dtype, True, (4, 4), up=(2, 2)),
        "pack weights": weights.build_variant(dtype, backward=False),
        "pack weights, backward": weights.build_variant(dtype, backward=True),
    }
    if dtype != torch.float32:
        return variants
    return variants | {
        "upsample colors": resample_job.build_variant(dtype, False, (4, 4), up=(2, 2)),
        "wavelet rows": resample_job.build_variant(dtype, False, (1, 12), up=(1, 2)),
        "wavelet columns": resample_job.build_variant(dtype, False, (12, 1), down=(2, 1)),
        "warp": affine_warp.build_variant(3, transposed=False),
        "warp, transposed": affine_warp.build_variant(3, transposed=True),
    }
