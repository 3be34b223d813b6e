"""Times the tensor-core kernel's passes with other strip widths and register limits than the defaults."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import cast

import torch

from aliasfree import GeneratorConfig
from aliasfree.networks.schedule import LayerSpec, build_layer_table
from benchmarks.common import build_command, build_config, measure_graph_seconds
from torch_utils import devices
from torch_utils.ops.filtered_lrelu.kernel import Kernel, Operands
from torch_utils.ops.filtered_lrelu.tap_tables import factorize_filter
from torch_utils.ops.filtered_lrelu.tensor_core import TensorCoreKernel, Tuning
from torch_utils.ops.filtered_lrelu.variant import Spec, Variant, get_host_taps

TUNINGS = [None, *(Tuning(*values) for values in ((1, 12), (1, 16), (2, 8), (2, 12), (3, 8), (3, 12), (4, 8)))]
LAYERS = (5, 8, 9, 10, 12)  # At 256x256 they have both factors, and all of config R's ranks.


def sweep_tunings(name: str, device: torch.device) -> str:
    """Microseconds for inference, recording and the backward pass, by (output_blocks, min_blocks)."""
    config = build_config(name, device)
    table = build_layer_table(cast(GeneratorConfig, config.G))
    layers = [table[index] for index in LAYERS]
    with ThreadPoolExecutor(len(TUNINGS)) as pool:
        kernels = list(pool.map(lambda tuning: [_build_kernel(layer, tuning, device) for layer in layers], TUNINGS))
    lines = [" " * 8 + "".join(f"{f'{layer.name} up {layer.up}':>21}" for layer in layers)]
    for tuning, row in zip(TUNINGS, kernels, strict=True):
        times = map(partial(time_passes, batch=config.optimizer.batch, device=device), row, layers)
        cells = (" ".join(f"{seconds * 1e6:5.0f}" for seconds in layer_times) for layer_times in times)
        lines.append(f"{str(tuple(tuning)) if tuning else 'default':8}" + "".join(f"{cell:>21}" for cell in cells))
    return "\n      ".join(["", *lines])


def time_passes(kernel: Kernel, layer: LayerSpec, batch: int, device: torch.device) -> list[float]:
    """Seconds for inference, recording and the backward pass."""
    channels = devices.pad_channel_count(layer.output.channels, device)
    size = [side + layer.kernel - 1 for side in layer.input.size]
    x = torch.randn(batch, *size, channels, device=device, dtype=kernel.variant.dtype).permute(0, 3, 1, 2)
    ones, (fu, fd, spec) = torch.ones(batch, channels, device=device), _get_call_arguments(layer)
    operands = Operands(fu, fd, ones, ones[0], ones)
    y, signs = kernel.forward(x, operands, spec, record=True)
    passes = [partial(kernel.forward, x, operands, spec, record) for record in (False, True)]
    backward = partial(kernel.backward, torch.randn_like(y), y, signs, operands, size, spec)
    return [measure_graph_seconds(function, device) for function in (*passes, backward)]


def _get_call_arguments(layer: LayerSpec) -> tuple[torch.Tensor, torch.Tensor, Spec]:
    fu, fd = layer.design_up_filter(), layer.design_down_filter()
    assert fu is not None and fd is not None
    return fu, fd, Spec(layer.up, layer.down, layer.padding, 2**0.5, 0.2, 256, False)


def _build_kernel(layer: LayerSpec, tuning: Tuning | None, device: torch.device) -> Kernel:
    fu, fd, spec = _get_call_arguments(layer)
    rank = len(factorize_filter(get_host_taps(fd)).vertical)
    return TensorCoreKernel(Variant.from_call(torch.float16, fu, fd, spec), rank, device, tuning)


if __name__ == "__main__":
    build_command("T-256", "R-256")(sweep_tunings)()
