"""The benchmarked models, timing functions, and the lower bound of a model's convolution time."""

import math
import time
from collections.abc import Callable
from functools import cache
from typing import Any

import click
import torch
import torch.nn.functional as F
from torch import nn

from aliasfree.checkpoints.snapshot import require_gan
from aliasfree.networks import Discriminator, Generator
from aliasfree.networks.discriminator import Conv
from aliasfree.networks.sizes import parse_size
from aliasfree.networks.stylegan3 import AliasFreeSynthesis
from aliasfree_cli import options
from aliasfree_cli.command import convert_user_errors
from torch_utils import devices
from torch_utils.graphs import CudaBackend, Tensors
from training.config.presets import load_options
from training.config.resolution import resolve_config
from training.config.resolved import ResolvedConfig

# S2 is StyleGAN2. Those of 256 and 1024 pixels are NVIDIA's published configurations.
MODELS: dict[str, dict[str, Any]] = {
    "T-32": {"cbase": 1024, "cmax": 32, "batch": 16},
    "T-64": {"cbase": 4096, "cmax": 128, "batch": 4},
    "R-64": {"cbase": 4096, "cmax": 128, "batch": 4},
    "T-256": {"cbase": 16384, "batch": 32},
    "R-256": {"cbase": 16384, "batch": 32},
    "T-1024": {"batch": 4},
    "R-1024": {"batch": 4},
    "S2-32": {"cbase": 1024, "cmax": 32, "batch": 16},
    "S2-64": {"cbase": 4096, "cmax": 128, "batch": 4},
    "S2-256": {"cbase": 16384, "batch": 32},
    "S2-1024": {"batch": 4},
    # Shapes that no kernel is tuned for.
    "T-160x96": {"cbase": 5000, "cmax": 100, "batch": 4},
    "R-96x160": {"cbase": 3000, "cmax": 75, "batch": 4},
}
DESIGNS = {"T-160x96": {"filter_size": 4}, "R-96x160": {"filter_size": 8}}
PRESETS = {"T": "stylegan3-t", "R": "stylegan3-r", "S2": "stylegan2"}

_overrides: dict[str, Any] = {}  # From the command line.


def get_batch_override() -> int | None:
    return _overrides.get("batch")


def build_config(name: str, device: torch.device, batch: int | None = None) -> ResolvedConfig:
    """With ADA at a p that changes nearly every image. A CPU gets the smallest batch, if the model is large.

    A GPU runs without config R's blur, which ends within the first hundredth of a run.
    """
    config, size = name.split("-")[0], parse_size(name.split("-")[1])
    flags = {"cfg": PRESETS[config], "data": "", "device": str(device), "gpus": 1, "p": 0.6, **MODELS[name]}
    flags |= {"batch": 4} if device.type == "cpu" and max(size) > 64 else {}
    flags |= {} if device.type == "cpu" else {"blur_sigma": 0}
    flags |= _overrides | ({"batch": batch} if batch else {})
    flags |= {"batch_gpu": flags["batch"], "generator": DESIGNS.get(name, {})}
    return resolve_config(load_options(flags), size, 1 if size == (32, 32) else 3, 0)


def build_generator(name: str, device: torch.device) -> Generator:
    return require_gan(build_config(name, device).G.build()).to(device)


def build_command(*defaults: str) -> Callable[[Callable[[str, torch.device], str]], click.Command]:
    """Returns a decorator that turns `measure(model_name, device)` into a command. `defaults` are model names."""

    def decorate(measure: Callable[[str, torch.device], str]) -> click.Command:
        @click.command(help=measure.__doc__)
        @click.argument("models", nargs=-1, type=click.Choice(list(MODELS)))
        @click.option("--device")
        @click.option("--aug", type=click.Choice(["ada", "noaug"]), default="ada", show_default=True)
        @click.option("--batch", type=click.IntRange(1))
        @options.precision
        def command(
            models: tuple[str, ...], device: str | None, aug: str, batch: int | None, precision: str | None
        ) -> None:
            _overrides.update({"aug": aug, "batch": batch} if batch else {"aug": aug})
            with convert_user_errors(), devices.precision(precision):
                target = prepare_device(device)
                for name in models or defaults:
                    click.echo(f"{name:11} {measure(name, target)}")

        return command

    return decorate


def prepare_device(name: str | None) -> torch.device:
    device = devices.select_device(name)
    devices.configure_device(device, benchmark=True)
    label = torch.cuda.get_device_name(device) if device.type == "cuda" else torch.backends.cpu.get_cpu_capability()
    click.echo(f"{device} ({label}), {torch.get_num_threads()} threads, PyTorch {torch.__version__}")
    return device


def measure_seconds(
    function: Callable[[], object], device: torch.device, repeats: int = 3, warm: bool = False, calls: int | None = None
) -> float:
    """The best of `repeats`, after a call that warms up. Each is the mean of `calls`, by default 4 on a GPU."""
    if not warm:
        function()
    calls, times = calls or (1 if device.type == "cpu" else 4), []
    for _ in range(repeats):
        _synchronize_device(device)
        started = time.perf_counter()
        for _ in range(calls):
            function()
        _synchronize_device(device)
        times.append((time.perf_counter() - started) / calls)
    return min(times)


def measure_graph_seconds(function: Callable[[], object], device: torch.device) -> float:
    """As `measure_seconds`, but a GPU replays `function` as a graph, which leaves out the host's time."""
    if device.type != "cuda":
        return measure_seconds(function, device)

    def call_repeatedly() -> Tensors:
        for _ in range(4):
            function()
        return {}

    backend = CudaBackend(device)
    backend.warm_up(call_repeatedly)
    return measure_seconds(backend.capture(call_repeatedly).replay, device) / 4


def _synchronize_device(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


@cache
def measure_convolution_rate(device: torch.device) -> float:
    """FLOP/s of PyTorch's own convolution at a favorable shape."""
    x, weight = (
        torch.randn(shape, device=device).to(
            torch.float32 if device.type == "cpu" else torch.float16, memory_format=torch.channels_last
        )
        for shape in ((2 if device.type == "cpu" else 64, 256, 64, 64), (256, 256, 3, 3))
    )
    return 2 * x.numel() * 256 * 9 / measure_seconds(lambda: F.conv2d(x, weight, padding=1), device, 5)


def count_convolution_flops(network: nn.Module) -> int:
    """The FLOPs of direct convolutions, in one forward pass on one image."""
    if isinstance(network, Generator) and isinstance(network.synthesis, AliasFreeSynthesis):
        return sum(2 * layer.weight.numel() * math.prod(layer.spec.input.size) for layer in network.synthesis.layers)
    if isinstance(network, Generator):  # A layer that doubles its input convolves before it does so.
        return sum(
            2
            * network.get_parameter(f"synthesis.{name}.weight").numel()
            * math.prod(size)
            // (4 if "conv0" in name else 1)
            for name, _, size, _ in network.synthesis.list_feature_maps()
        )
    assert isinstance(network, Discriminator)
    return sum(
        2 * conv.weight.numel() * (math.prod(network.img_size) >> 2 * (index + conv.downsample))
        for index, block in enumerate([*network.blocks, network.b4])
        for conv in block.children()
        if isinstance(conv, Conv)
    )


def get_peak_gigabytes(device: torch.device) -> float:
    host_bytes, device_bytes = devices.get_peak_memory(device)
    return (device_bytes or host_bytes) / 2**30
