"""Makes the choices that a user left open, and refuses what cannot work."""

from typing import Any

import torch

from aliasfree.families import FamilyConfig
from aliasfree.networks import DiscriminatorConfig
from aliasfree.networks.sizes import Size, format_size
from metrics import METRICS
from torch_utils import devices
from torch_utils.launching import get_launched_world_size
from training.components.memory import estimate_memory
from training.config.groups import CPU_METRIC, GPU_METRIC, HardwareOptions
from training.config.options import Options
from training.config.parallel import choose_micro_batch, resolve_parallel_config
from training.config.resolved import ResolvedConfig, parse_config


def resolve_config(
    options: Options, size: Size, channels: int, c_dim: int, source: FamilyConfig | None = None, **values: Any
) -> ResolvedConfig:
    """The configuration for images of this kind. `source` is the generator to fine-tune, and `values` override."""
    parallel = resolve_parallel_config(options.hardware, options.optimizer.batch, options.recipe)
    image = {"img_size": size, "img_channels": channels, "c_dim": c_dim}
    G = _configure_generator(options, image, parallel.batch)
    G, D = source.adapt_config(G) if source else G, _configure_discriminator(options, image)
    memory = estimate_memory(G, D, options.recipe, parallel.device, options.hardware.precision)
    defaults = options.recipe.resolve_defaults(G, parallel.batch) | {
        "map_depth": getattr(G, "map_depth", None),
        "ema_kimg": parallel.batch * 10 / 32,
        "batch_gpu": choose_micro_batch(parallel, memory),
        **(choose_metrics(parallel.device, parallel.batch, G) if options.logging.metrics is None else {}),
    }
    flat = options.flatten() | {key: value for key, value in defaults.items() if options.given.get(key) is None}
    flat |= {"device": str(parallel.device), "gpus": parallel.gpus, "batch": parallel.batch}
    return parse_config(flat | {"resolution": format_size(size), "G": G, "D": D} | values, "Bad option")


def choose_metrics(device: torch.device, batch: int, G: FamilyConfig) -> dict[str, Any]:
    """On a CPU, the samples take about as long as two iterations."""
    if device.type != "cpu":
        return {"metrics": (GPU_METRIC,)}
    count = batch * (8 if G.has_mapping else 2)  # An iterative sampler takes many passes.
    return {"metrics": (CPU_METRIC,), "metric_samples": min(count, METRICS[CPU_METRIC].samples)}


def resolve_resumed_hardware(config: ResolvedConfig, requested: HardwareOptions) -> dict[str, Any]:
    """Keep the run's process count and micro-batch where this machine allows, since rounding depends on them."""
    stored, device = config.hardware, devices.select_device(config.hardware.device)
    has_gpus = not get_launched_world_size() and (
        device.type == "cpu" or stored.gpus <= devices.count_devices_from(device)
    )
    hardware = HardwareOptions(
        device=str(device).removesuffix(":0"),
        gpus=requested.gpus or (stored.gpus if has_gpus else None),
        batch_gpu=requested.batch_gpu,
    )
    parallel = resolve_parallel_config(hardware, config.optimizer.batch, config.recipe)
    largest = choose_micro_batch(parallel, estimate_memory(config.G, config.D, config.recipe, device, stored.precision))
    is_divisor = parallel.batch // parallel.gpus % stored.batch_gpu == 0
    is_usable = is_divisor and (device.type == "cpu" or stored.batch_gpu <= largest)
    batch_gpu = requested.batch_gpu or (stored.batch_gpu if is_usable else largest)
    return {"device": str(device), "gpus": parallel.gpus, "batch_gpu": batch_gpu}


def _configure_generator(options: Options, image: dict[str, Any], batch: int) -> FamilyConfig:
    model = options.model
    common = _get_network_settings(options, model.generator_width) | dict(options.recipe.generator_defaults)
    common["magnitude_ema_beta"] = 0.5 ** (batch / (model.magnitude_kimg * 1000))
    common |= {} if model.map_depth is None else {"map_depth": model.map_depth}
    return options.get_family().from_options(image | common, model.generator)


def _configure_discriminator(options: Options, image: dict[str, Any]) -> DiscriminatorConfig | None:
    if (settings := options.recipe.get_discriminator_settings()) is None:
        return None
    values = image | _get_network_settings(options, 1) | settings
    return DiscriminatorConfig.parse(values, "Cannot build the discriminator")


def _get_network_settings(options: Options, width: int) -> dict[str, Any]:
    channels = {"channel_base": options.model.cbase * width, "channel_max": options.model.cmax * width}
    return channels | ({"num_fp16_res": 0, "conv_clamp": None} if options.model.fp32 else {})
