"""A run's configuration, as text."""

import math
import shutil
from pathlib import Path
from typing import Any

import torch

from aliasfree.data import Dataset
from aliasfree.data.labels import format_class_counts
from aliasfree.info import COLOR_MODES, format_layer_table
from aliasfree.networks.sizes import format_size
from training.components.memory import MemoryEstimate, estimate_memory
from training.config.groups import DEFAULT_SNAP, SNAPSHOT_MINUTES
from training.config.resolved import ResolvedConfig

MAX_CPU_GENERATOR_BYTES = 40 << 20  # Of weights, above which a run on a CPU gets a note.


def format_choices(config: ResolvedConfig, dataset: Dataset, directory: Path) -> str:
    values, options, parent = config.flatten(), config.logging, config.identity.forked_from
    labels = format_class_counts(dataset.labels) if dataset.labels else "no labels"
    images = f"{len(dataset)} images, {format_size(dataset.size)} {COLOR_MODES[dataset.channels]}, {labels}"
    weights = _estimate_memory(config).weight_bytes
    required = _estimate_disk_bytes(config, weights)
    free = shutil.disk_usage(next(filter(Path.exists, directory.absolute().parents))).free
    model_keys = [
        "cfg",
        *["model"] * (config.G.preset == config.G.model != config.run.cfg),
        "resolution",
        "cbase",
        "cmax",
    ]
    recipe = {"recipe": config.recipe.recipe} if config.recipe.recipe != config.G.default_recipe else {}
    recipe |= config.recipe.get_key_settings() or {"glr": f"{config.optimizer.glr:g}"}
    samples = {"metric_samples": options.metric_samples} if options.metrics and options.metric_samples else {}
    rows = {
        "Run": f"{directory}, forked from {parent}" if parent else directory,
        "Data": f"{config.data.data} ({images}{', mirrored' * config.data.mirror})",
        "Model": _format_flags({key: values[key] for key in model_keys}),
        "Device": _format_flags({key: values[key] for key in ("device", "gpus", "batch_gpu")}),
        "Training": _format_flags({"batch": config.optimizer.batch, **recipe, "kimg": f"{config.run.kimg:g}"}),
        "Metrics": _format_flags({"metrics": ",".join(options.metrics) or "none", **samples}),
        "Disk": f"about {_format_bytes(required)} of {_format_bytes(free)} free"
        + f"; snapshots come sooner on a slow device, every {SNAPSHOT_MINUTES} minutes" * (options.snap is None)
        + ". `keep_snapshots` or a larger `snap` would fit" * (required > free),
    }
    if config.hardware.device == "cpu" and weights["G"] > MAX_CPU_GENERATOR_BYTES:
        rows["Note"] = "This model is sized for a GPU. On a CPU, try `resolution=64` `cbase=4096` `cmax=128`"
    return "\n".join(f"{name + ':':<12}{value}" for name, value in rows.items())


def _estimate_disk_bytes(config: ResolvedConfig, weights: dict[str, int]) -> int:
    """Snapshots, their grids, and the training state, of which there are two while one is written."""
    options, G = config.logging, config.G
    snapshot_bytes = (2 + len(config.optimizer.extra_ema_kimg)) * weights["G"] + weights.get("D", 0)
    tick_count = config.run.kimg / max(options.tick, config.optimizer.batch / 1000)
    count = math.ceil(tick_count / (options.snap or DEFAULT_SNAP)) + 1
    grid_bytes = math.prod(G.get_preview_shape()) * math.prod(G.img_size) * G.img_channels * 2 // 3
    state_bytes = snapshot_bytes + sum(weights.values()) * (1 if config.D else 2)  # A GAN's Adam has no momentum.
    return min(count, options.keep_snapshots or count) * snapshot_bytes + (count + 3) * grid_bytes + 2 * state_bytes


def format_model(config: ResolvedConfig) -> str:
    memory = _estimate_memory(config)
    counts = ", ".join(f"{name} {size // 4:,}" for name, size in memory.weight_bytes.items())
    total = _format_bytes(memory.fixed_bytes + config.hardware.batch_gpu * memory.bytes_per_image)
    return (
        f"{format_layer_table(config.G)}\n\nParameters: {counts}\nMemory:     about {total} of tensors in each process"
    )


def _estimate_memory(config: ResolvedConfig) -> MemoryEstimate:
    hardware = config.hardware
    return estimate_memory(config.G, config.D, config.recipe, torch.device(hardware.device), hardware.precision)


def _format_flags(values: dict[str, Any]) -> str:
    return " ".join(f"--{key.replace('_', '-')}={value}" for key, value in values.items())


def _format_bytes(size: int) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{math.ceil(size / 1e6)} MB"
