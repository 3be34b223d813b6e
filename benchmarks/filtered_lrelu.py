"""The filtered leaky ReLU over all layers of a generator, relative to the portable path and the naive definition."""

from collections.abc import Callable
from functools import partial
from typing import cast

import torch
from torch import Tensor

from aliasfree import GeneratorConfig
from aliasfree.networks.schedule import LayerSpec, build_layer_table
from benchmarks import definition
from benchmarks.common import build_command, build_config, measure_seconds
from torch_utils import devices
from torch_utils.ops.filtered_lrelu import filtered_lrelu

PATHS: dict[str, Callable[..., Tensor]] = {
    "fused": filtered_lrelu,
    "portable": partial(filtered_lrelu, impl="ref"),
    "definition": definition.filtered_lrelu,
}


def time_layer(path: str, spec: LayerSpec, batch: int, device: torch.device) -> tuple[float, float]:
    """Seconds per image for a forward pass, and for forward with backward. Each path gets its fastest layout."""
    dtype = devices.get_reduced_dtype(device) if spec.fp16 else torch.float32
    channels = devices.pad_channel_count(spec.output.channels, device) if path == "fused" else spec.output.channels
    layout = torch.contiguous_format if path == "definition" else torch.channels_last
    shape = (batch, channels, *(side + spec.kernel - 1 for side in spec.input.size))
    x = torch.randn(shape, device=device, dtype=dtype).contiguous(memory_format=layout)
    b, filters = torch.randn(channels, device=device), (spec.design_up_filter(), spec.design_down_filter())
    run = partial(PATHS[path], x, *(f if f is None else f.to(device) for f in filters), b, spec.up, spec.down)
    run = partial(run, spec.padding, clamp=256)
    repeats = 3 if path == "fused" else 1
    calls = 1 if device.type == "cpu" else 10
    forward, dy = measure_seconds(run, device, repeats, calls=calls), run()
    inputs = [x.requires_grad_(), b.requires_grad_()]
    both = measure_seconds(lambda: torch.autograd.grad(run(), inputs, dy), device, repeats, calls=calls)
    return forward / batch, both / batch


def time_model(name: str, path: str, device: torch.device, batch: int | None) -> tuple[float, float]:
    """A GPU runs only the float16 layers."""
    config = build_config(name, device, batch)
    batch = config.optimizer.batch if device.type != "cpu" and path == "fused" else 1
    layers = [
        spec for spec in build_layer_table(cast(GeneratorConfig, config.G))[:-1] if spec.fp16 or device.type == "cpu"
    ]
    forward, both = zip(*(time_layer(path, spec, batch, device) for spec in layers), strict=True)
    return sum(forward), sum(both)


def measure_filtered_lrelu(
    name: str, device: torch.device, baselines: tuple[str, ...] = ("portable", "definition"), batch: int | None = None
) -> str:
    """Milliseconds per image in the filtered leaky ReLU, forward / forward with backward."""
    forward, both = time_model(name, "fused", device, batch)
    line = f"fused {forward * 1e3:.3f} / {both * 1e3:.3f} ms"
    for path in baselines:
        baseline_forward, baseline_both = time_model(name, path, device, batch)
        line += f"; {baseline_forward / forward:.1f}x / {baseline_both / both:.1f}x the speed of the {path} path"
    return line


if __name__ == "__main__":
    build_command("T-256", "R-256")(measure_filtered_lrelu)()
