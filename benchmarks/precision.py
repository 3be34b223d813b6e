"""EQ-T and EQ-R in each precision, for the same random weights. A CPU emulates float16 and TF32."""

from contextlib import ExitStack, nullcontext
from unittest import mock

import torch
from torch import Tensor

from aliasfree import Generator
from aliasfree.networks import fourier, layers
from benchmarks.common import build_command, build_generator
from metrics import equivariance
from metrics.sampling import GanSamples
from torch_utils import devices
from torch_utils.ops.conv2d import conv2d
from torch_utils.ops.filtered_lrelu import selection


def _convolve_in_tf32(x: Tensor, weight: Tensor, padding: int = 0) -> Tensor:
    """Truncates float32 operands to ten bits of mantissa. Hardware that rounds to the nearest does better."""
    if x.dtype == torch.float32:
        x, weight = ((tensor.view(torch.int32) & -(1 << 13)).view(torch.float32) for tensor in (x, weight))
    return conv2d(x, weight, padding=padding)


@torch.no_grad()
def compute_scores(G: Generator, precision: str, count: int, lane_only: bool = False) -> str:
    """If `lane_only`, with neither the tensor-core kernel nor TF32."""
    with ExitStack() as stack:
        stack.enter_context(devices.precision(precision))
        stack.enter_context(devices.allow_tf32(False))
        if lane_only:
            stack.enter_context(mock.patch.object(selection, "has_tensor_cores", lambda _: False))
            stack.enter_context(mock.patch.object(devices, "allow_tf32", nullcontext))
        elif G.mapping.w_avg.is_cpu and precision != "fp32":
            for module in (fourier, layers):
                stack.enter_context(mock.patch.object(module, "conv2d", _convolve_in_tf32))
        probes = equivariance.measure_integer_shift, equivariance.measure_rotation
        rows = [[probe(draw, None) for probe in probes] for draw in GanSamples(G).iterate_batches(count)]
    return " / ".join(
        f"{equivariance.compute_pooled_psnr(torch.cat(column)):.1f}" for column in zip(*rows, strict=True)
    )


def format_scores(G: Generator, count: int) -> str:
    scores = {precision: compute_scores(G, precision, count) for precision in devices.PRECISIONS}
    scores["fp16 on the lane kernel without TF32"] = compute_scores(G, "fp16", count, lane_only=True)
    return ", ".join(f"{label} {text}" for label, text in scores.items())


def measure_equivariance(name: str, device: torch.device) -> str:
    """EQ-T / EQ-R in decibels."""
    torch.manual_seed(0)
    G = build_generator(name, device)
    with torch.no_grad():  # Initialize the magnitude EMAs from one batch, as training would.
        for layer in G.synthesis.modules():
            layer.magnitude_ema_beta = 0  # type: ignore[assignment]
        G(torch.randn(2, G.z_dim, device=device), update_emas=True)
    return format_scores(G, 4 if device.type == "cpu" else 32)


if __name__ == "__main__":
    build_command("T-256", "R-256")(measure_equivariance)()
